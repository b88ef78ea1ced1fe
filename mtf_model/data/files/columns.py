"""Which columns of a file hold the inputs and the targets."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from mtf_model.errors import UsageError, suggestion
from mtf_model.system.notices import log

# One column is the targets alone, and two are inputs and targets. A number counts from 1.
Columns = tuple[str, ...]

INPUT_WORDS = frozenset(
    """inputs input text source src prompt question query sentence document article instruction
    context utterance review""".split()  # noqa: SIM905
)
TARGET_WORDS = frozenset(
    """targets target label labels category class intent tgt output outputs completion response
    answer answers summary title translation sentiment""".split()  # noqa: SIM905
)


@dataclasses.dataclass(frozen=True)
class Example:
    """One row of a file. Any of its `targets` is right, and the first is trained on."""

    inputs: str | None
    targets: tuple[str, ...]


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


def by_position(columns: Columns | None) -> bool:
    return columns is not None and all(name.isdecimal() for name in columns)


def choose(names: Sequence[str], columns: Columns | None, path: str) -> list[int]:
    """Returns the places among `names` of the inputs, if there are any, and the targets."""
    known = [normalized(name) for name in names]
    if columns is None:
        named = [place for place, name in enumerate(known) if name]
        if "targets" in known and ("inputs" in known or len(named) != 2):
            columns = ("inputs", "targets") if "inputs" in known else ("targets",)
        elif len(named) == 2 and known[named[0]] in TARGET_WORDS and known[named[1]] in INPUT_WORDS:
            log.info(
                f"{path}: taking {names[named[1]]!r} as the inputs and {names[named[0]]!r} as the "
                "targets. Give --columns for the other way round."
            )
            return named[::-1]
        elif len(named) in (1, 2):
            return named
        else:
            raise UsageError(
                f"{path} has the columns {list(names)}, and none are named inputs and targets. "
                "Say which to use with --columns a,b (in Python, columns=('a', 'b'))."
            )
    return [_place_of(column, names, known, path) for column in columns]


def _place_of(column: str, names: Sequence[str], known: list[str], path: str) -> int:
    if list(names).count(column) == 1:
        return names.index(column)
    count = known.count(normalized(column))
    if count == 1:
        return known.index(normalized(column))
    if count > 1:
        raise UsageError(
            f"{path} has {count} columns named {column!r}. Rename one, or give the columns by "
            "number, counting from 1."
        )
    if column.isdecimal() and 1 <= int(column) <= len(names):
        return int(column) - 1
    raise UsageError(
        f"{path} has no column {column!r}.{suggestion(column, names)} Its columns are "
        f"{list(names)}: name them with --columns, or give their numbers, counting from 1."
    )
