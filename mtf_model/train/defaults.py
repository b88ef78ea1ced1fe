"""Chooses the lengths, the batch size and the learning rate that a new run was not given."""

import dataclasses
import inspect
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import mesh_tensorflow as mtf
import numpy as np

from mtf_model.config import selectors
from mtf_model.config.bindings import Bindings
from mtf_model.config.gin_internals import Key
from mtf_model.data.corpus.objectives import span_corruption_targets
from mtf_model.data.file_task import FileTask
from mtf_model.data.packing import first_fit
from mtf_model.data.tasks import subtasks
from mtf_model.data.token_lengths import TokenLengths, token_lengths
from mtf_model.generate.sampling_params import checked
from mtf_model.io.messages import counted
from mtf_model.layers import AdamW, Muon
from mtf_model.layers.hardware import LONGEST_DENSE_ROW
from mtf_model.loader.spec import ModelSpec
from mtf_model.models.lora import is_matrix
from mtf_model.models.score import may_add_recomputation
from mtf_model.models.weights import Part, Weights, is_optimizer_state
from mtf_model.parallel.batch import DEFAULT_LENGTH, Lengths, compute_batch_size
from mtf_model.parallel.mesh import divisors
from mtf_model.tokenizers.tokenizing import Tokenizer

# Attention costs little in a row this short, so no example is cut to save less than that.
_CHEAP_LENGTH = 128
# A side may grow to this to balance the other. Beyond it, attention costs more than padding does.
_BALANCING_LENGTH = 256
# A length has room for twice this quantile of the examples. Longer ones are outliers.
_QUANTILE = 0.99
# A small file gets fewer examples a step, so that an epoch has enough steps. DPO needs more,
# since its rates are lower.
_MAX_EXAMPLES_A_STEP, _FEWEST_EXAMPLES_A_STEP = 64, 4
_STEPS_AN_EPOCH, _STEPS_AN_EPOCH_OF_DPO = 32, 64
_MAX_TOKENS_A_STEP = 8192
_SAMPLED = 1024
# The most tokens in one of GRPO's outputs, where the data does not tell.
_SAMPLED_TOKENS = 256


class Sizes:
    """The token counts of a task's examples, with each source of a mixture at its share.

    With `cuts_outliers`, the lengths need not hold the rare examples that are far longer than the
    others.
    """

    def __init__(self, sources: Sequence[TokenLengths], cuts_outliers: bool = True) -> None:
        self._cuts_outliers = cuts_outliers
        self._shares = [source.share for source in sources]
        self._sources = [
            {"targets": s.targets}
            if s.inputs is None
            else {"inputs": s.inputs, "targets": s.targets}
            for s in sources
        ]
        self._rows = sum(source.rows for source in sources)
        self._sides = [s for s in ("inputs", "targets") if any(s in each for each in self._sources)]

    @property
    def has_inputs(self) -> bool:
        return "inputs" in self._sides

    def lengths(self, most: int, unit: int) -> Lengths:
        """Returns multiples of `unit`, up to `most`, that hold the examples and pack well."""
        needed = {side: self._needed(side) for side in self._sides}
        means = {side: self._mean(side) for side in self._sides}
        # A packed row wastes the least when both its sides fill up after the same examples.
        examples = max(needed[side] / means[side] for side in self._sides)
        lengths = {}
        for side in self._sides:
            wanted = max(needed[side], min(examples * means[side], _BALANCING_LENGTH))
            lengths[side] = min(most, math.ceil(round(wanted) / unit) * unit)
        # Microbatches are counted by the longer length, so a side that is unused must not be it.
        return Lengths(lengths.get("inputs", lengths["targets"]), lengths["targets"])

    def share_cut(self, lengths: Lengths) -> float:
        shares = []
        for source in self._sources:
            whole = (source.get("inputs", 0), source["targets"])
            inputs, targets = lengths.kept(*whole)
            shares.append(np.mean((inputs < whole[0]) | (targets < whole[1])))
        return float(np.dot(self._shares, shares))

    def examples_a_row(self, lengths: Lengths, row: Mapping[str, int]) -> float:
        """Packs a sample into rows whose features have the lengths `row`, and returns the mean."""
        generator = np.random.default_rng(0)
        sizes = []
        for number in generator.choice(len(self._sources), _SAMPLED, p=self._shares):
            source = self._sources[number]
            place = generator.integers(len(source["targets"]))
            cut = {side: min(n[place], getattr(lengths, side)) for side, n in source.items()}
            # A language model reads its inputs and its targets as one sequence.
            found = [sum(cut.values())] if len(row) == 1 else [cut.get(side, 0) for side in row]
            sizes.append(list(map(min, found, row.values())))
        return _SAMPLED / len(first_fit(sizes, row))

    def rows(self, examples_a_row: float, row_tokens: int, unit: int, steps: int) -> int:
        """Returns a batch size, in multiples of `unit`, for about `steps` steps an epoch."""
        examples = max(self._rows / steps, _FEWEST_EXAMPLES_A_STEP)
        examples = min(examples, _MAX_EXAMPLES_A_STEP)
        return min(_rounded(examples / examples_a_row, unit), rows_for_tokens(row_tokens, unit))

    def _needed(self, side: str) -> int:
        def of_a_source(sizes: np.ndarray) -> int:
            outlier = max(_CHEAP_LENGTH, 2 * np.quantile(sizes, _QUANTILE))
            return int(sizes[sizes <= outlier].max() if self._cuts_outliers else sizes.max())

        return max(of_a_source(source[side]) for source in self._sources if side in source)

    def _mean(self, side: str) -> float:
        means = [source[side].mean() if side in source else 0 for source in self._sources]
        return max(1.0, float(np.dot(self._shares, means)))


def rows_for_tokens(row_tokens: int, unit: int) -> int:
    """Returns the batch size, in multiples of `unit`, for as many tokens as a step should have."""
    return _rounded(_MAX_TOKENS_A_STEP / row_tokens, unit)


def _rounded(rows: float, unit: int) -> int:
    """Returns a near multiple of `unit` that can be divided into microbatches in several ways."""
    counts = [1, *(factor * 2**power for power in range(6) for factor in (2, 3))]
    return unit * min(counts, key=lambda count: abs(math.log(count * unit / rows)))


_NOAM = "mesh_tensorflow.transformer.learning_rate_schedules.learning_rate_schedule_noam"
_PEAK_RATE = ("", "mtf_model.layers.learning_rate_schedules.warmup_cosine", "peak_rate")
# The rate at which the noam schedule starts. Adafactor multiplies it by the size of each weight.
_NOAM_RATE = 0.01
# Muon's steps have a fifth of their rate's size, so this is half of that.
_MUON_RATE = 0.025
_PEAK_OF_MUON = ("", "mtf_model.layers.learning_rate_schedules.warmup_stable_decay", "peak_rate")
# DPO's loss falls when the rejected answers become unlikely by any means. At a rate that suits
# cross-entropy, the chosen answers become unlikely too, so each of DPO's rates is lower.
# GRPO's gradients are noisy, and a model that has lost its way samples nothing to learn from.
_SHARES_OF_NOAM = {"cross_entropy": 1.0, "dpo": 0.1, "grpo": 0.1}
# AdamW's steps do not grow with the weights, as Adafactor's do, and T5's are 20 times Llama's. So
# its peak rate is one of these times the size of the model's weights.
_ADAMW_RATES = {
    ("lora", "cross_entropy"): 0.01,
    ("lora", "dpo"): 0.003,
    ("lora", "grpo"): 0.003,
    ("full", "cross_entropy"): 0.001,
    ("full", "dpo"): 0.0001,
    ("full", "grpo"): 0.0001,
}
_SAMPLED_ROWS = 64
# A TPU's matrix unit pads a row to the first of these.
_TPU_LENGTH_UNIT, _LENGTH_UNIT = 128, 16


@dataclasses.dataclass(frozen=True)
class Defaults:
    """What was chosen for a run.

    Attributes:
        bindings: The choices, which the directory then remembers as it does any setting.
        notice: The choices, as a sentence for the user.
    """

    bindings: Bindings
    notice: str


class _Choice(NamedTuple):
    """A default, as gin bindings and in words for the user."""

    values: Mapping[Key, Any]
    words: str


def choose_defaults(
    spec: ModelSpec,
    provider: Any,
    split: str,
    is_finetuning: bool,
    weights: Weights | None,
) -> Defaults | None:
    """Returns None if there is nothing to choose.

    `weights` are those that the run starts from, if any. The rate is chosen for any task. The
    lengths and the batch size are chosen only for files, and a seqio task keeps the original's.
    """
    choices: list[_Choice] = []
    remark = ""
    if "sequence_length" not in spec.configuration.given or spec.settings.batch_size is None:
        tasks = [task for task in subtasks(provider) if split in task.splits]
        if sources := token_lengths(provider, split, Tokenizer(spec.vocabularies)):
            keeps_all = bool(spec.objective) or any(task.is_chat for task in tasks)
            sizes = Sizes(sources, cuts_outliers=not keeps_all)
            if spec.objective == "grpo":
                choices = _lengths_for_samples(spec, sizes, tasks[0].reading.lacks_targets)
            else:
                choices, remark = _sizes_for_examples(spec, sizes)
        elif all(isinstance(task, FileTask) for task in tasks) and any(t.objective for t in tasks):
            choices = _sizes_for_objectives(spec, {task.objective for task in tasks})
    if rate := _rate(spec, is_finetuning, weights):
        choices.append(rate)
    if not choices:
        return None
    values = {key: value for choice in choices for key, value in choice.values.items()}
    notice = f"Chosen for this data: {'; '.join(choice.words for choice in choices)}.{remark}"
    return Defaults(Bindings(values), notice)


def fitted_to_long_rows(spec: ModelSpec) -> ModelSpec:
    """Returns a spec that trains in little memory, if the lengths chosen for it are long.

    Flash attention and recomputation change no result, and are not saved in the config.
    """
    if spec.plan.lengths.longest <= LONGEST_DENSE_ROW or spec.plan.runtime != "xla":
        return spec
    recompute = "full" if may_add_recomputation(spec.network) else None
    return spec.with_hardware(
        long_rows=True, recompute=spec.network.hardware.recompute or recompute
    )


def _rate(spec: ModelSpec, is_finetuning: bool, weights: Weights | None) -> _Choice | None:
    """Chooses the rate of a run from pretrained weights, whatever rate those were trained at."""
    settings, bound = spec.settings, spec.configuration.given_bindings
    if weights is None or settings.learning_rate_schedule is not None:
        return None
    optimizer = inspect.unwrap(settings.optimizer or mtf.optimize.AdafactorOptimizer)
    if optimizer is inspect.unwrap(mtf.optimize.AdafactorOptimizer):
        if not is_finetuning or settings.schedule or any(key[1] == _NOAM for key in bound):
            return None
        share = _SHARES_OF_NOAM[spec.objective or "cross_entropy"]
        return _Choice(
            {("", _NOAM, "multiplier"): share, ("", _NOAM, "linear_decay_fraction"): 0.5},
            f"a learning rate of {_NOAM_RATE * share:g} that falls to 0 over the second half of "
            "the run",
        )

    if optimizer is inspect.unwrap(Muon) and is_finetuning and not settings.schedule:
        peak = _MUON_RATE * _SHARES_OF_NOAM[spec.objective or "cross_entropy"]
        chosen = _Choice({_PEAK_OF_MUON: peak}, f"a wsd schedule with a peak of {peak:g}")
        return None if _PEAK_OF_MUON in bound else chosen

    if optimizer is not inspect.unwrap(AdamW) or _PEAK_RATE in bound:
        return None
    if not (size := _size_of_weights(weights)):
        return None
    method = "lora" if settings.lora_rank else "full"
    rate = _ADAMW_RATES[method, spec.objective or "cross_entropy"]
    peak, schedule = float(f"{rate * size:.1g}"), settings.schedule or "cosine"
    return _Choice(
        {
            ("", selectors.RUN, "learning_rate_schedule"): peak,
            ("", selectors.MTF_MODEL, "schedule"): schedule,
        },
        f"a {schedule} schedule with a peak of {peak}",
    )


def _size_of_weights(weights: Weights) -> float | None:
    """Returns the median root mean square of the first block's matrices."""
    samples = [
        Part(name, ((0, min(shape[0], _SAMPLED_ROWS)), (0, shape[1])))
        for name, shape in weights.shapes.items()
        if "/block_000/" in name and is_matrix(name, shape) and not is_optimizer_state(name)
    ]
    sizes = [np.sqrt(np.mean(np.square(x, dtype=np.float32))) for _, x in weights.parts(samples)]
    return float(np.median(sizes)) if sizes else None


def _sizes_for_examples(spec: ModelSpec, sizes: Sizes) -> tuple[list[_Choice], str]:
    """Returns the sizes that were not given, and a sentence on what they mean for the examples."""
    choices = []
    if "sequence_length" not in spec.configuration.given:
        most = spec.context_length
        lengths = sizes.lengths(most, _length_unit(spec, _LENGTH_UNIT))
        if spec.network.model_type == "aligned":
            lengths = Lengths(lengths.longest, lengths.longest)
        spec = spec.with_lengths(_dividing_the_batch(spec, lengths, most))
        choices.append(_lengths_choice(spec.plan.lengths, sizes.has_inputs))

    lengths, row = spec.plan.lengths, spec.converter().row_lengths(sizes.has_inputs)
    packs = spec.network.bindings.take(selectors.TRAIN_DATASET, "pack", True)
    examples_a_row = sizes.examples_a_row(lengths, row) if packs else 1.0
    if spec.settings.batch_size is None:
        unit = spec.plan.smallest_batch(spec.settings)
        steps = _STEPS_AN_EPOCH_OF_DPO if spec.objective == "dpo" else _STEPS_AN_EPOCH
        rows = sizes.rows(examples_a_row, max(row.values()), unit, steps)
        choices.append(_rows_choice(rows))
    else:
        rows = compute_batch_size(spec.settings.batch_size, lengths, spec.plan.mesh)
    cut = np.format_float_positional(100 * sizes.share_cut(lengths), 2, fractional=False, trim="-")
    examples = counted(round(rows * examples_a_row), "example")
    return choices, f" A step has about {examples}, and {cut}% of the examples are cut."


def _lengths_for_samples(spec: ModelSpec, sizes: Sizes, lacks_targets: bool) -> list[_Choice]:
    """GRPO's targets are the model's own outputs. A language model's may reason at any length."""
    if "sequence_length" in spec.configuration.given:
        return []
    most, unit = spec.context_length, _length_unit(spec, _LENGTH_UNIT)
    lengths = sizes.lengths(most, unit)
    if lacks_targets or spec.network.continues_prompts:
        wanted = checked(spec.settings.sampling or {}).get("max_new_tokens", _SAMPLED_TOKENS)
        lengths = Lengths(lengths.inputs, min(most, wanted + -wanted % unit))
    return [_lengths_choice(lengths, has_inputs=True)]


def _sizes_for_objectives(spec: ModelSpec, objectives: set[str | None]) -> list[_Choice]:
    """Pre-training cuts its examples from running text, so they fill rows of the usual length."""
    choices, lengths = [], spec.plan.lengths
    if "sequence_length" not in spec.configuration.given:
        inputs = targets = min(DEFAULT_LENGTH, spec.max_positions or DEFAULT_LENGTH)
        if spec.network.model_type == "delimited_lm":  # The two sides share the positions.
            inputs = targets = min(inputs, spec.context_length // 2)
        if objectives == {"span_corruption"}:
            targets, unit = span_corruption_targets(inputs), _length_unit(spec, 1)
            targets = min(inputs, targets + -targets % unit)
        lengths = Lengths(inputs, targets)
        choices.append(_lengths_choice(lengths, has_inputs=objectives != {"lm"}))
    if spec.settings.batch_size is None:
        unit = spec.plan.smallest_batch(spec.settings)
        choices.append(_rows_choice(rows_for_tokens(lengths.longest, unit)))
    return choices


def _lengths_choice(lengths: Lengths, has_inputs: bool) -> _Choice:
    shown = lengths.as_dict() if has_inputs else {"targets": lengths.targets}
    words = "sequence_length " + ",".join(f"{side}={length}" for side, length in shown.items())
    return _Choice({("", selectors.RUN, "sequence_length"): lengths.as_dict()}, words)


def _rows_choice(rows: int) -> _Choice:
    return _Choice({("", selectors.RUN, "batch_size"): rows}, f"batch_size {rows}")


def _length_unit(spec: ModelSpec, off_a_tpu: int) -> int:
    unit = _TPU_LENGTH_UNIT if spec.plan.platform == "tpu" else off_a_tpu
    return math.lcm(unit, spec.plan.mesh.ways("length"))


def _dividing_the_batch(spec: ModelSpec, lengths: Lengths, most: int) -> Lengths:
    """Raises the longer length until a batch given in tokens is whole rows on each replica."""
    batch = spec.settings.batch_size
    if not isinstance(batch, list | tuple) or not batch[0].startswith("tokens"):
        return lengths
    side = max(lengths.as_dict(), key=lambda side: getattr(lengths, side))
    tokens = batch[1] // (spec.plan.mesh.replicas if batch[0] == "tokens_per_batch" else 1)
    tokens //= spec.settings.microbatches or 1
    fitting = [n for n in divisors(tokens) if lengths.longest <= n <= most]
    if not fitting:
        return spec.plan.lengths
    # Where the two are equal they stay so, since plain text has only the targets.
    sides = lengths.as_dict() if lengths.inputs == lengths.targets else [side]
    return Lengths(**{**lengths.as_dict(), **dict.fromkeys(sides, fitting[0])})
