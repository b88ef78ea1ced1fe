"""Text made from columns, as in "question: {qText}".

A template may come from a downloaded model, so all that is between two braces is a column's name.
It never reaches `str.format`, which would look up attributes and indexes.
"""

import dataclasses
import itertools
import re
from collections.abc import Iterable, Sequence

from mtf_model import limits
from mtf_model.errors import UsageError
from mtf_model.io.messages import quoted

_PIECE = re.compile(r"(\{\{|\}\}|\{[^{}]*\}|[{}])")


@dataclasses.dataclass(frozen=True)
class Template:
    """Fixed texts, with a column's name between each two."""

    texts: tuple[str, ...]
    slots: tuple[str, ...]

    @classmethod
    def parse(cls, source: str, setting: str = "template") -> "Template":
        limits.TEMPLATE.check_total(f"The length of {setting}", len(source))
        texts, slots = [""], []
        for place, piece in enumerate(_PIECE.split(source)):
            if place % 2 == 0:
                texts[-1] += piece
            elif piece in ("{{", "}}"):
                texts[-1] += piece[0]
            elif name := piece[1:-1].strip():
                slots.append(name)
                texts.append("")
            else:
                raise UsageError(
                    f"{setting}={quoted(source)} has a stray {piece!r}. Put a column's name "
                    "between braces, as in {text}, and write a brace that is text as {{ or }}."
                )
        if not slots:
            raise UsageError(
                f"{setting}={quoted(source)} uses no column, so every row would give the same "
                "text. Put a column's name between braces, as in 'question: {text}'."
            )
        return cls(tuple(texts), tuple(slots))

    @classmethod
    def of_column(cls, name: str) -> "Template":
        return cls(("", ""), (name,))

    @property
    def names(self) -> tuple[str, ...]:
        """The columns that it uses, each once."""
        return tuple(dict.fromkeys(self.slots))

    def with_column(self, name: str) -> "Template":
        """Returns a one-column template with another column in place of its own."""
        return Template(self.texts, (name,) * len(self.slots))

    def fill(self, columns: Sequence[Iterable[str]]) -> list[str]:
        """Returns the text for each row, given the values of each of `names`."""
        by_name = dict(zip(self.names, map(list, columns), strict=True))
        if self.texts == ("", ""):
            return by_name[self.slots[0]]
        pieces: list[Iterable[str]] = [itertools.repeat(self.texts[0])]
        for name, text in zip(self.slots, self.texts[1:], strict=True):
            pieces += [by_name[name], itertools.repeat(text)]
        return list(map("".join, zip(*pieces, strict=False)))

    def __str__(self) -> str:
        texts = [text.replace("{", "{{").replace("}", "}}") for text in self.texts]
        return texts[0] + "".join(f"{{{n}}}{t}" for n, t in zip(self.slots, texts[1:], strict=True))
