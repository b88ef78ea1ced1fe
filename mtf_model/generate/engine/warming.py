"""What an engine runs and compiles ahead of its first request, so that no request waits long."""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from mtf_model.generate.decoding import choose_decoding
from mtf_model.generate.engine.requests import Request
from mtf_model.generate.engine.shapes import PrefillShape, StepShape
from mtf_model.generate.engine.slots import Slots
from mtf_model.loader import batching
from mtf_model.loader.loaded_model import LoadedModel

_USUAL_LENGTH = 64
# Longer shapes are compiled when a request needs them, so a large context costs nothing until then.
_LONGEST_WARMED = 512
# A busy server reads most inputs one at a time, as they come, and pays for all their padding.
_LENGTHS_OF_LONE_INPUTS = (32, 48, 96, 128)


def trials(model: LoadedModel, width: int, most: int) -> Iterator[list[Request]]:
    """Yields batches of one-token requests, in each size and with each way to choose a token."""
    ways = [(0.0, 0, 1.0), *itertools.product([1.0] * (width == 1), (0, 2), (1.0, 0.5))]
    usual: dict[str, Any] = {"beam_size": width, "max_new_tokens": 1, "repetition_penalty": 2.0}
    chosen = [
        choose_decoding(model.spec, temperature=t, top_k=k, top_p=p, **usual) for t, k, p in ways
    ]
    # A forced end would leave no step to take.
    rules = dataclasses.replace(chosen[0].rules, forces_end=False)
    slots = Slots(model, most, width, width > 1)
    for count in _counts(model, most):
        _compile(slots, count, _USUAL_LENGTH, _USUAL_LENGTH)
        for decoding in (dataclasses.replace(each, rules=rules) for each in chosen):
            yield [Request(np.ones(1, np.int32), decoding, log_probs=1)] * count


def compile_the_largest(model: LoadedModel, width: int, most: int) -> None:
    """Compiles shapes that hold long inputs and outputs, up to the model's limits."""
    lengths, slots = model.spec.plan.lengths, Slots(model, most, width, width > 1)
    # Where attention reads only live cells, the longest shape is as good as any for short ones too.
    for count in _counts(model, most) if slots.programs.read_live else dict.fromkeys((1, most)):
        _compile(slots, count, *(min(n, _LONGEST_WARMED) for n in lengths.as_dict().values()))
    for length in _LENGTHS_OF_LONE_INPUTS:
        shape = PrefillShape(model.spec.plan.mesh.replicas, min(length, slots.longest_prefill))
        with slots.programs.lock:
            slots.programs.prefills.get(shape)


def _counts(model: LoadedModel, most: int) -> list[int]:
    return sorted({1, min(most, 4), min(most, batching.few_rows(model.spec.plan)), most})


def _compile(slots: Slots, count: int, inputs: int, targets: int) -> None:
    programs, width = slots.programs, slots.width
    length = min(inputs + programs.spare, slots.longest_prefill)
    cells = targets * min(width, 2) + inputs * programs.continues_prompts
    shape, _ = slots.step_shapes(StepShape(count, inputs, cells), cells)
    with programs.lock:
        programs.prefills.get(PrefillShape(min(shape.slots, slots.prefill_rows(length)), length))
        programs.steps(width, width > 1).get(shape)
