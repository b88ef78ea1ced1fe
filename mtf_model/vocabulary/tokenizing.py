"""Text to ids and back, with an account of what a vocabulary cannot read or write."""

import array
import collections
import functools
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from mtf_model.compat.seqio_classes import is_seqios
from mtf_model.errors import UsageError
from mtf_model.system.notices import log
from mtf_model.vocabulary import batched
from mtf_model.vocabulary.byte_level import ByteLevelVocabulary
from mtf_model.vocabulary.coverage import Coverage
from mtf_model.vocabulary.plain import with_sentinels_apart
from mtf_model.vocabulary.vocabularies import EOS_ID, Vocabularies, is_sentencepiece

# The ids of an example's "targets" and perhaps its "inputs", unpadded.
Tokens = Mapping[str, np.ndarray]

_TARGETS_KEPT = 256


class Tokenizer:
    """Gives a model's ids for text. `coverage` has what was lost since the last report."""

    def __init__(self, vocabularies: Vocabularies) -> None:
        self.vocabularies = vocabularies
        self.coverage = Coverage()
        self._is_unknown: dict[tuple[str, str], bool] = {}
        # Labels come again and again.
        self._written = functools.lru_cache(_TARGETS_KEPT)(
            lambda ids: vocabularies.targets.decode(list(ids))
        )

    def encode(self, inputs: str | None, targets: str | None, end_targets: bool = True) -> Tokens:
        """Returns the ids of the sides that are given, each with an end-of-sequence token."""
        tokens = {}
        for side, text, ends in (("inputs", inputs, True), ("targets", targets, end_targets)):
            if text is not None:
                ids = self._ids(side, text)
                ids = _enclosed(ids, *tokens_around(self.vocabularies, side)) if ends else ids
                tokens[side] = np.array(ids, np.int32)
        return tokens

    def encode_all(self, side: str, texts: list[str]) -> tuple[np.ndarray, np.ndarray]:
        """Returns what `encode` gives for each of the texts, end to end, and each one's length."""
        vocabulary = getattr(self.vocabularies, side)
        _check_kind(vocabulary, side, texts[0])
        if _ignores_outer_space(vocabulary):
            texts = list(map(str.strip, texts))
        counts = collections.Counter(texts)
        distinct = list(counts)
        rows = batched.encode_all(vocabulary, _as_read(vocabulary, distinct))
        lengths = np.fromiter(map(len, rows), np.int64, len(rows))
        ends = np.cumsum(lengths)
        ids = _joined(rows)

        self.coverage.characters += sum(map(len, texts))
        unknown = np.flatnonzero(ids == getattr(vocabulary, "unk_id", None))
        lossy = dict.fromkeys(distinct[n] for n in np.searchsorted(ends, unknown, "right").tolist())
        self._note_unknown(side, "".join(text * counts[text] for text in lossy))
        if side == "targets":
            self.coverage.targets += len(texts)
            whole = {t: row for t, row in zip(distinct, rows, strict=True) if t not in lossy}
            decoded = batched.decode_all(vocabulary, list(whole.values()))
            for text, written in zip(whole, decoded, strict=True):
                if written != text:
                    self.coverage.note_altered(text, str(written), counts[text])

        if (around := tokens_around(self.vocabularies, side)) == ([], [EOS_ID]):
            ids, lengths = np.insert(ids, ends, EOS_ID), lengths + 1
        else:
            rows = [_enclosed(row, *around) for row in rows]
            ids, lengths = _joined(rows), np.fromiter(map(len, rows), np.int64, len(rows))
        if len(distinct) == len(texts):
            return ids, lengths
        place_of = dict(zip(distinct, itertools.count()))
        return _gathered(ids, lengths, np.fromiter(map(place_of.get, texts), np.int64, len(texts)))

    def note_pretokenized(self, record: Mapping[str, Any]) -> None:
        """Takes the text that seqio kept of a record into the next report."""
        for side in ("inputs", "targets"):
            text = record.get(f"{side}_pretokenized")
            if isinstance(text, bytes) and not _takes_ids(getattr(self.vocabularies, side)):
                self._ids(side, text.decode(errors="replace"))

    def decode(self, ids: Iterable[int], side: str = "targets") -> Any:
        """Returns the text of the ids that come before an end-of-sequence token."""
        return getattr(self.vocabularies, side).decode(before_the_end([int(i) for i in ids]))

    def report_unknown_characters(self, source: str) -> None:
        """Warns of unknown characters, and of targets that lose others, since the last report."""
        for warning in self.coverage.warnings(source):
            log.warning(warning)
        self.coverage = Coverage()

    def _ids(self, side: str, text: Any) -> list[int]:
        vocabulary = getattr(self.vocabularies, side)
        _check_kind(vocabulary, side, text)
        if not isinstance(text, str):
            return list(text)
        text = text.strip() if _ignores_outer_space(vocabulary) else text
        ids = list(vocabulary.encode(*_as_read(vocabulary, [text])))
        self.coverage.targets += side == "targets"
        self.coverage.characters += len(text)
        if getattr(vocabulary, "unk_id", None) in ids:
            self._note_unknown(side, text)
        elif side == "targets" and (written := self._written(tuple(ids))) != text:
            self.coverage.note_altered(text, str(written))
        return ids

    def _note_unknown(self, side: str, text: str) -> None:
        vocabulary = getattr(self.vocabularies, side)
        for char, count in collections.Counter(text).items():
            if (side, char) not in self._is_unknown:
                self._is_unknown[side, char] = vocabulary.unk_id in vocabulary.encode(char)
            if self._is_unknown[side, char]:
                self.coverage.unknown[char] += count


def tokens_around(vocabularies: Vocabularies, side: str) -> tuple[list[int], list[int]]:
    """Returns the ids that go before and after an example's "inputs" or "targets"."""
    vocabulary = getattr(vocabularies, side)
    is_json = isinstance(vocabulary, ByteLevelVocabulary)
    return vocabulary.tokens_around(side) if is_json else ([], [EOS_ID])


def _enclosed(ids: list[int], before: list[int], after: list[int]) -> list[int]:
    # An encoder needs at least one token to read.
    return [*before, *ids, *after] or [EOS_ID]


def _as_read(vocabulary: Any, texts: list[str]) -> list[str]:
    """Returns texts as a vocabulary must be given them."""
    if is_sentencepiece(vocabulary) and "<extra_id_" in "".join(texts):
        return [with_sentinels_apart(vocabulary, text) for text in texts]
    return texts


def _joined(rows: list[list[int]]) -> np.ndarray:
    """Returns lists of ids end to end, in a quarter of the time that `np.fromiter` takes."""
    ids = array.array("I")
    for row in rows:
        ids.fromlist(row)
    return np.asarray(ids).astype(np.int32)


def _gathered(
    ids: np.ndarray, lengths: np.ndarray, places: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the sequences at the places, in the same form: end to end, with their lengths."""
    taken = lengths[places]
    shifts = np.cumsum(lengths)[places] - np.cumsum(taken)
    return ids[np.repeat(shifts, taken) + np.arange(taken.sum())], taken


def _ignores_outer_space(vocabulary: Any) -> bool:
    # A space before a word is a part of GPT-2's token for it.
    return not isinstance(vocabulary, ByteLevelVocabulary)


def _check_kind(vocabulary: Any, side: str, text: Any) -> None:
    if isinstance(text, str) == _takes_ids(vocabulary):
        wanted = "lists of ids" if isinstance(text, str) else "strings"
        raise UsageError(f"{side} holds {text!r}, but this model's vocabulary takes {wanted}.")


def _takes_ids(vocabulary: Any) -> bool:
    return is_seqios(vocabulary, "PassThroughVocabulary")


def checked_text(name: str, value: Any) -> Any:
    """Returns one of a user's texts, which may be bytes, or ids for a vocabulary of ids."""
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    if not isinstance(value, str | list | np.ndarray):
        raise UsageError(f"{name} holds {value!r}, which is not text. Give a list of strings.")
    return value


def before_the_end(ids: Sequence[int]) -> list[int]:
    """Returns the ids before the end-of-sequence token, or before the padding if there is none."""
    kept = list(ids)
    return kept[: kept.index(EOS_ID)] if EOS_ID in kept else np.trim_zeros(kept, "b")
