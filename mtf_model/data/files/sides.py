"""Makes the text of the inputs, or of the targets, from a table's values."""

import dataclasses
import datetime
import itertools
import numbers
import re
import uuid
from typing import Any

from mtf_model.data.files.table import Batch, Column, Table
from mtf_model.data.files.templates import Template
from mtf_model.errors import UsageError
from mtf_model.io.messages import quoted

_HALF_A_PAIR = re.compile("[\ud800-\udfff]")


@dataclasses.dataclass(frozen=True)
class Side:
    """One column as it is, or a template with a column for each of its names.

    Several columns with no template are paragraphs, of which the empty ones are left out. With
    no columns, a side is the empty targets of data that has only prompts.
    """

    columns: tuple[Column, ...]
    template: Template | None = None

    @classmethod
    def of_template(cls, table: Table, template: Template, setting: str) -> "Side":
        """Any one-column template fits a table that has no other column."""
        if len(table.names) == len(template.names) == 1 and not table.nested:
            return cls((table.column("1"),), template)
        return cls(tuple(table.column(name, f"--{setting}") for name in template.names), template)

    def texts(self, table: Table, batch: Batch) -> list[str]:
        """Returns each row's text. In a template, a list gives its items with commas between."""
        return self._filled(self._texts_by_column(table, batch))

    def prompts(self, table: Table, batch: Batch) -> list[str | None]:
        """As `texts`, with None for a row whose columns are all blank."""
        columns = self._texts_by_column(table, batch)
        rows = zip(self._filled(columns), *columns, strict=True)
        return [text if any(map(str.strip, cells)) else None for text, *cells in rows]

    def _texts_by_column(self, table: Table, batch: Batch) -> list[list[str]]:
        columns: list[list[str]] = []
        for column in self.columns:
            if columns and not self.template:  # Only the first paragraph must be there.
                cells = table.cells(batch, column.place, required=False)
                values = ["" if _is_missing(cell) else cell for cell in cells]
            else:
                values = table.values(batch, column)
            texts = _if_all_text(table, values)
            if texts is None and self.template:
                texts = list(map(", ".join, _converted(table, batch, column, values, lists=True)))
            columns.append(texts or [text for (text,) in _converted(table, batch, column, values)])
        return columns

    def answers(self, table: Table, batch: Batch) -> list[tuple[str, ...]]:
        """Returns each row's right answers, of which a list holds several, or an empty one."""
        if not self.columns:
            return [("",)] * len(batch.numbers)
        values = [table.values(batch, column) for column in self.columns]
        texts = list(itertools.takewhile(bool, (_if_all_text(table, v) for v in values)))
        if len(texts) == len(values):
            return list(zip(self._filled(texts), strict=True))
        converted = [
            _converted(table, batch, column, cells, lists=True)
            for column, cells in zip(self.columns, values, strict=True)
        ]
        if not self.template:
            return converted[0]
        answers = []
        for index, row in enumerate(zip(*converted, strict=True)):
            if sum(len(choices) > 1 for choices in row) > 1:
                raise UsageError(
                    f"{table.where(batch, index)}: several columns of target_template hold lists. "
                    "A list gives one right answer for each item, so use only one."
                )
            answers.append(tuple(self._filled(list(zip(*itertools.product(*row), strict=True)))))
        return answers

    def _filled(self, columns: list[Any]) -> list[str]:
        if self.template:
            return self.template.fill(columns)
        if len(columns) == 1:
            return columns[0]
        return ["\n\n".join(filter(str.strip, row)) for row in zip(*columns, strict=True)]

    def __str__(self) -> str:
        if self.template:
            return f"the template {quoted(str(self.template))}"
        if len(self.columns) > 1:
            return " followed by ".join(str(Side((column,))) for column in self.columns)
        name, place, _ = self.columns[0]
        return f"column {place + 1}" if name in ("", str(place + 1)) else f"column {quoted(name)}"


def _if_all_text(table: Table, values: list[Any]) -> list[str] | None:
    """Returns values as plain strings, or None unless all of them are valid text."""
    try:
        texts = list(map(str.strip if table.has_padded_cells else str.__str__, values))
        "".join(texts).encode()
    except (TypeError, UnicodeEncodeError):
        return None
    return texts


def _converted(
    table: Table, batch: Batch, column: Column, values: list[Any], lists: bool = False
) -> list[tuple[str, ...]]:
    """Returns each value's text, or with `lists`, the text of each item of a list."""
    converted: list[tuple[str, ...]] = []
    try:
        for value in values:
            if hasattr(value, "tolist") and hasattr(value, "__len__"):  # An array.
                value = value.tolist()
            items = value or [""] if lists and isinstance(value, list | tuple) else [value]
            converted.append(tuple(map(_as_text, items)))
    except ValueError as error:
        where = table.where(batch, len(converted))
        raise UsageError(f"{where}: {column.name!r} {error}.") from None
    return converted


def _is_missing(value: Any) -> bool:
    """Whether a value is null, or one of the values that pandas writes for null."""
    return value is None or (not isinstance(value, str) and str(value) in ("nan", "NaT", "<NA>"))


def _as_text(value: Any) -> str:
    if isinstance(value, bytes):
        try:
            value = value.decode()
        except UnicodeDecodeError:
            raise ValueError("holds bytes that are not UTF-8. Give it text") from None
    if isinstance(value, str):
        if not value.isascii() and _HALF_A_PAIR.search(value):
            raise ValueError("has half of a surrogate pair. Mend that \\u escape")
        return str.__str__(value)
    if isinstance(value, bool) or str(getattr(value, "dtype", "")) == "bool":
        return "true" if value else "false"
    is_plain = isinstance(value, numbers.Number | datetime.date | datetime.time | uuid.UUID)
    if is_plain and value == value:  # NaN and NaT differ from themselves.
        return str(value)
    if isinstance(value, dict):
        raise ValueError(
            f"is a nested object. Choose among {quoted(list(value))} with a dotted name"
        )
    if isinstance(value, list | tuple):
        raise ValueError("is a nested list. Give it text, or use it in a --template")
    found = "empty or null" if _is_missing(value) else f"of the type {type(value).__name__}"
    raise ValueError(f"is {found}. Give it text, or remove the record")
