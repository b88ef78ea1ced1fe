"""Reads a seqio task in shuffle blocks, whose pieces the hosts preprocess and all-gather.

An epoch goes through the source's shards in a shuffled order, up to `PIECES` of them at a time. A
block takes the next records of those shards, as `PIECES` pieces, and shuffles their examples
together. The number of hosts decides only which host makes which piece.
"""

import concurrent.futures
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from mtf_model.data.prefetch import ArrayGroup, InputWorkers, narrowed
from mtf_model.data.source import Cursor, Examples, IteratorState, joined
from mtf_model.data.task_pieces import Piece, TaskPieces
from mtf_model.errors import UsageError
from mtf_model.tokenizers.tokenizing import Tokens
from mtf_model.tokenizers.vocabularies import EOS_ID

# Changing any of these changes every saved place.
PIECES = 8
# Pieces start small, for a quick first batch, and double up to either limit. A block is larger
# only if the task's shuffle buffer is.
_MAX_UNITS, _ENOUGH_TOKENS = 64, 2**21

_MAX_EMPTY_EPOCHS = 8
# A short run may never need another block, so none is begun until it has taken so many examples.
_EXAMPLES_OF_A_SHORT_RUN = 4096


class _Place(NamedTuple):
    """Where a block starts.

    Attributes:
        shards: The number that the source is read in.
        unit: The records in a unit.
        group: Counts the groups of `PIECES` shards in the epoch.
        done: The units of each of its shards that have been read.
        units: The units in each piece of this block.
    """

    shards: int
    unit: int
    epoch: int = 0
    group: int = 0
    done: int = 0
    units: int = 1

    @property
    def groups(self) -> int:
        return math.ceil(self.shards / PIECES)


class _Block:
    """The shuffled examples of a block's pieces."""

    def __init__(self, pieces: Sequence[Piece], seed: int | None, following: _Place) -> None:
        self.following = following
        self._ids = np.concatenate([piece.ids for piece in pieces])
        sizes = np.concatenate([piece.sizes for piece in pieces]).astype(np.int64)
        self._has_inputs = bool((sizes[:, 0] >= 0).all())
        self._sizes = np.maximum(sizes, 0)
        self._starts = np.cumsum(self._sizes.sum(axis=1)) - self._sizes.sum(axis=1)
        self._order = np.arange(len(sizes))
        if seed is not None:
            generator = np.random.default_rng(seed)
            for repeat in np.array_split(self._order, pieces[0].repeats):
                generator.shuffle(repeat)
        # Sizes tell what truncation leaves only if each input ends in its end-of-sequence token.
        self._is_regular = not self._has_inputs or bool(
            self._sizes[:, 0].all()
            and (self._ids[self._starts + self._sizes[:, 0] - 1] == EOS_ID).all()
        )

    def __len__(self) -> int:
        return len(self._order)

    def examples(self, first: int, count: int) -> Examples:
        taken = self._order[first : first + count]
        sizes = self._sizes[taken] if self._is_regular else None
        return Examples(len(taken), lambda place: self._read(taken[place]), sizes)

    def _read(self, number: int) -> Tokens:
        inputs, targets = self._sizes[number].tolist()
        start = int(self._starts[number])
        ids = self._ids[start : start + inputs + targets].astype(np.int32)
        return (
            {"inputs": ids[:inputs], "targets": ids[inputs:]}
            if self._has_inputs
            else {"targets": ids}
        )


class BlockCursor(Cursor):
    """Reads a task's examples without end, from the start or from its `saved` iterator state."""

    def __init__(
        self, task: TaskPieces, saved: Sequence[int] | None, workers: InputWorkers
    ) -> None:
        self._task, self._workers = task, workers
        self._place, self._given = _checked(task, saved) if saved else (_Place(*task.measure()), 0)
        self._group, self._thread = ArrayGroup(workers, task.name), workers.thread()
        self._block: _Block | None = None
        self._coming: concurrent.futures.Future[_Block] | None = None
        self._readers: dict[int, Iterator[Any]] = {}
        self._taken = 0

    def take(self, count: int) -> Examples:
        runs = []
        last_fruitful_epoch = self._place.epoch
        while count:
            if self._block is None:
                coming, self._coming = self._coming, None
                self._block = coming.result() if coming else self._made(self._place)
            if (run := self._block.examples(self._given, count)).count:
                runs.append(run)
                last_fruitful_epoch = self._place.epoch
            self._given, count = self._given + run.count, count - run.count
            self._taken += run.count
            if self._coming is None and self._taken > _EXAMPLES_OF_A_SHORT_RUN:
                self._coming = self._thread.submit(self._made, self._block.following)
            if count:
                self._place, self._block, self._given = self._block.following, None, 0
            if self._place.epoch > last_fruitful_epoch + _MAX_EMPTY_EPOCHS:
                raise UsageError(
                    f"The task {self._task.name!r} gives no more examples. Its source must give "
                    "them again each time that it is read."
                )
        return joined(runs)

    def state(self) -> IteratorState:
        return {self._task.name: [*self._place, self._given]}

    def _made(self, place: _Place) -> _Block:
        """Makes this host's pieces of a block, and gets the others'."""
        shards = self._shards_at(place)
        each = PIECES // len(shards)
        # The first piece moves from host to host, since a small task has no other.
        first = place.epoch * place.groups + place.group
        makers = [(first + number) % self._workers.count for number in range(each * len(shards))]
        with self._group.reporting_failure():
            own = map(_arrays_of, self._own_pieces(place, shards, makers))
            gathered = self._group.all_gather(itertools.chain.from_iterable(own))
        received = [_pieces_in(arrays) for arrays in gathered]
        pieces = [next(received[maker]) for maker in makers]

        is_small = max(len(piece.ids) for piece in pieces) < _ENOUGH_TOKENS
        units = min(2 * place.units, _MAX_UNITS) if is_small else place.units
        size = self._units_at(place, len(makers))
        if any(last.records == size * place.unit for last in pieces[each - 1 :: each]):
            following = place._replace(done=place.done + each * size, units=units)
        else:
            epoch, group = divmod(first + 1, place.groups)
            following = place._replace(epoch=epoch, group=group, done=0, units=units)
            self._readers = {}
        seed = self._task.seed_at(place.epoch, place.group, place.done)
        return _Block(pieces, seed if self._task.shuffle else None, following)

    def _units_at(self, place: _Place, pieces: int) -> int:
        return max(place.units, self._task.least_units(place.unit, pieces))

    def _shards_at(self, place: _Place) -> list[int]:
        order = np.random.default_rng(self._task.seed_at(place.epoch, place.shards, 0, 0, 0))
        return np.array_split(order.permutation(place.shards), place.groups)[place.group].tolist()

    def _own_pieces(self, place: _Place, shards: list[int], makers: list[int]) -> Iterator[Piece]:
        each, me = len(makers) // len(shards), self._workers.index
        size = self._units_at(place, len(makers))
        for first, shard in zip(itertools.count(0, each), shards):
            if me not in makers[first : first + each]:
                continue
            if shard not in self._readers:
                self._readers[shard] = self._task.units(
                    place.epoch, shard, place.shards, place.unit, place.done
                )
            for number in range(first, first + each):
                units = list(itertools.islice(self._readers[shard], size))
                if makers[number] == me:
                    self._workers.check()
                    # A source that is much smaller than a piece is repeated to fill it.
                    is_all = place.shards == 1 and place.done == number == 0
                    fill = place.units * place.unit if is_all else 0
                    where = (place.epoch, place.group, place.done, number)
                    yield self._task.make(units, where, fill, self._workers)


def _checked(task: TaskPieces, saved: Sequence[int]) -> tuple[_Place, int]:
    if len(saved) == len(_Place._fields) + 1:
        place = _Place(*saved[:-1])
        if place.unit and place.group < place.groups <= 2**20 and 0 < place.units <= _MAX_UNITS:
            return place, saved[-1]
    raise UsageError(
        f"The checkpoint's place in the task {task.name!r}, {list(saved)}, is damaged. Restore its "
        ".json file, or remove `data` from that to start the data afresh."
    )


def _arrays_of(piece: Piece) -> list[np.ndarray]:
    return [np.array([piece.records, piece.repeats]), narrowed(piece.ids), piece.sizes]


def _pieces_in(arrays: Sequence[np.ndarray]) -> Iterator[Piece]:
    for counts, ids, sizes in zip(arrays[::3], arrays[1::3], arrays[2::3], strict=True):
        yield Piece(int(counts[0]), int(counts[1]), ids, sizes)
