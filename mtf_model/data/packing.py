"""Fits examples to a model's lengths, counts what is cut, and packs them into rows.

seqio's packer closes a row at the first example that does not fit, and a run cannot resume from
the middle of its output. This one looks through a whole window of examples for room.
"""

import collections
import functools
from collections.abc import Mapping, Sequence

import numpy as np

from mtf_model.errors import UsageError
from mtf_model.io.messages import counted, log
from mtf_model.parallel.batch import Lengths
from mtf_model.tokenizers.tokenizing import Tokens
from mtf_model.tokenizers.vocabularies import EOS_ID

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


_SIDES = ("inputs", "targets")


class FeatureConverter:
    """Cuts sequences to their lengths, keeping their end-of-sequence tokens.

    For `lm`, inputs are a prompt: they lose their end-of-sequence token, are cut from the front,
    and go before the targets as negative ids, which Mesh TensorFlow reads but does not score.
    A conversation has such a prompt within its targets, and it too is cut from the front.
    For `aligned`, targets are padded or cut to the length of their inputs.
    """

    def __init__(self, model_type: str, lengths: Lengths) -> None:
        self.model_type = model_type
        self.lengths = lengths
        self._examples = self.examples_cut = 0
        self._longest: collections.Counter[str] = collections.Counter()

    def row_lengths(self, has_inputs: bool) -> dict[str, int]:
        """Returns the length of each feature in a row of shaped examples."""
        inputs, targets = self.lengths.inputs, self.lengths.targets
        if self.model_type == "lm":
            joined = min(inputs + targets, self.lengths.context or inputs + targets)
            return {"targets": joined if has_inputs else targets}
        return {"inputs": inputs, "targets": inputs if self.model_type == "aligned" else targets}

    def shape(self, example: Tokens) -> Tokens:
        self._check_sides("inputs" in example)
        whole = dict(example)
        if self.model_type == "lm" and "inputs" in whole and _is_ended(whole["inputs"]):
            whole["inputs"] = whole["inputs"][:-1]
        sizes = [len(whole.get(side, ())) for side in _SIDES]
        fits = sizes[0] <= self.lengths.inputs and sizes[1] <= self.lengths.targets
        if not fits or (self.lengths.context and sum(sizes) >= self.lengths.context):
            sizes = list(map(int, self.lengths.kept(*sizes)))
        limits = dict(zip(_SIDES, sizes, strict=True))
        if self.model_type == "aligned":
            limits["targets"] = min(sizes)
        cut = {side: self._cut(side, ids, limits[side]) for side, ids in whole.items()}
        self._examples += 1
        self.examples_cut += any(len(cut[side]) < len(whole[side]) for side in whole)

        if len(cut) == 2 and self.model_type == "lm":
            return {"targets": np.concatenate([-cut["inputs"], cut["targets"]])}
        if len(cut) == 2 and self.model_type == "aligned":
            cut["targets"] = np.pad(cut["targets"], (0, len(cut["inputs"]) - len(cut["targets"])))
        return cut

    def shaped_sizes(self, sizes: np.ndarray) -> np.ndarray:
        """Returns the sizes that `shape` would leave, [examples, features of `row_lengths`].

        Args:
            sizes: [examples, 2], of inputs and targets that each have their end-of-sequence token.
                An example with no inputs has 0 for them.
        """
        _, cut = self._sizes_before_and_after(sizes)
        if self.model_type == "lm":
            return (cut[0] + cut[1])[:, None]
        return np.stack([cut[0], cut[0] if self.model_type == "aligned" else cut[1]], axis=1)

    def note_cuts(self, sizes: np.ndarray) -> None:
        """Takes examples into the next report, given their sizes as for `shaped_sizes`."""
        whole, cut = self._sizes_before_and_after(sizes)
        is_cut = cut < whole
        self._examples += len(sizes)
        self.examples_cut += int(np.count_nonzero(is_cut[0] | is_cut[1]))
        for side, lengths, chosen in zip(("inputs", "targets"), whole, is_cut, strict=True):
            if chosen.any():
                self._longest[side] = max(self._longest[side], int(lengths[chosen].max()))

    def report_cuts(self, source: str) -> None:
        """Warns of the examples that were cut since the last report."""
        if self.examples_cut:
            limits = self.lengths.as_dict()
            longest = " and ".join(
                f"{side} have up to {length} tokens, for a length of {limits[side]}"
                for side, length in sorted(self._longest.items())
            )
            is_aligned = self.model_type == "aligned"
            aligned = " An aligned model's targets also end with its inputs." if is_aligned else ""
            log.warning(
                f"{self.examples_cut:,} of {counted(self._examples, 'example')} in {source} had "
                f"to be cut to the sequence length: {longest}. Raise sequence_length to keep them "
                f"whole.{aligned}"
            )
        self._examples = self.examples_cut = 0
        self._longest.clear()

    def _check_sides(self, has_inputs: bool) -> None:
        if not has_inputs and self.model_type != "lm":
            raise UsageError(
                f"model_type={self.model_type!r} needs inputs and targets, and the data has only "
                "targets. Give two columns, or use model_type='lm'."
            )

    def _sizes_before_and_after(self, sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns two arrays of [2, examples]: the sizes that are to be cut, and what is left."""
        whole = np.array(sizes.T, np.int32, order="C")
        self._check_sides(bool(whole[0].all()))
        if self.model_type == "lm":
            whole[0] = np.maximum(whole[0] - 1, 0)
        cut = np.array(self.lengths.kept(*whole), np.int32)
        if self.model_type == "aligned":
            cut[1] = np.minimum(cut[1], cut[0])
        return whole, cut

    def _cut(self, side: str, ids: np.ndarray, limit: int) -> np.ndarray:
        if len(ids) <= limit:
            return ids
        self._longest[side] = max(self._longest[side], len(ids))
        if self.model_type == "lm" and side == "inputs":
            return ids[len(ids) - limit :]
        if ids[0] < 0:
            # A conversation's prompt is negative, and gives way to its answer.
            prompt = int(np.argmax(ids > 0))
            room = limit - (len(ids) - prompt)
            return ids[max(0, prompt - (room if room > 0 else limit // 4)) :][:limit]
        keeps_its_end = _is_ended(ids) and ids.min() >= 0
        return np.append(ids[: limit - 1], ids[-1]) if keeps_its_end else ids[:limit]


def _is_ended(ids: np.ndarray) -> bool:
    return len(ids) > 0 and bool(ids[-1] == EOS_ID)
