"""Rectangular parts of named tensors, which is how devices hold them and checkpoints store them."""

from collections.abc import Sequence
from typing import NamedTuple

# The start and the stop in each dimension.
Box = tuple[tuple[int, int], ...]


class Part(NamedTuple):
    name: str
    box: Box


def whole_box(shape: Sequence[int]) -> Box:
    return tuple((0, size) for size in shape)


def box_of(index: Sequence[slice], shape: Sequence[int]) -> Box:
    """Returns the box that an index, such as that of a device's shard, takes from a shape."""
    return tuple(each.indices(size)[:2] for each, size in zip(index, shape, strict=True))


def shape_of(box: Box) -> tuple[int, ...]:
    return tuple(stop - start for start, stop in box)


def overlap(first: Box, second: Box) -> Box | None:
    """Returns what two boxes have in common, if they have anything."""
    common = tuple((max(a, c), min(b, d)) for (a, b), (c, d) in zip(first, second, strict=True))
    return common if first == second or all(start < stop for start, stop in common) else None


def index_of(box: Box, within: Box | None = None) -> tuple[slice, ...]:
    """Returns the index of a box in the whole tensor, or in an array that holds `within`."""
    origin = [start for start, _ in within] if within else [0] * len(box)
    return tuple(slice(a - first, b - first) for (a, b), first in zip(box, origin, strict=True))
