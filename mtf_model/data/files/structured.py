"""Reads the formats that another library parses: Parquet, Arrow, Excel and TMX.

Each library is imported only when a file needs it.
"""

import contextlib
import datetime
import itertools
import json
import zipfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any
from xml.etree.ElementTree import Element, ParseError

from mtf_model import limits
from mtf_model.compat.quiet import ignoring_warnings
from mtf_model.data.files.columns import normalized
from mtf_model.data.files.headers import MAX_TITLE_ROWS, Expected, grid_of, width_of
from mtf_model.data.files.table import BATCH_ROWS, Batch, Grid, Notices, Table, in_batches
from mtf_model.errors import UsageError
from mtf_model.io.text import ByteFile, TextFile
from mtf_model.tokenizers.language_codes import name_for

_PARQUET, _ARROW_FILE, _ARROW_STREAM = b"PAR1", b"ARROW1", b"\xff\xff\xff\xff"
ARROW_SIGNATURES = (_PARQUET, _ARROW_FILE, _ARROW_STREAM)

ZIP_SIGNATURE = b"PK\x03\x04"

_XML_LANGUAGE = "{http://www.w3.org/XML/1998/namespace}lang"
# These TMX elements hold the translated document's formatting codes, and not its text.
_TMX_CODES = ("bpt", "ept", "it", "ph", "ut")


def read_arrow(file: ByteFile) -> Table:
    form = "Parquet" if file.start.startswith(_PARQUET) else "Arrow"
    parts = _schema_and_batches(file, form)
    return ArrowTable(file.path, form, next(parts), parts)


class ArrowTable(Table):
    """A table of Arrow's record batches, of which only the chosen columns are converted."""

    has_padded_objects = True

    def __init__(self, name: str, form: str, schema: Any, batches: Iterable[Any]) -> None:
        self._class_names = _class_names(schema.metadata or {})
        # pandas saves an index that is not a plain range as one more column.
        names = ["" if name.startswith("__index_level_") else name for name in schema.names]
        super().__init__(name, form, names, _numbered(batches), unit="row")

    def cells(self, batch: Batch, place: int, required: bool = True) -> list[Any]:
        column = batch.rows.column(place)
        if column.type == "float32":
            # Widening would turn 0.1 into 0.10000000149011612.
            return [text and float(text) for text in column.cast("string").to_pylist()]
        classes = self._class_names.get(self.names[place])
        return named_classes(column.to_pylist(), classes) if classes else column.to_pylist()


def named_classes(numbers: Iterable[Any], names: Sequence[str]) -> list[str | None]:
    """Returns the names of a Hugging Face `ClassLabel`'s numbers, in which -1 is no label."""
    return list(map(dict(enumerate(names)).get, numbers))


def _class_names(metadata: Mapping[bytes, bytes]) -> dict[str, list[str]]:
    try:
        features = json.loads(metadata[b"huggingface"])["info"]["features"]
        return {
            name: list(feature["names"])
            for name, feature in features.items()
            if isinstance(feature, dict) and feature.get("_type") == "ClassLabel"
        }
    except (ValueError, LookupError, TypeError, AttributeError):
        return {}


def _numbered(batches: Iterable[Any]) -> Iterator[Batch]:
    number = 1
    for whole in batches:
        for start in range(0, whole.num_rows, BATCH_ROWS):
            rows = whole.slice(start, BATCH_ROWS)
            yield Batch(range(number, number + rows.num_rows), rows)
            number += rows.num_rows


def _schema_and_batches(file: ByteFile, form: str) -> Iterator[Any]:
    import pyarrow
    import pyarrow.parquet

    with file.open_seekable() as stream:
        try:
            if file.start.startswith(_PARQUET):
                reader = pyarrow.parquet.ParquetFile(stream, buffer_size=2**20, pre_buffer=False)
                yield reader.schema_arrow
                yield from reader.iter_batches(16 * BATCH_ROWS, use_threads=False)
            elif file.start.startswith(_ARROW_FILE):
                reader = pyarrow.ipc.open_file(stream)
                yield reader.schema
                yield from map(reader.get_batch, range(reader.num_record_batches))
            else:
                reader = pyarrow.ipc.open_stream(stream)
                yield reader.schema
                yield from reader
        except pyarrow.ArrowException as error:
            raise UsageError(
                f"{file.path} cannot be read as {form}: {error} Is the file whole?"
            ) from None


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
        ranks = {sheet: _sheet_rank(sheet, expected) for sheet in visible}
        chosen = max(visible, key=ranks.__getitem__)
        if others := [sheet.title for sheet in visible if any(ranks[sheet]) and sheet != chosen]:
            notices.add(
                f"{file.path}: only the sheet {chosen.title!r} is read, and not {others}. To read "
                "another, name its columns with --columns, or save it as a file of its own."
            )
        yield chosen.title
        yield from _sheet_rows(chosen, file.path, notices)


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


def _sheet_rank(sheet: Any, expected: Expected) -> tuple[bool, bool, bool]:
    """Returns whether a sheet has a known header, has several columns, and has any rows."""
    rows = (row for _, row in _sheet_rows(sheet, "", Notices()) if width_of(row))
    top = list(itertools.islice(rows, MAX_TITLE_ROWS))
    wide = [row for row in top if sum(map(bool, row)) > 1]
    return any(map(expected.is_header, wide or top)), bool(wide), bool(top)


def _sheet_rows(sheet: Any, path: str, notices: Notices) -> Iterator[tuple[int, list[str]]]:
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
        row = [unescape(_cell_text(cell.value)).replace("\r\n", "\n") for cell in cells]
        # A sheet does not store the empty cells at the end of a row.
        width = max(width, len(row))
        yield number, row + [""] * (width - len(row))


def _cell_text(value: Any) -> str:
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, float):
        return f"{value:.15g}"  # As Excel shows it.
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return value.date().isoformat()
    return "" if value is None else str(value)


def read_tmx(file: TextFile, expected: Expected) -> Table:
    """Opens a translation memory as a table with a column for each language.

    The source language is the first column. A unit that lacks a wanted language is skipped.
    """
    units = _tmx_units(file)
    sample = list(itertools.islice(units, BATCH_ROWS))
    languages = list(dict.fromkeys(itertools.chain.from_iterable(sample)))
    asked = set(map(normalized, expected.names or next(iter(expected.likely), ())))
    wanted = [language for language in languages if normalized(language) in asked]
    if not asked:
        wanted = list(filter(None, (name_for(code, languages) for code in expected.languages)))
    wanted = languages if len(languages) == 2 and not wanted else wanted
    notices = Notices()

    def rows() -> Iterator[tuple[int, list[Any]]]:
        for number, unit in enumerate(itertools.chain(sample, units), 1):
            if lacking := [language for language in wanted if language not in unit]:
                told = f"{file.path}: skipped unit {number}, which has no text in {lacking[0]}."
                notices.add(told, "units that lack a language")
            else:
                yield number, [unit.get(language) for language in languages]

    form, batches = f"TMX in {file.encoding}", in_batches(rows())
    return Grid(file.path, form, languages, batches, notices, "unit", ["encoding"])


def _tmx_units(file: TextFile) -> Iterator[dict[str, str]]:
    """Yields each translation unit's texts by language, the source language first."""
    from defusedxml import DefusedXmlException, ElementTree

    source, body = "", None
    with file.open() as stream:
        try:
            for event, element in ElementTree.iterparse(stream, ("start", "end")):
                kind = (event, _tag_of(element))
                if kind == ("start", "header"):
                    source = element.get("srclang", "").lower()
                elif kind == ("start", "body"):
                    body = element
                elif kind == ("end", "tu"):
                    texts = {
                        variant.get(_XML_LANGUAGE, variant.get("lang", "")).lower(): _segment_text(
                            segment
                        )
                        for variant in element.iterfind("{*}tuv")
                        for segment in variant.iterfind("{*}seg")
                    }
                    yield dict(sorted(texts.items(), key=lambda item: item[0] != source))
                    if body is not None:
                        body.clear()  # The parser would otherwise keep every unit.
        except (ParseError, DefusedXmlException) as error:
            raise UsageError(
                f"{file.path} cannot be read as TMX: {error}. Mend it, or export it again."
            ) from None


def _tag_of(element: Element) -> str:
    return element.tag.rpartition("}")[2]


def _segment_text(segment: Element) -> str:
    for code in [element for element in segment.iter() if _tag_of(element) in _TMX_CODES]:
        code.text = None
        del code[:]
    return "".join(segment.itertext())
