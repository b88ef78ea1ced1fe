"""Puts examples into rows of fixed length: several to a row, or one.

seqio's packer closes a row at the first example that does not fit, and a run cannot resume from
the middle of its output. This one looks through a whole window of examples for room.
"""

import functools
from collections.abc import Mapping, Sequence

import numpy as np

from mtf_model.vocabulary.tokenizing import Tokens

Row = Sequence[Tokens]
_ROWS_OF_SLACK = 32


def first_fit(sizes: Sequence[Sequence[int]], lengths: Mapping[str, int]) -> list[list[int]]:
    """Returns the numbers of each row's examples, given their sizes in the order of `lengths`."""
    room = np.tile(_capacity(lengths), (len(sizes), 1))
    rows: list[list[int]] = []
    for number, size in enumerate(sizes):
        needed = [*size, 1]
        place = int((room[: len(rows) + 1] >= needed).all(axis=1).argmax())
        room[place] -= needed
        if place == len(rows):
            rows.append([])
        rows[place].append(number)
    return rows


def rows_of(windows: Sequence[np.ndarray], lengths: Mapping[str, int]) -> list[np.ndarray]:
    """Returns the row that `first_fit` gives each example of each window.

    The windows are packed side by side, so many take little longer than one.

    Args:
        windows: The sizes of each one's examples, [examples, features in the order of `lengths`].
    """
    capacity, longest = _capacity(lengths), max(map(len, windows))
    dtype = np.min_scalar_type(max(capacity))
    # A short window is filled up with examples that need no room, and are cut off at the end.
    needed = np.zeros((longest, len(capacity), len(windows), 1), dtype)
    for number, sizes in enumerate(windows):
        needed[: len(sizes), :-1, number, 0] = sizes
        needed[: len(sizes), -1, number] = 1
    # With two target tokens or more in each example, a row cannot reach its limit of examples.
    if min(sizes[:, list(lengths).index("targets")].min() for sizes in windows) > 1:
        capacity, needed = capacity[:-1], needed[:, :-1]
    room = np.empty((len(capacity), len(windows), longest), dtype)
    room.T[:] = capacity
    rows = np.empty((len(windows), longest), np.min_scalar_type(longest))
    firsts, flat = np.arange(0, room.size, longest).reshape(room.shape[:2]), room.reshape(-1)
    width = 0
    for number, example in enumerate(needed):
        # An example opens at most one row, so the open ones need be counted only now and then.
        if number % _ROWS_OF_SLACK == 0:
            width = int(rows[:, :number].max(initial=0)) + 1 + _ROWS_OF_SLACK
        fits = functools.reduce(np.logical_and, room[:, :, :width] >= example)
        rows[:, number] = places = fits.argmax(axis=1)
        flat[firsts + places] -= example[:, :, 0]
    return [places[: len(sizes)] for places, sizes in zip(rows, windows, strict=True)]


def _capacity(lengths: Mapping[str, int]) -> list[int]:
    """Returns the most that a row can hold of each feature's tokens, and then of examples."""
    # Mesh TensorFlow's `delimited_lm` numbers a row's examples from 1, below the targets' length.
    return [*lengths.values(), max(1, lengths["targets"] - 1)]


def packed_batch(rows: Sequence[Row], lengths: Mapping[str, int]) -> dict[str, np.ndarray]:
    """Returns each feature, with its `_segmentation` (from 1) and `_position` (from 0)."""
    batch = {}
    filled = [(place, row) for place, row in enumerate(rows) if row]
    for name, length in lengths.items():
        ids, segments, positions = (np.zeros((len(rows), length), np.int32) for _ in range(3))
        for place, row in filled:
            start = 0
            for segment, example in enumerate(row, 1):
                span = slice(start, start + len(example[name]))
                ids[place, span] = example[name]
                segments[place, span] = segment
                positions[place, span] = np.arange(len(example[name]))
                start = span.stop
        batch.update({name: ids, f"{name}_segmentation": segments, f"{name}_position": positions})
    return batch


def padded_batch(
    examples: Sequence[Tokens], lengths: Mapping[str, int], rows: int
) -> dict[str, np.ndarray]:
    """Returns one example to a row. Rows left over repeat the first, so they end no later."""
    batch = {name: np.zeros((rows, length), np.int32) for name, length in lengths.items()}
    for place, example in enumerate([*examples, *[examples[0]] * (rows - len(examples))]):
        for name, ids in batch.items():
            ids[place, : len(example[name])] = example[name]
    return batch
