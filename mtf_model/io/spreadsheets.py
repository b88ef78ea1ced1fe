"""Writes tables in which users' text stays text when a spreadsheet opens them."""

import csv
import io
import re
from collections.abc import Iterable

# A spreadsheet runs a cell that starts so as a formula, unless the cell is only a number.
_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")
_NUMBER = re.compile(r"[+-]?([0-9]+[.,]?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?")


def as_csv(rows: Iterable[Iterable[object]], delimiter: str = ",") -> str:
    """Returns the text of a CSV file, of which the header is the first row. None is an empty cell.

    Text that a spreadsheet would run as a formula gets an apostrophe before it. The file starts
    with a byte-order mark, without which Excel does not read UTF-8.
    """
    return "\ufeff" + csv_lines(rows, delimiter)


def csv_lines(rows: Iterable[Iterable[object]], delimiter: str = ",") -> str:
    """Returns further rows for a file that `as_csv` has begun."""
    table = io.StringIO()
    # Every text is quoted, since a spreadsheet in another locale splits bare text at semicolons.
    writer = csv.writer(table, delimiter=delimiter, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerows(map(_protected, row) for row in rows)
    return table.getvalue()


def _protected(cell: object) -> object:
    is_formula = isinstance(cell, str) and _FORMULA.match(cell) and not _NUMBER.fullmatch(cell)
    return f"'{cell}" if is_formula else cell
