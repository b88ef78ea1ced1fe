"""Chooses the lengths, the batch size and the learning rate that a new run was not given."""

import dataclasses
import inspect
import math
from typing import Any

import mesh_tensorflow as mtf
import numpy as np

from mtf_model.assembly.spec import ModelSpec
from mtf_model.compat.gin_internals import Key
from mtf_model.config import selectors
from mtf_model.config.bindings import Bindings
from mtf_model.data.crew import Crew
from mtf_model.data.token_lengths import token_lengths
from mtf_model.graph.parts import Part
from mtf_model.graph.score import learned_positions
from mtf_model.graph.weights import Weights, is_optimizer_state
from mtf_model.layers import AdamW
from mtf_model.layers.lora import is_matrix
from mtf_model.plan.batch import DEFAULT_LENGTH, Lengths, compute_batch_size
from mtf_model.plan.mesh import divisors
from mtf_model.system.notices import counted
from mtf_model.training.sizing import Sizes
from mtf_model.vocabulary.tokenizing import Tokenizer

_NOAM = "mesh_tensorflow.transformer.learning_rate_schedules.learning_rate_schedule_noam"
# The noam schedule starts at 0.01. These bindings keep that rate, and end it with a long decay.
_FINETUNING = {"multiplier": 1.0, "linear_decay_fraction": 0.5}
_FINETUNING_IN_WORDS = "a learning rate of 0.01 that falls to 0 over the second half of the run"
# AdamW's steps do not grow with the weights, as Adafactor's do, and T5's are 20 times Llama's.
_LORA_RATE_FOR_UNIT_WEIGHTS = 0.01
_SAMPLED_ROWS = 64
# A TPU's matrix unit pads a row to the first of these.
_TPU_LENGTH_UNIT, _LENGTH_UNIT = 128, 16


@dataclasses.dataclass(frozen=True)
class Defaults:
    """What was chosen for a run.

    Attributes:
        bindings: The choices, which the directory then remembers as it does any setting.
        inference_lengths: If the lengths were chosen, those that later inputs and outputs may have.
        notice: The choices, as a sentence for the user.
    """

    bindings: Bindings
    inference_lengths: Lengths | None
    notice: str


def choose_defaults(
    spec: ModelSpec,
    provider: Any,
    split: str,
    is_finetuning: bool,
    weights: Weights | None,
    crew: Crew,
) -> Defaults | None:
    """Returns None if everything was given, or if the examples do not come from files.

    `weights` are those that the run starts from, if any.
    """
    configuration = spec.configuration
    chooses_lengths = "sequence_length" not in configuration.given
    chooses_rows = spec.settings.batch_size is None
    chooses_rate = is_finetuning and _has_the_default_schedule(spec)
    peak = _peak_for_adapters(weights) if weights and _has_adapters_and_no_rate(spec) else None
    if not (chooses_lengths or chooses_rows or chooses_rate or peak):
        return None
    sources = token_lengths(provider, split, Tokenizer(spec.vocabularies), crew)
    if sources is None:
        return None

    sizes, has_inputs = Sizes(sources), any(source.inputs is not None for source in sources)
    values: dict[Key, Any] = {}
    choices, ceiling = [], None
    if chooses_lengths:
        ceiling = _ceiling(spec)
        spec = spec.with_lengths(_lengths(spec, sizes, ceiling))
        written = spec.plan.lengths.as_dict()
        values["", selectors.RUN, "sequence_length"] = written
        if not has_inputs:
            written = {"targets": written["targets"]}
        choices.append("sequence_length " + ",".join(f"{k}={v}" for k, v in written.items()))

    lengths, row = spec.plan.lengths, spec.shaper().row_lengths(has_inputs)
    packs = spec.network.bindings.take(selectors.TRAIN_DATASET, "pack", True)
    examples_a_row = sizes.examples_a_row(lengths, row) if packs else 1.0
    rows = _given_rows(spec)
    if rows is None:
        rows = sizes.rows(
            examples_a_row, max(row.values()), spec.plan.smallest_batch(spec.settings)
        )
        values["", selectors.RUN, "batch_size"] = rows
        choices.append(f"batch_size {rows}")
    if chooses_rate:
        values.update({("", _NOAM, name): value for name, value in _FINETUNING.items()})
        choices.append(_FINETUNING_IN_WORDS)
    if peak:
        schedule = spec.settings.schedule or "cosine"
        values["", selectors.RUN, "learning_rate_schedule"] = peak
        values["", selectors.MTF_MODEL, "schedule"] = schedule
        choices.append(f"a {schedule} schedule with a peak of {peak}")

    notice = (
        f"Chosen for this data: {'; '.join(choices)}. A step has about "
        f"{counted(round(rows * examples_a_row), 'example')}, and "
        f"{100 * sizes.share_cut(lengths):.2g}% of the examples are cut."
    )
    return Defaults(Bindings(values), ceiling, notice)


def _has_the_default_schedule(spec: ModelSpec) -> bool:
    """Whether the run would be Adafactor on a noam schedule that the user has left alone."""
    settings = spec.settings
    optimizer = inspect.unwrap(settings.optimizer or mtf.optimize.AdafactorOptimizer)
    return (
        settings.learning_rate_schedule is None
        and settings.schedule is None
        and optimizer is inspect.unwrap(mtf.optimize.AdafactorOptimizer)
        and not any(selector == _NOAM for _, selector, _ in spec.configuration.given_bindings)
    )


def _has_adapters_and_no_rate(spec: ModelSpec) -> bool:
    """Whether the run would be LoRA at AdamW's own rate, which is too low for all but DPO."""
    settings = spec.settings
    return (
        bool(settings.lora_rank and settings.optimizer is AdamW and not spec.has_pairs)
        and settings.learning_rate_schedule is None
        and not any(key[1].endswith(".warmup_cosine") for key in spec.network.bindings.values)
    )


def _peak_for_adapters(weights: Weights) -> float | None:
    """Returns a rate in proportion to the first block's typical matrix, to one digit."""
    samples = [
        Part(name, ((0, min(shape[0], _SAMPLED_ROWS)), (0, shape[1])))
        for name, shape in weights.shapes.items()
        if "/block_000/" in name and is_matrix(name, shape) and not is_optimizer_state(name)
    ]
    sizes = [np.sqrt(np.mean(np.square(x, dtype=np.float32))) for _, x in weights.parts(samples)]
    return float(f"{_LORA_RATE_FOR_UNIT_WEIGHTS * np.median(sizes):.1g}") if sizes else None


def _ceiling(spec: ModelSpec) -> Lengths:
    """Returns the longest lengths to choose. A pretrained model's may be those of its own data."""
    room = DEFAULT_LENGTH
    if positions := learned_positions(spec.network):
        room = min(room, positions // 2 if spec.network.continues_prompts else positions)
    return Lengths(*(max(room, length) for length in spec.plan.lengths.as_dict().values()))


def _lengths(spec: ModelSpec, sizes: Sizes, ceiling: Lengths) -> Lengths:
    unit = _TPU_LENGTH_UNIT if spec.plan.platform == "tpu" else _LENGTH_UNIT
    lengths = sizes.lengths(ceiling, math.lcm(unit, spec.plan.mesh.ways("length")))
    if spec.network.model_type == "aligned":
        lengths = Lengths(*(min(lengths.longest, most) for most in ceiling.as_dict().values()))
    batch = spec.settings.batch_size
    if not isinstance(batch, list | tuple) or not batch[0].startswith("tokens"):
        return lengths
    # A batch that is given in tokens must be a whole number of rows on each replica.
    side = max(lengths.as_dict(), key=lambda side: getattr(lengths, side))
    tokens = batch[1] // (spec.plan.mesh.replicas if batch[0] == "tokens_per_batch" else 1)
    tokens //= spec.settings.microbatches or 1
    fitting = [n for n in divisors(tokens) if lengths.longest <= n <= getattr(ceiling, side)]
    return dataclasses.replace(lengths, **{side: fitting[0]}) if fitting else spec.plan.lengths


def _given_rows(spec: ModelSpec) -> int | None:
    given, plan = spec.settings.batch_size, spec.plan
    return None if given is None else compute_batch_size(given, plan.lengths, plan.mesh)
