"""Text to ids and back, with an account of what a vocabulary cannot read or write."""

import collections
import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from mtf_model.compat.seqio_classes import is_seqios
from mtf_model.errors import UsageError
from mtf_model.system.notices import counted, log
from mtf_model.vocabulary.byte_level import ByteLevelVocabulary
from mtf_model.vocabulary.vocabularies import EOS_ID, Vocabularies

# The ids of an example's "targets" and perhaps its "inputs", unpadded.
Tokens = Mapping[str, np.ndarray]

_MOST_CHARACTERS_NAMED = 8
_CONTEXT = 20
_TARGETS_KEPT = 256


class Tokenizer:
    def __init__(self, vocabularies: Vocabularies) -> None:
        self.vocabularies = vocabularies
        self._is_unknown: dict[tuple[str, str], bool] = {}
        self._unknown: collections.Counter[str] = collections.Counter()
        self._characters = 0
        self._targets = self._altered = 0
        self._first_altered = ""
        # Labels come again and again.
        self._written = functools.lru_cache(_TARGETS_KEPT)(
            lambda ids: vocabularies.targets.decode(list(ids))
        )

    def encode(self, inputs: str | None, targets: str | None, end_targets: bool = True) -> Tokens:
        """Returns the ids of the sides that are given, each with an end-of-sequence token."""
        tokens = {}
        for side, text, ends in (("inputs", inputs, True), ("targets", targets, end_targets)):
            if text is not None:
                tokens[side] = np.array(self._ids(side, text) + [EOS_ID] * ends, np.int32)
        return tokens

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
        if self._altered:
            log.warning(
                f"The vocabulary cannot write {self._altered:,} of the "
                f"{counted(self._targets, 'target')} in {source} exactly: {self._first_altered}. "
                "No output can equal those, however low the loss. Put a marker such as ' | ' for a "
                "line break or a tab, rewrite the other characters, or use another vocabulary."
            )
        if self._unknown:
            named = self._unknown.most_common(_MOST_CHARACTERS_NAMED)
            listed = ", ".join(f"{char!r} ({count:,})" for char, count in named)
            more = len(self._unknown) - len(named)
            share = self._unknown.total() / self._characters
            log.warning(
                f"The vocabulary lacks {f'{share:.2%}' if share >= 1e-4 else 'under 0.01%'} of the "
                f"characters in {source}: {listed}{f' and {more} more' if more else ''}. The "
                "model can neither read nor write them. Replace them, or use a wider vocabulary."
            )
        self._unknown.clear()
        self._characters = self._targets = self._altered = 0

    def _ids(self, side: str, text: Any) -> list[int]:
        vocabulary = getattr(self.vocabularies, side)
        if isinstance(text, str) == _takes_ids(vocabulary):
            wanted = "lists of ids" if isinstance(text, str) else "strings"
            raise UsageError(f"{side} holds {text!r}, but this model's vocabulary takes {wanted}.")
        if not isinstance(text, str):
            return list(text)
        # A space before a word is a part of GPT-2's token for it.
        text = text if isinstance(vocabulary, ByteLevelVocabulary) else text.strip()
        ids = list(vocabulary.encode(text))
        self._targets += side == "targets"
        self._characters += len(text)
        unk_id = getattr(vocabulary, "unk_id", None)
        if unk_id in ids:
            for char in text:
                if (side, char) not in self._is_unknown:
                    self._is_unknown[side, char] = unk_id in vocabulary.encode(char)
                if self._is_unknown[side, char]:
                    self._unknown[char] += 1
        elif side == "targets" and (written := self._written(tuple(ids))) != text:
            # SentencePiece folds line breaks, tabs and runs of spaces, and normalizes Unicode.
            if not self._altered:
                self._first_altered = _difference(text, str(written))
            self._altered += 1
        return ids


def _difference(text: str, written: str) -> str:
    """Quotes two texts around the first place at which they differ."""
    same = next((n for n, char in enumerate(text) if char != written[n : n + 1]), len(text))
    start = max(0, same - _CONTEXT)
    around = slice(start, start + 2 * _CONTEXT)
    return f"{text[around]!r} comes out as {written[around]!r}"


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
