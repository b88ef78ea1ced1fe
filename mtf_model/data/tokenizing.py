"""Text to ids and back, with an account of the characters that a vocabulary lacks."""

import collections
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from mtf_model.data.byte_level import ByteLevelVocabulary
from mtf_model.data.vocabulary import EOS_ID, Vocabularies
from mtf_model.errors import UsageError
from mtf_model.notices import log

# The ids of an example's "targets" and perhaps its "inputs", unpadded.
Tokens = Mapping[str, np.ndarray]

_MOST_CHARACTERS_NAMED = 8


class Tokenizer:
    def __init__(self, vocabularies: Vocabularies) -> None:
        self.vocabularies = vocabularies
        self._is_unknown: dict[tuple[str, str], bool] = {}
        self._unknown: collections.Counter[str] = collections.Counter()
        self._characters = 0

    def encode(self, inputs: str | None, targets: str | None, end_targets: bool = True) -> Tokens:
        """Returns the ids of the sides that are given, each with an end-of-sequence token."""
        tokens = {}
        for side, text, ends in (("inputs", inputs, True), ("targets", targets, end_targets)):
            if text is not None:
                tokens[side] = np.array(self._ids(side, text) + [EOS_ID] * ends, np.int32)
        return tokens

    def decode(self, ids: Iterable[int], side: str = "targets") -> Any:
        """Returns the text of the ids that come before an end-of-sequence token."""
        return getattr(self.vocabularies, side).decode(before_the_end([int(i) for i in ids]))

    def report_unknown_characters(self, source: str) -> None:
        """Warns of the characters that became the unknown token since the last report."""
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
        self._characters = 0

    def _ids(self, side: str, text: Any) -> list[int]:
        vocabulary = getattr(self.vocabularies, side)
        if isinstance(text, str) == _takes_ids(vocabulary):
            wanted = "lists of ids" if isinstance(text, str) else "strings"
            raise UsageError(f"{side} holds {text!r}, but this model's vocabulary takes {wanted}.")
        if not isinstance(text, str):
            return list(text)
        # A space before a word is a part of GPT-2's token for it.
        ids = list(
            vocabulary.encode(text if isinstance(vocabulary, ByteLevelVocabulary) else text.strip())
        )
        self._characters += len(text)
        unk_id = getattr(vocabulary, "unk_id", None)
        if unk_id in ids:
            for char in text:
                if (side, char) not in self._is_unknown:
                    self._is_unknown[side, char] = unk_id in vocabulary.encode(char)
                if self._is_unknown[side, char]:
                    self._unknown[char] += 1
        return ids


def _takes_ids(vocabulary: Any) -> bool:
    # seqio takes seconds to import, and none of its vocabularies can exist before that.
    seqio = sys.modules.get("seqio")
    return seqio is not None and isinstance(vocabulary, seqio.PassThroughVocabulary)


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
