"""Reads CSV and TSV files."""

import itertools
from collections.abc import Iterator, Sequence

from mtf_model.compat import long_csv
from mtf_model.data.files import dialects
from mtf_model.data.files.grids import grid_of
from mtf_model.data.files.headers import Expected
from mtf_model.data.files.table import BATCH_ROWS, Batch, Notices, Table
from mtf_model.errors import UsageError
from mtf_model.system.quoting import quoted
from mtf_model.system.text import TextFile, too_long

_FORMS = {"\t": "TSV", ",": "CSV", dialects.ONE_COLUMN: "one column"}


def read_table(file: TextFile, expected: Expected, delimiter: str | None, usual: str) -> Table:
    """Opens a delimited file. With no `delimiter`, `usual` is the one that its name suggests."""
    notices = Notices()
    delimiter = delimiter or dialects.find_delimiter(file, expected, usual, notices)
    as_if = usual if delimiter == dialects.ONE_COLUMN else delimiter
    has_quotes = dialects.quotes_are_syntax(file, as_if, notices)
    form = _FORMS.get(delimiter, f"CSV split at {delimiter!r}")
    form = "TSV with quoted fields" if form == "TSV" and has_quotes else form
    form += f" in {file.encoding}"
    batches = _batches(file, delimiter, has_quotes, notices)
    settings = ("header", "delimiter", "encoding")
    table = grid_of(file.path, form, batches, expected, notices, settings)
    table.delimiter = delimiter
    return table


def _batches(file: TextFile, delimiter: str, has_quotes: bool, notices: Notices) -> Iterator[Batch]:
    reader = dialects.reader(file.lines(), delimiter, has_quotes)
    while True:
        line = reader.line_num + 1
        rows: list[list[str]] = []
        try:
            rows.extend(itertools.islice(reader, BATCH_ROWS))
        except long_csv.Error as error:
            line = _lines_of(rows, line)[-1]
            if "field limit" in str(error):
                raise too_long(file.path, line) from None
            raise UsageError(
                f"{file.path}, line {line}: a quoted field does not end where it should ({error}). "
                'Close the quote, and write a quote inside a field as "".'
            ) from None
        if not rows:
            return
        if line == 1 and dialects.EXCEL_HINT.fullmatch(delimiter.join(rows[0])):
            rows[0] = []
        if reader.line_num - line + 1 == len(rows):
            yield Batch(range(line, line + len(rows)), rows)
            continue
        lines = _lines_of(rows, line)
        for (start, end), row in zip(itertools.pairwise(lines), rows, strict=True):
            if end - start > 1 and _looks_like_several(row, delimiter):
                notices.add(
                    f"{file.path}: lines {start} to {end - 1} are read as one row, since quotes "
                    f"join them: {quoted(row)}. If they are several, remove the stray quote.",
                    "rows of several lines that each look like a row",
                )
        yield Batch(lines[:-1], rows)


def _lines_of(rows: Sequence[Sequence[str]], first: int) -> list[int]:
    """Returns the line that each row starts on, and then the line after the last."""
    heights = ["".join(row).count("\n") + 1 for row in rows]
    return list(itertools.accumulate(heights, initial=first))


def _looks_like_several(row: Sequence[str], delimiter: str) -> bool:
    """Whether each line of a row has enough fields to be a row by itself."""
    lines = [line.split(delimiter) for line in delimiter.join(row).split("\n") if line.strip()]
    # Prose may end a line with a comma, and a text may end with a line break.
    is_full = (len(line) >= len(row) and line[0].strip() and line[-1].strip() for line in lines)
    is_prose = (line[-1].startswith(" ") and len(line[-1].split()) > 3 for line in lines[:-1])
    return all(is_full) and not all(is_prose)
