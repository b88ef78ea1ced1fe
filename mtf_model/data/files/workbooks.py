"""Reads one sheet of an Excel workbook."""

import contextlib
import datetime
import itertools
import zipfile
from collections.abc import Iterator
from typing import Any

from mtf_model import limits
from mtf_model.compat.quiet import ignoring_warnings
from mtf_model.data.files.grids import grid_of
from mtf_model.data.files.headers import MAX_TITLE_ROWS, Expected, width_of
from mtf_model.data.files.table import Notices, Table, in_batches
from mtf_model.errors import UsageError
from mtf_model.io.text import ByteFile

ZIP = b"PK\x03\x04"


def read_workbook(file: ByteFile, expected: Expected) -> Table:
    """Opens the first sheet with a header of known names, or else the first with two columns."""
    notices = Notices()
    parts = _title_and_rows(file, expected, notices)
    form = f"Excel, sheet {next(parts)!r}"
    return grid_of(file.path, form, in_batches(parts), expected, notices, ["header"], "row")


def _title_and_rows(file: ByteFile, expected: Expected, notices: Notices) -> Iterator[Any]:
    import openpyxl

    with file.open_seekable() as stream, _refusing_damage(file.path):
        unpacked = sum(part.file_size for part in zipfile.ZipFile(stream).infolist())
        limits.WORKBOOK.check_total(f"The size of {file.path}", unpacked)
        with ignoring_warnings():  # They are about styles and charts.
            book = openpyxl.load_workbook(stream, read_only=True, data_only=True, keep_links=False)
        visible = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
        merits = {sheet: _merit(sheet, expected) for sheet in visible}
        chosen = max(visible, key=merits.__getitem__)
        if others := [sheet.title for sheet in visible if any(merits[sheet]) and sheet != chosen]:
            notices.add(
                f"{file.path}: only the sheet {chosen.title!r} is read, and not {others}. To read "
                "another, name its columns with --columns, or save it as a file of its own."
            )
        yield chosen.title
        yield from _rows(chosen, file.path, notices)


@contextlib.contextmanager
def _refusing_damage(path: str) -> Iterator[None]:
    try:
        yield
    except UsageError:
        raise
    # openpyxl passes on whatever the zip, XML and number parsers raise.
    except (zipfile.BadZipFile, OSError, SyntaxError, LookupError, TypeError, ValueError) as error:
        raise UsageError(
            f"{path} is a zip archive, and not a whole Excel workbook ({error}). Unpack it, or "
            "save the table again as .xlsx or CSV."
        ) from None


def _merit(sheet: Any, expected: Expected) -> tuple[bool, bool, bool]:
    rows = (row for _, row in _rows(sheet, "", Notices()) if width_of(row))
    top = list(itertools.islice(rows, MAX_TITLE_ROWS))
    wide = [row for row in top if sum(map(bool, row)) > 1]
    return any(map(expected.is_header, wide or top)), bool(wide), bool(top)


def _rows(sheet: Any, path: str, notices: Notices) -> Iterator[tuple[int, list[str]]]:
    from openpyxl.utils.escape import unescape

    sheet.reset_dimensions()  # Some programs record a size that would cut the table short.
    width = 0
    for number, cells in enumerate(sheet.iter_rows(), 1):
        for cell in cells:
            if cell.data_type == "e":
                notices.add(
                    f"{path}: the cell {cell.coordinate} holds the error {cell.value!r}, which is "
                    "read as text. Mend its formula, or remove the row.",
                    "cells with errors",
                )
        row = [unescape(_as_text(cell.value)).replace("\r\n", "\n") for cell in cells]
        # A sheet does not store the empty cells at the end of a row.
        width = max(width, len(row))
        yield number, row + [""] * (width - len(row))


def _as_text(value: Any) -> str:
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, float):
        return f"{value:.15g}"  # As Excel shows it.
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return value.date().isoformat()
    return "" if value is None else str(value)
