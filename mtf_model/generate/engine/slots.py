"""The state of a batch of sequences on the devices, and the work that changes it.

Each method decides at once, and adds what the devices must do to a list that `run` works through.
So one thread can make all decisions, while others wait for the devices.
"""

import functools
import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from mtf_model.backends.xla.resident import Run, State
from mtf_model.generate.engine import shapes
from mtf_model.generate.engine.programs import Compiled, programs_of
from mtf_model.generate.engine.shapes import PrefillShape, StepShape
from mtf_model.loader import batching
from mtf_model.loader.loaded_model import LoadedModel
from mtf_model.models.decoding.steps import LOGITS, NORMALIZERS
from mtf_model.models.program import Batch

_TOKENS_OF_A_PREFILL = {"cpu": 1024}
_TOKENS_OF_AN_ACCELERATORS_PREFILL = 8192
# Moving to a smaller shape takes as long as reading the state this many times.
_READS_IN_A_MOVE = 6

# Where an input's first state is, once its prefill has run.
Prefilled = tuple[State, int]


class Slots:
    """One model's state for the sequences of a lane. `shape` is None until there is any."""

    def __init__(self, model: LoadedModel, most: int, width: int, has_beams: bool) -> None:
        """There are at most `most` slots. Each has `width` rows, which may be competing beams."""
        self._model, self.most, self.width, self.has_beams = model, most, width, has_beams
        self.programs, self.plan = programs_of(model), model.spec.plan
        self.shape: StepShape | None = None
        self._state: State = {}
        self._work: list[Callable[[], None]] = []
        self._wasted = 0.0
        self._bound = functools.lru_cache(4)(self._bind)

    def run(self) -> None:
        work, self._work = self._work, []
        for each in work:
            each()

    def then(self, work: Callable[[Any, Any], None]) -> None:
        """Adds work on the last step's logits, and on its normalizers if it gives any."""
        self._work.append(lambda: work(self._state[LOGITS], self._state.get(NORMALIZERS)))

    def prefill(self, inputs: Sequence[np.ndarray], later: Iterable[int]) -> list[Prefilled]:
        """Reads as many of the first inputs as suit one call. `later` has the lengths that wait."""
        programs, replicas = self.programs, self.plan.mesh.replicas
        count = longest = 0
        for ids in inputs:
            if count >= self.prefill_rows(max(longest, len(ids))):
                break
            count, longest = count + 1, max(longest, len(ids))
        longest += programs.spare

        def seconds(shape: PrefillShape) -> float:
            calls = count / min(count, shape.rows) if shape.length >= longest else math.inf
            return calls * programs.call_seconds(shape.rows * shape.length)

        def shape_for(length: int, first_rows: int) -> PrefillShape:
            rows = shapes.grown(first_rows, 4, count, self.prefill_rows(length))
            return PrefillShape(rows if count > replicas else replicas, length)

        tight = shape_for(shapes.padded(longest, self.longest_prefill), replicas)
        roomy = shape_for(batching.rounded_up(longest, self.longest_prefill), 16 * replicas)
        alike = sum(shapes.padded(n + programs.spare) == tight.length for n in later)
        with programs.lock:
            shape = programs.prefills.choose(tight, roomy, seconds, max(1, alike / count))
            run = self._bound(programs.prefills.get(shape))
        self._model.programs.announce(self._model.spec)
        batch = np.zeros(shape, np.int32)
        for row, ids in zip(batch, inputs[:count], strict=False):
            row[: len(ids)] = ids
        state: State = {}
        self._work.append(lambda: state.update(run({}, {"inputs": batch})))
        return [(state, row) for row in range(min(count, shape.rows))]

    @property
    def longest_prefill(self) -> int:
        programs, longest = self.programs, self.plan.lengths.inputs
        if not programs.continues_prompts:
            return longest
        return shapes.padded(longest + programs.spare, programs.positions)

    def prefill_rows(self, length: int) -> int:
        """Returns the most inputs of a length that are read together."""
        replicas = self.plan.mesh.replicas
        tokens = _TOKENS_OF_A_PREFILL.get(self.plan.platform, _TOKENS_OF_AN_ACCELERATORS_PREFILL)
        return min(self.most, replicas * max(1, tokens // shapes.padded(length)))

    def fit(self, needed: StepShape, hoped_cells: int, kept: Sequence[int]) -> Sequence[int]:
        """Chooses the shape of the next step, and returns the slots that those `kept` move to."""
        programs, width = self.programs, self.width

        def seconds(shape: StepShape) -> float:
            return programs.step_seconds(width, shape) if shape.holds(needed) else math.inf

        tight, roomy = self.step_shapes(needed, hoped_cells)
        with programs.lock:
            catalog = programs.steps(width, self.has_beams)
            shape = catalog.choose(tight, roomy, seconds)
            catalog.get(shape)  # A new shape stays on offer, even if the state does not move yet.
        old = self.shape
        if old is not None and old.holds(needed):
            loss = seconds(old) - seconds(shape)
            self._wasted = self._wasted + loss if loss > 0 else 0.0
            # Room that live attention skips costs little to keep, and much to get back.
            shrinks = programs.read_live and shape.slots == old.slots
            read = programs.reading_seconds(old if shrinks else shape)
            if self._wasted <= _READS_IN_A_MOVE * read:
                return kept
        moved = kept if old and old.slots == shape.slots else range(len(kept))
        self.shape, self._wasted = shape, 0.0
        signature = programs.state_signature(width, shape)

        def move() -> None:
            resident, state = programs.resident, self._state
            for name, spec in signature.items():
                if name not in state or state[name].shape != spec.shape:
                    new = {name: resident.zeros(spec, name in self._loose)}
                    if kept and name != LOGITS:
                        new = resident.copy_rows(new, state, kept, moved, self._loose)
                    state.update(new)

        self._work.append(move)
        return moved

    def step_shapes(self, needed: StepShape, hoped_cells: int) -> tuple[StepShape, StepShape]:
        """Returns the tightest shape for some sequences, and one that they could stay in."""
        replicas, longest = self.plan.mesh.replicas, self.plan.lengths.inputs
        most_cells = None if self.has_beams else self.programs.positions
        tight = StepShape(
            shapes.grown(replicas, 2, needed.slots, self.most),
            shapes.padded(needed.memory, longest),
            shapes.padded(needed.cells, most_cells),
        )
        few = batching.few_rows(self.plan) if needed.slots > replicas else replicas
        roomy = StepShape(
            shapes.grown(few, 2, needed.slots, self.most),
            batching.rounded_up(needed.memory, longest),
            shapes.padded(max(needed.cells, hoped_cells), most_cells),
        )
        if self.programs.continues_prompts:
            return tight._replace(memory=0), roomy._replace(memory=0)
        return tight, roomy

    def enter(self, entering: Mapping[int, Prefilled]) -> None:
        """Replaces what some slots hold by the first state of new inputs."""
        by_prefill: dict[int, tuple[State, list[int], list[int]]] = {}
        for slot, (source, row) in entering.items():
            _, rows, slots = by_prefill.setdefault(id(source), (source, [], []))
            rows.append(row)
            slots.append(slot)

        def copy() -> None:
            for each in by_prefill.values():
                self._state = self.programs.resident.copy_rows(self._state, *each, self._loose)

        self._work.append(copy)

    def step(self, fed: Batch) -> None:
        assert self.shape is not None
        with self.programs.lock:
            run = self._bound(self.programs.steps(self.width, self.has_beams).get(self.shape))

        def take_step() -> None:
            self._state = run(self._state, fed)

        self._work.append(take_step)

    @property
    def _loose(self) -> Collection[str]:
        """The arrays whose unused cells may hold anything. A spare row of guesses reads all."""
        return self.programs.read_live if self.has_beams or self.width == 1 else ()

    def _bind(self, compiled: Compiled) -> Run:
        return compiled(self.programs.fitted(self._model.weights))
