"""Training batches, and the place in the data that a run can resume from."""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Mapping

import numpy as np

from mtf_model.data import packing
from mtf_model.data.shaping import Shaper
from mtf_model.data.source import Source, StoredSource
from mtf_model.system.progress import waiting
from mtf_model.vocabulary.tokenizing import Tokens

# Examples are packed this many at a time. Changing it changes every saved position.
WINDOW = 1024
# To count a run's steps, this many windows are packed side by side.
_WINDOWS_AT_ONCE = 512


@dataclasses.dataclass(frozen=True)
class Position:
    """After `rows` rows of the window that starts at example `index` of an epoch.

    `examples` counts all that have been trained on.
    """

    epoch: int = 0
    index: int = 0
    rows: int = 0
    examples: int = 0


_START = Position()


@dataclasses.dataclass(frozen=True)
class TrainingBatch:
    features: Mapping[str, np.ndarray]
    after: Position

    @property
    def tokens(self) -> int:
        return sum(int(np.count_nonzero(ids)) for ids in self._ids)

    @property
    def places(self) -> int:
        return sum(ids.size for ids in self._ids)

    @property
    def _ids(self) -> list[np.ndarray]:
        return [self.features[side] for side in ("inputs", "targets") if side in self.features]


@dataclasses.dataclass(frozen=True)
class Stream:
    """A source's examples as batches of `shape`: [rows], or [ensemble members, rows]."""

    source: Source
    shaper: Shaper
    shape: tuple[int, ...]
    pack: bool = True

    @property
    def identity(self) -> str:
        """Equal for streams in which a `Position` means the same, whatever their batch size."""
        lengths = self.shaper.lengths
        parts = (self.shaper.model_type, lengths.inputs, lengths.targets, self.pack)
        identity = "/".join(map(str, (self.source.identity, *parts)))
        return f"{identity}|{self.source.text_digest}" if self.source.text_digest else identity

    def continues(self, saved: str) -> bool:
        """Whether a position in the stream with a saved `identity` means the same in this one."""
        return saved in (self.identity, self.identity.removesuffix(f"|{self.source.text_digest}"))

    def has_examples_of(self, saved: str) -> bool:
        """Whether the stream with a saved `identity` had the same examples, in whatever order."""
        digest = self.source.text_digest
        is_same_text = not digest or "|" not in saved or saved.endswith(f"|{digest}")
        return is_same_text and saved.startswith(f"{self.source.contents}/")

    def batches(self, start: Position) -> Iterator[TrainingBatch]:
        rows = self._rows(start)
        while True:
            taken, lengths, positions = zip(
                *itertools.islice(rows, math.prod(self.shape)), strict=True
            )
            if self.pack:
                features = packing.packed_batch(taken, lengths[0])
            else:
                features = packing.padded_batch([row[0] for row in taken], lengths[0], len(taken))
            shaped = {name: ids.reshape(*self.shape, -1) for name, ids in features.items()}
            yield TrainingBatch(shaped, positions[-1])

    def steps_in(self, epochs: float, start: Position = _START, before: int = 0) -> int:
        """Returns the number of batches from `start` that complete so many epochs, by packing them.

        The first `before` of the examples that `start` counts do not count toward them.
        """
        wanted = math.ceil(before + epochs * self.source.count()) - start.examples
        if wanted <= 0:
            return 0
        with waiting("Counting the run's steps"):
            if isinstance(self.source, StoredSource):
                rows = self._rows_by_sizes(self.source, start, wanted)
            else:
                places = enumerate((at for _, _, at in self._rows(start)), 1)
                rows = next(n for n, at in places if at.examples >= start.examples + wanted)
        return math.ceil(rows / math.prod(self.shape))

    def _rows_by_sizes(self, source: StoredSource, start: Position, wanted: int) -> int:
        """Counts the rows that `_rows` would yield for so many examples, with no tokens read."""
        if not self.pack:
            return wanted
        lengths = self.shaper.row_lengths(source.has_inputs)
        windows = map(self.shaper.shaped_sizes, _windows_of_sizes(source, start))
        rows, done = 0, start.rows
        while True:
            enough = wanted // min(WINDOW, source.size) + 2
            group = list(itertools.islice(windows, min(enough, _WINDOWS_AT_ONCE)))
            by_row = np.concatenate(packing.examples_by_row(group, lengths))[done:]
            totals = np.cumsum(by_row)
            if totals[-1] >= wanted:
                return rows + int(np.searchsorted(totals, wanted)) + 1
            rows, wanted, done = rows + len(by_row), wanted - int(totals[-1]), 0

    def _rows(self, at: Position) -> Iterator[tuple[packing.Row, Mapping[str, int], Position]]:
        while True:
            for rows, lengths, size in self._windows(at.epoch, at.index):
                for row in rows[at.rows :]:
                    at = Position(at.epoch, at.index, at.rows + 1, at.examples + len(row))
                    yield row, lengths, at
                at = dataclasses.replace(at, index=at.index + size, rows=0)
            at = Position(epoch=at.epoch + 1, examples=at.examples)

    def _windows(
        self, epoch: int, skip: int
    ) -> Iterator[tuple[list[list[Tokens]], Mapping[str, int], int]]:
        """Yields the rows of each window, their lengths, and the number of examples in them."""
        examples = self.source.epoch(epoch, skip)
        while window := list(itertools.islice(examples, WINDOW)):
            lengths = self.shaper.row_lengths(self.source.has_inputs or "inputs" in window[0])
            shaped = [self.shaper.shape(example) for example in window]
            rows = packing.pack(shaped, lengths) if self.pack else [[each] for each in shaped]
            yield rows, lengths, len(window)


def _windows_of_sizes(source: StoredSource, start: Position) -> Iterator[np.ndarray]:
    for epoch in itertools.count(start.epoch):
        sizes = source.sizes(epoch)
        for first in range(start.index if epoch == start.epoch else 0, len(sizes), WINDOW):
            yield sizes[first : first + WINDOW].copy()  # A view would keep the whole epoch's.
