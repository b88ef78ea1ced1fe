"""Examples, and the names of the columns that they come from."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from mtf_model.errors import UsageError

# One column is the targets alone, and two are inputs and targets. A number counts from 1.
Columns = tuple[str, ...]


class Example(NamedTuple):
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
