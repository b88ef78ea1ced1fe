"""Training batches, and the place in the data that a run can resume from."""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Mapping

import numpy as np

from mtf_model.data import packing
from mtf_model.data.shaping import Shaper
from mtf_model.data.sources import Mixture, Source
from mtf_model.errors import UsageError
from mtf_model.system.notices import log
from mtf_model.vocabulary.tokenizing import Tokens

# Examples are packed this many at a time. Changing it changes every saved position.
WINDOW = 1024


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
        return "/".join(map(str, (self.source.identity, *parts)))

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
        if isinstance(self.source, Mixture):
            raise UsageError(f"epochs={epochs} has no meaning for {self.source.name}. Give steps.")
        if self.source.size is None:
            log.info(f"Counting the examples of {self.source.name}.")
        examples = before + epochs * (self.source.size or sum(1 for _ in self.source.once()))
        if start.examples >= examples:
            return 0
        places = enumerate((at for _, _, at in self._rows(start)), 1)
        rows = next(count for count, at in places if at.examples >= examples)
        return math.ceil(rows / math.prod(self.shape))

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
            lengths = self.shaper.row_lengths(has_inputs="inputs" in window[0])
            shaped = [self.shaper.shape(example) for example in window]
            rows = packing.pack(shaped, lengths) if self.pack else [[each] for each in shaped]
            yield rows, lengths, len(window)
