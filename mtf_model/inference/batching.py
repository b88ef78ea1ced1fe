"""Sorts examples by length into batches of a few shapes, since each shape is compiled apart."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from mtf_model.data.packing import padded_batch
from mtf_model.data.tokenizing import Tokens
from mtf_model.preparation import Prepared

# Unless there is just one example, batches have this many rows, or 4, 16, ... times as many,
# up to the batch size if one was given.
_FEW_ROWS = 16
_SHORTEST_ROW = 64
# With this many examples, shorter rows save more time than their shapes take to compile.
_MANY, _SHORTEST_ROW_OF_MANY = 1000, 16


@dataclasses.dataclass(frozen=True)
class Group:
    """A batch, and the place of each of its examples among all of them. Later rows are filler."""

    places: Sequence[int]
    features: dict[str, np.ndarray]

    @property
    def rows(self) -> int:
        return len(next(iter(self.features.values())))


def groups(
    prepared: Prepared,
    examples: Sequence[Tokens],
    lengths: Mapping[str, int],
    places: Sequence[int] | None = None,
) -> Iterator[Group]:
    """Yields the examples at `places`, or all of them, with no feature longer than in `lengths`.

    A user's `predict_fn` may rely on the batch size and the lengths, so it gets exactly those.
    """
    exact = prepared.settings.predict_fn is not None
    rows = prepared.plan.batch_size if exact else _rows(prepared, len(examples))

    shortest = _SHORTEST_ROW_OF_MANY if len(examples) >= _MANY else _SHORTEST_ROW

    def size(place: int) -> int:
        return max(len(ids) for ids in examples[place].values())

    ordered = sorted(range(len(examples)) if places is None else places, key=size, reverse=True)
    for start in range(0, len(ordered), rows):
        taken = ordered[start : start + rows]
        fitted = {
            name: n if exact else rounded_up(size(taken[0]), n, shortest)
            for name, n in lengths.items()
        }
        yield Group(taken, padded_batch([examples[place] for place in taken], fitted, rows))


def rounded_up(length: int, limit: int, shortest: int = _SHORTEST_ROW) -> int:
    """Returns the next doubling of `shortest`, or the limit if that is not much more."""
    rounded = shortest
    while rounded < length:
        rounded *= 2
    return limit if limit <= 1.5 * rounded else rounded


def _rows(prepared: Prepared, count: int) -> int:
    plan = prepared.plan
    if count == 1:
        return plan.mesh.replicas
    few = _FEW_ROWS + -_FEW_ROWS % plan.mesh.replicas
    if prepared.settings.batch_size is None:
        return few
    # A batch size that the directory remembers was chosen for training, perhaps on a whole pod.
    is_remembered = "batch_size" in prepared.configuration.remembered
    most = min(plan.batch_size, 4 * few) if is_remembered else plan.batch_size
    rows = few
    while rows < count:
        rows *= 4
    return min(rows, most)
