"""Cuts arrays of examples into batches, for a `PipelineModel`."""

import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from mtf_model.data.stream import Position, TrainingBatch
from mtf_model.errors import UsageError
from mtf_model.graph.program import Batch, Dimensions


@dataclasses.dataclass(frozen=True)
class Arrays:
    """Features with one example to a row, flattened, and the dimensions that each example had."""

    rows: Mapping[str, np.ndarray]
    dimensions: Mapping[str, Dimensions]

    @classmethod
    def of(
        cls, inputs: Any, input_dims: Sequence[str], labels: Any, label_dims: Sequence[str]
    ) -> "Arrays":
        rows, dimensions = {}, {}
        given = [("inputs", "input", inputs, input_dims), ("targets", "label", labels, label_dims)]
        for feature, word, values, names in given[: 1 if labels is None else 2]:
            array = np.asarray(values)
            if array.ndim != len(names) + 1 or not len(array) or array.dtype.kind not in "biuf":
                raise UsageError(
                    f"{word}s have shape {array.shape} and dtype {array.dtype}. Give numbers, with "
                    f"one axis of examples and one for each of {word}_dims={list(names)}."
                )
            dtype = np.float32 if array.dtype.kind == "f" else np.int32
            rows[feature] = array.reshape(len(array), -1).astype(dtype, copy=False)
            dimensions[feature] = tuple(zip(names, array.shape[1:], strict=True))
        if len({len(array) for array in rows.values()}) > 1:
            raise UsageError(
                f"There are {len(inputs)} inputs and {len(labels)} labels. Give as many of each."
            )
        return cls(rows, dimensions)

    def __len__(self) -> int:
        return len(self.rows["inputs"])

    def at(self, indices: Any) -> Batch:
        return {name: array[indices] for name, array in self.rows.items()}

    def shuffled(self, batch_size: int, seed: int, start: Position) -> Iterator[TrainingBatch]:
        """Yields batches for ever, from `start`. Each epoch has an order of its own."""
        done = start.examples
        order = functools.lru_cache(2)(
            lambda n: np.random.default_rng([seed, n]).permutation(len(self))
        )
        while True:
            places = (divmod(n, len(self)) for n in range(done, done + batch_size))
            done += batch_size
            yield _Examples(
                self.at([order(epoch)[n] for epoch, n in places]), Position(examples=done)
            )


class _Examples(TrainingBatch):
    """A batch with no padding, in which an example counts as one token."""

    @property
    def tokens(self) -> int:
        return len(self.features["inputs"])

    @property
    def places(self) -> int:
        return self.tokens
