"""Lays out sampled outputs as a step's batch, in which outputs share their prompt."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from mtf_model import limits
from mtf_model.data import packing
from mtf_model.generate.outputs import Output
from mtf_model.generate.request import Request
from mtf_model.loader.spec import ModelSpec
from mtf_model.models.network import DECODER_INPUTS
from mtf_model.models.shared_prompts import BRANCHES, POSITIONS, longest_shared_row
from mtf_model.tokenizers.tokenizing import Tokens

# A step ends with a microbatch that is partly empty, so a CPU's are small.
_TOKENS_OF_A_MICROBATCH, _TOKENS_OF_AN_ACCELERATORS_MICROBATCH = 512, 4096
# Attention within a row is dense, so beyond this a longer row saves less than it costs.
_SHARING_TOKENS = 512
_OF_SHARED_ROWS = (DECODER_INPUTS, POSITIONS, BRANCHES)


class Sample(NamedTuple):
    request: Request
    output: Output
    advantage: float = 0.0


class RolloutBatches:
    """Makes batches that have room for every output of a step at its longest.

    A packed example is a prompt and as many of its outputs as fit in a row, or one output if the
    model's attention cannot keep them apart. The examples fill the first microbatches, and the step
    skips the rest.

    Attributes:
        spec: The model, with the rows and microbatches of these batches.
    """

    def __init__(self, spec: ModelSpec) -> None:
        plan, settings = spec.plan, spec.settings
        outputs = settings.prompts_per_step * settings.group_size
        limits.ROWS.check("prompts_per_step times group_size", outputs)
        self._sharing = _outputs_that_share(spec)
        self._lengths = spec.converter().row_lengths(has_inputs=True)
        self._lengths["targets"] += (self._sharing - 1) * plan.lengths.targets

        is_cpu, replicas = plan.platform == "cpu", plan.mesh.replicas
        tokens = _TOKENS_OF_A_MICROBATCH if is_cpu else _TOKENS_OF_AN_ACCELERATORS_MICROBATCH
        # Groups mostly come in powers of two, and then leave no microbatch with empty rows.
        each = replicas * 2 ** int(math.log2(max(1, tokens // sum(self._lengths.values()))))
        rows = outputs // self._sharing
        self._microbatches = settings.microbatches or math.ceil(rows / each)
        rows += -rows % (replicas * self._microbatches)
        settings = dataclasses.replace(settings, microbatches=self._microbatches)
        self.spec = dataclasses.replace(
            spec,
            plan=dataclasses.replace(plan, batch_size=rows),
            configuration=dataclasses.replace(spec.configuration, settings=settings),
        )

    def packed(self, samples: Sequence[Sample], tokens: int) -> tuple[dict[str, Any], float]:
        """Returns the features, and the share of padding in the microbatches that are not empty.

        Args:
            samples: The outputs that teach something, a whole group after another.
            tokens: The tokens of all of the step's outputs, over which the loss is a mean.
        """
        examples = sorted(self._examples(samples), key=lambda each: -len(each["targets"]))
        sizes = [[len(example[side]) for side in self._lengths] for example in examples]
        filled = packing.first_fit(sizes, self._lengths) if sizes else []
        rows: list[packing.Row] = [()] * self.spec.plan.batch_size
        each = len(rows) // self._microbatches
        for number, members in enumerate(filled):
            # Mesh TensorFlow gives microbatch n every row whose place is n, modulo their count.
            place = number % each * self._microbatches + number // each
            rows[place] = [examples[n] for n in members]

        features = packing.packed_batch(rows, self._lengths)
        names = ("places", *_OF_SHARED_ROWS)
        others = packing.packed_batch(rows, dict.fromkeys(names, self._lengths["targets"]))
        if self._sharing > 1:
            features |= {name: others[name] for name in _OF_SHARED_ROWS}
            features["targets_position"] = others[POSITIONS]
        values = np.array([(0, 0, 0), *self._of_each_token(samples)], np.float32)
        advantages, log_probs, were_chosen = values.T[:, others["places"]]
        features["advantages"], features["sampled_nats"] = advantages, -log_probs
        features["loss_weights"] = were_chosen / max(1, tokens)
        room = math.ceil(len(filled) / each) * each * sum(self._lengths.values())
        return features, 1 - float(np.sum(sizes)) / room if room else 0.0

    def _of_each_token(self, samples: Sequence[Sample]) -> Iterator[tuple[float, float, bool]]:
        """Yields a token's advantage, its log-probability, and whether it was not forced."""
        forces_first = self.spec.network.options[-1].forced_first_token
        for request, output, advantage in samples:
            chosen = [True] * len(output.ids)
            if forces_first or request.first_token is not None:
                chosen[0] = False
            if request.params.rules.forces_end and output.finish == "length":
                chosen[-1] = False
            for log_prob, was_chosen in zip(output.log_probs or (), chosen, strict=True):
                yield advantage, log_prob, was_chosen

    def _examples(self, samples: Sequence[Sample]) -> Iterator[Tokens]:
        """An example's `places` count the tokens of `samples` from 1, and are 0 in a prompt."""
        size, place = self.spec.settings.group_size, 1
        for first in range(0, len(samples), size):
            inputs = samples[first].request.inputs
            prompt = inputs[:0] if "inputs" in self._lengths else inputs
            outputs: list[np.ndarray] = []
            for sample in samples[first : first + size]:
                used = sum(map(len, outputs))
                is_full = len(prompt) + used + len(sample.output.ids) > self._lengths["targets"]
                if outputs and (is_full or self._sharing == 1):
                    yield {"inputs": inputs, **_example(prompt, outputs, place)}
                    outputs, place = [], place + used
                outputs.append(np.array(sample.output.ids))
            yield {"inputs": inputs, **_example(prompt, outputs, place)}
            place += sum(map(len, outputs))


def _example(prompt: np.ndarray, outputs: Sequence[np.ndarray], first_place: int) -> Tokens:
    """Returns a decoder's features, in which each output follows the prompt's last token."""
    *read, last = np.append(0, prompt)
    sizes, end = list(map(len, outputs)), len(prompt)
    return {
        "targets": np.concatenate([-prompt, *outputs]),
        "places": np.pad(first_place + np.arange(sum(sizes)), (end, 0)),
        DECODER_INPUTS: np.concatenate([read, *([last, *ids[:-1]] for ids in outputs)]),
        POSITIONS: np.concatenate([np.arange(end), *(end + np.arange(n) for n in sizes)]),
        BRANCHES: np.repeat(np.arange(len(sizes) + 1), [end, *sizes]),
    }


def _outputs_that_share(spec: ModelSpec) -> int:
    """Returns how many outputs at their longest share a prompt. It divides `group_size`."""
    lengths, size = spec.plan.lengths, spec.settings.group_size
    longest = min(longest_shared_row(spec.network), spec.context_length)
    prompt = lengths.inputs if spec.network.continues_prompts else 0
    room = min(longest - prompt, max(_SHARING_TOKENS, lengths.inputs))
    return max(n for n in range(1, max(1, room // lengths.targets) + 1) if size % n == 0)
