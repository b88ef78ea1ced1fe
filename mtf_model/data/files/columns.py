"""Examples, the columns that they come from, and what the words in a column's name say about it."""

import enum
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from mtf_model.errors import UsageError

# One column is the targets alone, and two are inputs and targets. A number counts from 1.
Columns = tuple[str, ...]
# The column that follows an instruction: Alpaca's name for it, and then Dolly's.
CONTEXT_COLUMNS = ("input", "context")


class Example(NamedTuple):
    """One row of a file. Any of its `targets` is right, and the first is trained on."""

    inputs: str | None
    targets: tuple[str, ...]


class PromptRow(Example):
    """An example, with all that a reward may read of its row.

    Attributes:
        prompt: A text, or a conversation's messages.
        answers: The right answers, as texts.
        where: Its file and line, for messages.
    """

    prompt: Any
    answers: Sequence[str]
    columns: Mapping[str, Any]
    where: str


class Role(enum.Enum):
    INPUTS = enum.auto()
    TARGETS = enum.auto()
    ID = enum.auto()


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


_INPUT_WORDS = _words(
    """inputs input text source src prompt question query sentence document article instruction
    context utterance review"""
)
_TARGET_WORDS = _words(
    """targets target label labels category class intent tgt output outputs completion response
    answer answers summary title translation sentiment"""
)
# One of these in a first row of short names makes it a header.
HEADER_WORDS = _INPUT_WORDS | _TARGET_WORDS | {"id"}

_OTHER_INPUT_WORDS = _words("tweet message comment body content passage paragraph dialogue")
_ID_WORDS = _words("id idx index uid uuid guid #")
_NEUTRAL_WORDS = _words(
    """name description word phrase meaning definition original topic tag type date score english
    german french spanish italian portuguese dutch polish czech romanian russian ukrainian swedish
    turkish greek arabic hebrew hindi chinese japanese korean vietnamese indonesian
    en de fr es pt nl ru zh ja ko"""
)
_SAYS_INPUTS = _words("input inputs")
_SAYS_TARGETS = _words("target targets tgt output outputs label labels")
_KNOWN = HEADER_WORDS | _OTHER_INPUT_WORDS | _ID_WORDS | _NEUTRAL_WORDS


def _words_in(name: str) -> list[str]:
    return normalized(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)).split()


def role_of(name: str) -> Role | None:
    """Returns what a name such as `label`, `target_text` or `qId` suggests, if anything."""
    words = _words_in(name)
    if not words:
        return None
    first, last = words[0], words[-1]
    if last in _ID_WORDS:
        return Role.TARGETS if first in _TARGET_WORDS else Role.ID
    if first in _SAYS_INPUTS or (first in ("source", "src") and last not in _TARGET_WORDS):
        return Role.INPUTS
    if first in _SAYS_TARGETS or (first in _TARGET_WORDS and last in ("name", "text")):
        return Role.TARGETS
    if last in _TARGET_WORDS and (last != "title" or len(words) == 1):
        return Role.TARGETS
    return Role.INPUTS if last in _INPUT_WORDS | _OTHER_INPUT_WORDS else None


def states_its_role(name: str) -> bool:
    """Whether a name says outright that it holds inputs or targets, as `title` does not."""
    return not (_SAYS_INPUTS | _SAYS_TARGETS).isdisjoint(_words_in(name)[:1])


def is_usual(name: str) -> bool:
    """Whether a field reads as a column's name, as `Input Text` does and `the answer` does not."""
    return _KNOWN.issuperset(_words_in(name)) or (" " not in name and role_of(name) is not None)


def parse_columns(columns: Any) -> Columns | None:
    """Reads "a,b", or a sequence of names or of positions."""
    if columns is None:
        return None
    parts = columns.split(",") if isinstance(columns, str) else columns
    names = tuple(str(part).strip() for part in parts) if isinstance(parts, Sequence) else ()
    if len(names) not in (1, 2) or not all(names):
        raise UsageError(
            f"columns={columns!r} must name the inputs' and the targets' columns, as in "
            "'text,category', or the targets' alone. Numbers count from 1."
        )
    return names


def normalized(name: str) -> str:
    """Returns a column's name without the case and spacing that people vary."""
    return " ".join(name.replace("_", " ").replace("-", " ").casefold().split())
