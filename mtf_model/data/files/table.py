"""The table that every format is read into: named columns, whose rows come in batches."""

import abc
import functools
import itertools
import json
import logging
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from mtf_model.data.files.columns import Example, PromptRow, normalized
from mtf_model.errors import UsageError, suggestion
from mtf_model.io.messages import counted, quoted

# Rows are checked and converted a column of a batch at a time, which keeps those loops in C.
BATCH_ROWS = 256
_MAX_QUOTED = 10
_MAX_NESTING = 16

Notice = tuple[int, str]  # A level of `logging`, and a line for the user.


class Number(str):
    """A number as a JSON file spells it, so that 1.50 is not trained on or written out as 1.5."""

    __slots__ = ()


class Batch(NamedTuple):
    numbers: Sequence[int]  # The line that each row starts on, or its place, from 1.
    rows: Any


class Column(NamedTuple):
    name: str
    place: int
    within: tuple[str, ...] = ()  # The keys that lead to a nested value.


class Notices:
    """The lines to log about how one file was read, such as warnings of skipped rows."""

    def __init__(self) -> None:
        self._by_kind: dict[str, list[Notice]] = {}
        self._more: dict[str, int] = {}

    def add(self, text: str, kind: str = "", level: int = logging.WARNING) -> None:
        """Keeps a line. Of those that share a `kind`, all but the first few are only counted."""
        kept = self._by_kind.setdefault(kind or text, [])
        if len(kept) == _MAX_QUOTED:
            self._more[kind] = self._more.get(kind, 0) + 1
        elif (level, text) not in kept:
            kept.append((level, text))

    def __iter__(self) -> Iterator[Notice]:
        for kind, kept in self._by_kind.items():
            yield from kept
            if kind in self._more:
                yield kept[0][0], f"There are {self._more[kind]:,} more {kind}."


class Table(abc.ABC):
    """A source's rows, which can be iterated once.

    Attributes:
        name: What messages call the source.
        form: Its format and whatever was found out about it, for the user.
        names: The columns' names. With no `has_names`, they are the numbers from 1.
        first: The first batch, which `batches` has too, or None if there are no rows.
        unit: What the batches' numbers count.
        settings: The settings of `ReadOptions` that its format has a use for, columns aside.
        delimiter: The character between the fields of a delimited file.
        has_padded_cells: Whether space around a cell is layout, as in a CSV file, and not text.
        has_padded_objects: Whether each nested object has been given the keys of all the others,
            with null values, as Arrow does.
    """

    delimiter: str | None = None
    has_padded_cells = False
    has_padded_objects = False

    def __init__(
        self,
        name: str,
        form: str,
        names: Sequence[str] | int,
        batches: Iterable[Batch],
        notices: Notices | None = None,
        unit: str = "line",
        settings: Sequence[str] = (),
    ) -> None:
        self.name, self.form, self.unit, self.settings = name, form, unit, settings
        self.notices = notices or Notices()
        self.has_names = not isinstance(names, int)
        self.names = [str(n + 1) for n in range(names)] if isinstance(names, int) else list(names)
        self._aside: list[Column] = []
        rest = (batch for batch in batches if batch.numbers)
        self.first = next(rest, None)
        self.batches = itertools.chain([self.first] if self.first else [], rest)

    @abc.abstractmethod
    def cells(self, batch: Batch, place: int, required: bool = True) -> list[Any]:
        """Returns one column of a batch. A row that lacks it is refused, or else gives None."""

    def records(self, batch: Batch) -> list[Mapping[str, Any]]:
        """Returns each row whole. A column with no name of its own is named by its number."""
        names = [
            name if name and name not in self.names[:place] else f"column {place + 1}"
            for place, name in enumerate(self.names)
        ]
        columns = [self.cells(batch, place, required=False) for place in range(len(names))]
        return [dict(zip(names, row, strict=True)) for row in zip(*columns, strict=True)]

    def values(self, batch: Batch, column: Column) -> list[Any]:
        cells = self.cells(batch, column.place)
        return [_inside(cell, column.within) for cell in cells] if column.within else cells

    def objects(self, batch: Batch, column: Column) -> list[Any]:
        """Returns a column's values as `json.loads` would. A row that lacks it gives None."""
        cells = self.cells(batch, column.place, required=False)
        try:
            return [_plain(_inside(cell, column.within), self.has_padded_objects) for cell in cells]
        except (RecursionError, ValueError):
            raise UsageError(
                f"{self.where(batch, 0)} or a row soon after: {column.name!r} is nested too "
                "deeply, or has a number with thousands of digits. Mend that row, or remove it."
            ) from None

    def prompt_rows(self, batch: Batch, examples: Sequence[Example]) -> list[PromptRow]:
        """Returns the examples of a batch, each with its row's columns and place."""
        columns = {n: self.objects(batch, Column(n, place)) for place, n in enumerate(self.names)}
        rows = [PromptRow(*example) for example in examples]
        for index, row in enumerate(rows):
            row.prompt, row.answers, row.where = (
                str(row.inputs),
                row.targets,
                self.where(batch, index),
            )
            row.columns = {name: values[index] for name, values in columns.items()}
        return rows

    def sample(self, column: Column) -> list[Any]:
        """Returns the first values of a column that is not nested."""
        return self.cells(self.first, column.place, required=False) if self.first else []

    def where(self, batch: Batch, index: int) -> str:
        return f"{self.name}, {self.unit} {batch.numbers[index]}"

    @functools.cached_property
    def columns(self) -> list[Column]:
        """The columns that have a name or a number, less those nested in them."""
        return [Column(name, place) for place, name in enumerate(self.names) if normalized(name)]

    @functools.cached_property
    def nested(self) -> list[Column]:
        return [
            Column(".".join((column.name, *keys)), column.place, keys)
            for column in self.columns
            for keys in dict.fromkeys(itertools.chain(*map(_keys_in, self.sample(column))))
            if keys
        ]

    def set_aside(self, columns: Sequence[Column]) -> None:
        """Takes some of `columns` out of every guess. `find` still finds them."""
        self._aside += [column for column in self.columns if column in columns]
        self.columns = [column for column in self.columns if column not in columns]

    def find(self, name: str) -> Column | None:
        """Returns the column of a name, in any letter case, or of a dotted name or a number."""
        found = _named(name, self.columns + self._aside)
        if not found and name.isdecimal() and len(name) < 10 and 0 < int(name) <= len(self.names):
            return Column(self.names[int(name) - 1], int(name) - 1)
        if not found and "." in name:
            found = _named(name, self.nested)
        if len(found) > 1:
            raise UsageError(
                f"{self.name} has {len(found)} columns named {name!r}. Rename one, or give the "
                "columns by number, counting from 1."
            )
        return found[0] if found else None

    def has_all(self, names: Iterable[str]) -> bool:
        return all(self.find(name) for name in names)

    def column(self, name: str, asked_by: str = "--columns") -> Column:
        if found := self.find(name):
            return found
        header = "" if self.has_names else " If its first row is a header, give --header."
        raise UsageError(
            f"{self.name} has no column {quoted(name)}.{suggestion(name, self.all_names())} Its "
            f"columns are {quoted(self.all_names())}: name them in {asked_by}, or give their "
            f"numbers, counting from 1.{header}"
        )

    def all_names(self) -> list[str]:
        """Returns the names that can be chosen, with a dotted name for each nested value."""
        holders = {column.place for column in self.nested}
        plain = [column for column in self.columns if column.place not in holders]
        return [column.name for column in plain + self.nested]


class Grid(Table):
    """A table whose rows are sequences."""

    def cells(self, batch: Batch, place: int, required: bool = True) -> list[Any]:
        try:
            return list(map(operator.itemgetter(place), batch.rows))
        except IndexError:
            if required:
                index = next(n for n, row in enumerate(batch.rows) if len(row) <= place)
                raise misfit(self.where(batch, index), batch.rows[index], len(self.names)) from None
        return [row[place] if place < len(row) else None for row in batch.rows]


class Records(Table):
    """A table whose rows are mappings, which need not have their keys in one order."""

    def cells(self, batch: Batch, place: int, required: bool = True) -> list[Any]:
        name = self.names[place]
        try:
            return list(map(operator.itemgetter(name), batch.rows))
        except KeyError:
            return [self._cell(batch, index, name, required) for index in range(len(batch.rows))]

    def records(self, batch: Batch) -> list[Mapping[str, Any]]:
        return list(batch.rows)

    def _cell(self, batch: Batch, index: int, name: str, required: bool) -> Any:
        record = batch.rows[index]
        if name in record:
            return record[name]
        alike = [key for key in record if normalized(str(key)) == normalized(name)]
        if len(alike) != 1 and required:
            raise UsageError(
                f"{self.where(batch, index)} has no column {name!r}. Its columns are "
                f"{quoted(list(record))}: give it that one, or remove the record."
            )
        return record[alike[0]] if alike else None


def misfit(where: str, fields: Sequence[Any], columns: int) -> UsageError:
    return UsageError(
        f"{where}: the row has {counted(len(fields), 'field')}, and the table has "
        f"{counted(columns, 'column')}. It is {quoted(fields)}. Add the missing field, or put "
        "quotes around text that holds the delimiter or a line break, or give the --delimiter."
    )


def rows_or_errors(
    convert: Callable[[Batch], list[Any]], batch: Batch, damaged: dict[int, UsageError]
) -> list[Any]:
    """Converts a batch, with its `UsageError` in place of each row that cannot be converted.

    `damaged` has the errors of the rows that the reader could not read, by their numbers.
    """
    is_whole = damaged.keys().isdisjoint(batch.numbers)
    if not is_whole and len(batch.numbers) == 1:
        return [damaged.pop(batch.numbers[0])]
    try:
        if is_whole:
            return convert(batch)
    except UsageError as error:
        if len(batch.numbers) == 1:
            return [error]
    singles = (Batch([number], batch.rows[n : n + 1]) for n, number in enumerate(batch.numbers))
    return [rows_or_errors(convert, single, damaged)[0] for single in singles]


def in_batches(numbered: Iterable[tuple[int, Any]]) -> Iterator[Batch]:
    """Gathers rows that come one at a time, each after its number."""
    pairs = iter(numbered)
    while some := list(itertools.islice(pairs, BATCH_ROWS)):
        yield Batch(*zip(*some, strict=True))


def _plain(value: Any, drops_nulls: bool) -> Any:
    if isinstance(value, str):
        return json.loads(value) if isinstance(value, Number) else value
    if drops_nulls and isinstance(value, float) and value.is_integer():
        return int(value)  # Arrow turns a field's 3 into 3.0 if another row has 0.5.
    if isinstance(value, Mapping):
        kept = (item for item in value.items() if item[1] is not None or not drops_nulls)
        return {key: _plain(inner, drops_nulls) for key, inner in kept}
    if isinstance(value, list | tuple):
        return [_plain(item, drops_nulls) for item in value]
    return _plain(value.tolist(), drops_nulls) if hasattr(value, "tolist") else value


def _named(name: str, columns: list[Column]) -> list[Column]:
    exact = [column for column in columns if column.name == name]
    return exact or [column for column in columns if normalized(column.name) == normalized(name)]


def _keys_in(value: Any, depth: int = 0) -> list[tuple[str, ...]]:
    """Returns the keys that lead to each value in nested objects, or in lists of them."""
    if isinstance(value, list) and value:
        value = value[0]
    if not isinstance(value, dict) or depth == _MAX_NESTING:
        return [()]
    return [
        (key, *keys)
        for key, inner in value.items()
        if isinstance(key, str)
        for keys in _keys_in(inner, depth + 1)
    ]


def _inside(value: Any, keys: tuple[str, ...]) -> Any:
    if not keys:
        return value
    if isinstance(value, list):
        return [_inside(item, keys) if isinstance(item, dict) else None for item in value]
    return _inside(value.get(keys[0]), keys[1:]) if isinstance(value, dict) else None
