"""Fits an example's tokens to the sequences that a model type reads, and counts what is cut."""

import collections

import numpy as np

from mtf_model.errors import UsageError
from mtf_model.plan.batch import Lengths
from mtf_model.system.notices import counted, log
from mtf_model.vocabulary.tokenizing import Tokens
from mtf_model.vocabulary.vocabularies import EOS_ID

_SIDES = ("inputs", "targets")


class Shaper:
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
