"""Counts the text that a vocabulary cannot encode or decode exactly, and words the warnings."""

import collections
import dataclasses
from collections.abc import Iterator

from mtf_model.io.messages import counted

_MAX_CHARACTERS_NAMED = 8
_CONTEXT = 20


@dataclasses.dataclass
class Coverage:
    """Counts what has been tokenized, and what was lost of it.

    Attributes:
        unknown: How often each character became the unknown token.
        altered: The targets with no unknown token whose ids still decode to other text.
            SentencePiece folds line breaks, tabs and runs of spaces, and normalizes Unicode.
        shortened: The conversations that lost their oldest turns, to fit the sequence length.
        unread: How often the chat template left out each kind of field or turn.
    """

    characters: int = 0
    targets: int = 0
    unknown: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    altered: int = 0
    first_altered: str = ""
    shortened: int = 0
    unread: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)

    def note_altered(self, text: str, written: str, count: int = 1) -> None:
        self.first_altered = self.first_altered or _difference(text, written)
        self.altered += count

    def add(self, later: "Coverage") -> None:
        self.characters += later.characters
        self.targets += later.targets
        self.unknown.update(later.unknown)
        self.altered += later.altered
        self.first_altered = self.first_altered or later.first_altered
        self.shortened += later.shortened
        self.unread.update(later.unread)

    def warnings(self, source: str) -> Iterator[str]:
        if self.shortened:
            yield (
                f"{counted(self.shortened, 'conversation')} in {source} did not fit the sequence "
                "length, so the oldest turns are left out of what the model reads. Raise "
                "sequence_length to keep them whole."
            )
        if self.unread:
            kinds = self.unread.most_common(_MAX_CHARACTERS_NAMED)
            yield (
                f"The chat template does not use these parts of the messages in {source}, so the "
                f"model never reads them: {', '.join(f'{kind} ({n:,})' for kind, n in kinds)}."
            )
        if self.altered:
            yield (
                f"The vocabulary cannot write {self.altered:,} of the "
                f"{counted(self.targets, 'target')} in {source} exactly: {self.first_altered}. "
                "No output can equal those, however low the loss. Put a marker such as ' | ' for a "
                "line break or a tab, rewrite the other characters, or use another vocabulary."
            )
        if self.unknown:
            named = self.unknown.most_common(_MAX_CHARACTERS_NAMED)
            listed = ", ".join(f"{char!r} ({count:,})" for char, count in named)
            more = len(self.unknown) - len(named)
            share = self.unknown.total() / self.characters
            yield (
                f"The vocabulary lacks {f'{share:.2%}' if share >= 1e-4 else 'under 0.01%'} of the "
                f"characters in {source}: {listed}{f' and {more} more' if more else ''}. The "
                "model can neither read nor write them. Replace them, or train with add_tokens."
            )


def _difference(text: str, written: str) -> str:
    """Quotes two texts around the first place at which they differ."""
    same = next((n for n, char in enumerate(text) if char != written[n : n + 1]), len(text))
    start = max(0, same - _CONTEXT)
    around = slice(start, start + 2 * _CONTEXT)
    return f"{text[around]!r} comes out as {written[around]!r}"
