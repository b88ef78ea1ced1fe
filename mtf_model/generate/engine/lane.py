"""A batch of searches with one beam size, which take their steps together, each at its position."""

import collections
import itertools
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from mtf_model.generate.engine.choice import Choice
from mtf_model.generate.engine.search import Search
from mtf_model.generate.engine.shapes import StepShape
from mtf_model.generate.engine.slots import Prefilled, Slots
from mtf_model.loader import batching
from mtf_model.models.program import Batch

# With no number of slots given, a lane has more than a few only while its state fits in this.
_MAX_BYTES_A_DEVICE = 2**29
# A new shape has room for at least this many tokens of output.
_HOPED_TOKENS = 64
# Where attention reads only live cells, room costs so little that a shape has this much.
_HOPED_LIVE_CELLS = 256
_MAX_FORESEEN = 1024
# A KV cache of this size costs too little to be worth growing by stages.
_FEW_BYTES = 2**22


class Lane:
    """A turn of a lane is `prepare`, then `run` in any thread, and then `finish`."""

    def __init__(
        self,
        slots: Slots,
        saves_memory: bool = False,
        propose: Callable[[Sequence[Search]], None] | None = None,
    ) -> None:
        """`propose` gives searches the guesses that their next step checks."""
        self._slots, self._saves_memory, self._propose = slots, saves_memory, propose
        self._programs, self._plan = slots.programs, slots.plan
        self._running: dict[int, Search] = {}
        self._staged: collections.deque[tuple[Search, Prefilled]] = collections.deque()
        self._choice: Choice | None = None

    def __len__(self) -> int:
        return len(self._running) + len(self._staged)

    @property
    def running(self) -> list[Search]:
        return list(self._running.values())

    @property
    def searches(self) -> list[Search]:
        """Those that are running, and those that have been read and wait for a slot."""
        return [*self._running.values(), *(search for search, _ in self._staged)]

    def prepare(self, waiting: collections.deque[Search], quota: int) -> None:
        """Takes from the waiting until `quota` are running, and plans a step for them all."""
        self._forget_those_over()
        while waiting and len(self) < self._affordable(quota):
            self._read(waiting, quota)
        free = max(0, self._affordable(self._slots.most) - len(self._running))
        entering = list(itertools.islice(self._staged, free))
        self._choice = None
        if not (searches := [*self._running.values(), *(search for search, _ in entering)]):
            return
        if self._propose:
            self._propose(searches)
        shape = self._fit(searches)
        empty = (slot for slot in range(shape.slots) if slot not in self._running)
        if placed := dict(zip(empty, entering, strict=False)):
            self._running.update({slot: self._staged.popleft()[0] for slot in placed})
            self._slots.enter({slot: read for slot, (_, read) in placed.items()})
        rows, has_beams = (shape.slots, self._slots.width), self._slots.has_beams
        features = _beam_features if has_beams else _features
        self._slots.step(features(self._running, rows, shape.cells))
        self._choice = Choice(self._programs, self._running, rows, has_beams)
        self._slots.then(self._choice.make)

    def _read(self, waiting: collections.deque[Search], quota: int) -> None:
        """Plans a prefill. A lane that will stay full reads ahead, so as to read many at once."""
        count = quota if quota == self._slots.most else quota - len(self)
        inputs = [search.request.inputs for search in itertools.islice(waiting, _MAX_FORESEEN)]
        try:
            read = self._slots.prefill(inputs[:count], map(len, inputs))
        except Exception:
            self._staged.append((waiting.popleft(), ({}, 0)))  # It fails with the lane.
            raise
        self._staged.extend((waiting.popleft(), each) for each in read)

    def run(self) -> None:
        self._slots.run()

    def finish(self) -> list[Search]:
        """Advances the searches, and returns those that have news."""
        for slot, search in self._running.items():
            if search.paths and self._choice:
                tops = self._choice.tops(slot) if search.request.log_probs else ()
                search.advance(self._choice.candidates(slot), tops)
        news = [s for s in self._running.values() if s.request.streams or not s.paths]
        self._forget_those_over()
        return news

    def _forget_those_over(self) -> None:
        self._running = {slot: search for slot, search in self._running.items() if search.paths}
        self._staged = collections.deque(pair for pair in self._staged if pair[0].paths)

    def _affordable(self, quota: int) -> int:
        if not self._saves_memory or quota <= (few := batching.few_rows(self._plan)):
            return quota
        if not (searches := self.searches):
            return few
        each = StepShape(1, self._memory(searches), self._hoped_cells(searches))
        most_bytes = _MAX_BYTES_A_DEVICE * self._plan.mesh.size
        while few < quota and 2 * few * self._programs.state_bytes(each) <= most_bytes:
            few *= 2
        return min(few, quota)

    def _fit(self, searches: list[Search]) -> StepShape:
        cells = max(search.cells_needed for search in searches)
        needed = StepShape(len(searches), self._memory(searches), cells)
        hoped = self._hoped_cells(searches)
        most = max(len(s.prompt) + s.limit * s.width for s in searches)
        if self._programs.read_live:
            hoped = max(hoped, min(most, max(len(s.prompt) for s in searches) + _HOPED_LIVE_CELLS))
        if self._programs.state_bytes(needed._replace(cells=most)) <= _FEW_BYTES:
            hoped = most
        moved = self._slots.fit(needed, hoped, list(self._running))
        self._running = dict(zip(moved, self._running.values(), strict=True))
        assert self._slots.shape is not None
        return self._slots.shape

    def _memory(self, searches: list[Search]) -> int:
        if self._programs.continues_prompts:
            return 0
        return max(len(search.request.inputs) for search in searches)

    def _hoped_cells(self, searches: list[Search]) -> int:
        """Returns a size of KV cache that would last a while: twice what outputs hold now."""
        least = _HOPED_TOKENS * (2 if self._slots.has_beams else 1)
        return max(
            len(s.prompt) + min(s.limit * s.width, max(least, 2 * (s.cells_needed - len(s.prompt))))
            for s in searches
        )


def _features(searches: Mapping[int, Search], rows: tuple[int, int], cells: int) -> Batch:
    """Returns what a step without beams is fed. A search's spare rows are past all cells."""
    tokens, positions = np.zeros(rows, np.int32), np.zeros(rows, np.int32)
    for slot, search in searches.items():
        positions[slot] = cells
        for row, path in enumerate(search.rows):
            tokens[slot, row], positions[slot, row] = search.last_token(path), search.position(path)
    return {"tokens": tokens, "positions": positions}


def _beam_features(searches: Mapping[int, Search], rows: tuple[int, int], cells: int) -> Batch:
    """Returns what a step with beams is fed, and gives each beam its next cell."""
    slots, width = rows
    fed: dict[str, np.ndarray] = {n: np.zeros(rows, np.int32) for n in ("tokens", "parents")}
    fed.update(positions=np.zeros(slots, np.int32), cells=np.full(rows, cells, np.int32))
    size = -(-cells // 8)
    masks = [bytes(size)] * (slots * width)
    for slot, search in searches.items():
        count, first = len(search.paths), slot * width
        fed["positions"][slot] = search.position(search.paths[0])
        fed["cells"][slot, :count] = search.take_cells()
        fed["tokens"][slot, :count] = [search.last_token(path) for path in search.paths]
        fed["parents"][slot, :count] = [path.parent for path in search.paths]
        masks[first : first + count] = [p.cells.to_bytes(size, "little") for p in search.paths]
    bits = np.frombuffer(b"".join(masks), np.uint8).reshape(*rows, size)
    return {**fed, "visible": np.unpackbits(bits, -1, cells, "little").view(bool)}
