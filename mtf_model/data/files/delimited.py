"""Reads CSV and TSV files: finds the delimiter, and whether quotes are syntax."""

import collections
import csv
import importlib.util
import itertools
import operator
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from mtf_model.data.files.headers import MAX_TITLE_ROWS, SAMPLE_ROWS, Expected, grid_of, width_of
from mtf_model.data.files.table import BATCH_ROWS, Batch, Notices, Table
from mtf_model.errors import UsageError
from mtf_model.io.messages import quoted
from mtf_model.io.text import MAX_RECORD_CHARACTERS, TextFile, too_long

_EXCEL_HINT = re.compile(r'"?sep=(.)"?\s*')
_ONE_COLUMN = "\x1f"  # A delimiter that text does not hold.
_DELIMITERS = "\t,;|"
_SNIFFED_CHARACTERS = 2**13
_BARE_QUOTE = re.compile(r'(?:^|\t)[^"\t\n][^\t\n"]*"', re.MULTILINE)
_FORMS = {"\t": "TSV", ",": "CSV", _ONE_COLUMN: "one column"}

# Our fields may be longer than `csv` allows, and `csv.field_size_limit` belongs to the user. It is
# a setting of the `_csv` module, so we load a second instance, which has its own `Error` class too.
_SPEC: Any = importlib.util.find_spec("_csv")
_CSV: Any = importlib.util.module_from_spec(_SPEC)
_SPEC.loader.exec_module(_CSV)
_CSV.field_size_limit(MAX_RECORD_CHARACTERS)


class Fit(NamedTuple):
    """How well a delimiter splits a file's first lines. A greater one is better."""

    has_header: bool
    is_well_quoted: bool
    agreement: float  # The share of the rows that agree on two or more fields.


def first_lines(file: TextFile) -> list[str]:
    return list(itertools.islice(file.lines(), SAMPLE_ROWS))


def first_rows(file: TextFile, delimiter: str) -> list[tuple[int, list[str]]] | None:
    """Returns the numbered rows at a file's start, or None if they cannot be split."""
    fields = _reader(first_lines(file), delimiter, delimiter != "\t", strict=False)
    try:
        rows = [(n, [field.strip('"') for field in row]) for n, row in enumerate(fields)]
    except _CSV.Error:
        return None
    return [(n, row) for n, row in rows if width_of(row)]


def _reader(lines: Iterable[str], delimiter: str, has_quotes: bool, strict: bool = True) -> Any:
    quoting: Any = csv.QUOTE_MINIMAL if has_quotes else csv.QUOTE_NONE
    return _CSV.reader(
        lines, delimiter=delimiter, quoting=quoting, skipinitialspace=True, strict=strict
    )


def fits_of(lines: Sequence[str], expected: Expected) -> dict[str, Fit]:
    fits = {delimiter: _fit(lines, delimiter, True, expected) for delimiter in _DELIMITERS}
    return {**fits, "\t": max(fits["\t"], _fit(lines, "\t", False, expected))}


def find_delimiter(file: TextFile, expected: Expected, usual: str, notices: Notices) -> str:
    """Returns the delimiter that gives a header, or rows of one width. `usual` is the suffix's.

    `csv.Sniffer` chooses only among those that do equally well. Alone, it takes the commas in
    sentences for delimiters.
    """
    lines = first_lines(file)
    if lines and (hint := _EXCEL_HINT.fullmatch(lines[0])):
        return hint[1]
    fits = fits_of(lines, expected)
    best = max(fits.values())
    if not best.has_header and _has_one_name(lines, usual, expected):
        return _ONE_COLUMN
    tied = [delimiter for delimiter, fit in fits.items() if fit == best]
    if not any(best) or (usual in tied and (best.has_header or usual == "\t")):
        return usual
    text = "".join(lines)
    likely = [delimiter for delimiter in tied if not is_punctuation(delimiter, text)] or tied
    found = likely[0] if len(likely) == 1 else _sniffed(text, likely, usual)
    if len(tied) > 1:
        others = " or ".join(repr(delimiter) for delimiter in tied if delimiter != found)
        notices.add(
            f"{file.path} is split at {found!r}, and could be split at {others} too. Give "
            "--delimiter to settle it."
        )
    elif not best.has_header and all(after == " " for after in re.findall(f"[{found}](.)", text)):
        notices.add(
            f"{file.path} is split at {found!r}, which may be punctuation, since a space always "
            "follows it. Give --delimiter to confirm it, or name the file .txt to keep lines whole."
        )
    return found


def is_punctuation(delimiter: str, text: str) -> bool:
    """Whether a character is only ever before a space, or is a comma only ever within a number."""
    elsewhere = r"(?<!\d),(?! )|,(?![ \d])" if delimiter == "," else f"{re.escape(delimiter)}(?! )"
    return delimiter != "\t" and not re.search(elsewhere, text)


def _quotes_are_syntax(file: TextFile, delimiter: str, notices: Notices) -> bool:
    """Whether a file quotes fields as a spreadsheet does, or has quotes only as text.

    In a TSV file they are syntax if all of them are well formed, and some field could not do
    without them or every row uses them. A stray quote would otherwise swallow rows up to the next.
    """
    if delimiter != "\t":
        return True
    starts = ('\t"', '\n"', ' "')
    if not any('"' in b and (b[0] == '"' or any(s in b for s in starts)) for b in file.blocks()):
        return False
    needed = spans_rows = False
    try:
        for texts in _joined_rows(file):
            whole = "".join(texts)
            if "\n" in whole or "\t" in whole:
                needed = True
                spans_rows = spans_rows or any("\n" in text and "\t" in text for text in texts)
    except _CSV.Error as error:
        return "field limit" in str(error)  # Reading it will then say where.
    if spans_rows:
        tabs = operator.methodcaller("count", "\t")
        if len(set(map(tabs, filter(str.strip, file.lines())))) > 1:
            return True
        notices.add(
            f"{file.path}: each line is read as a row and its quotes as text, though quotes could "
            "join some lines. If a field does hold a line break, save the table as CSV."
        )
        return False
    return needed or not any(map(_BARE_QUOTE.search, file.blocks()))


def _joined_rows(file: TextFile) -> Iterator[list[str]]:
    texts = map("".join, _reader(file.lines(), "\t", True))
    return iter(lambda: list(itertools.islice(texts, BATCH_ROWS)), [])


def _fit(lines: Sequence[str], delimiter: str, has_quotes: bool, expected: Expected) -> Fit:
    try:
        rows = list(filter(width_of, _reader(lines, delimiter, has_quotes, strict=False)))
    except _CSV.Error:
        return Fit(False, False, 0.0)
    agreed = collections.Counter(len(row) for row in rows if len(row) > 1).most_common(1)
    share = agreed[0][1] / len(rows) if agreed else 0.0
    top = [row for row in rows[:MAX_TITLE_ROWS] if len(row) > 1]
    has_header = any(expected.is_header([field.strip('" ') for field in row]) for row in top)
    if share <= 0.5 and not has_header:
        return Fit(False, False, 0.0)
    try:
        collections.deque(_reader(lines, delimiter, has_quotes), 0)
    except _CSV.Error as error:  # The sample may end within quotes.
        return Fit(has_header, "end of data" in str(error), share)
    return Fit(has_header, True, share)


def _has_one_name(lines: Sequence[str], usual: str, expected: Expected) -> bool:
    """Whether a file starts with one column's name, so that any delimiters below it are text."""
    first, second, *_ = [*filter(None, map(str.strip, lines)), "", ""]
    is_alone = not any(delimiter in line for line in lines[:1] for delimiter in _DELIMITERS)
    is_a_title = usual in second and all(" " not in field for field in second.split(usual))
    return is_alone and not is_a_title and expected.is_header([first.strip('"')])


def _sniffed(text: str, delimiters: list[str], usual: str) -> str:
    try:
        found = csv.Sniffer().sniff(text[:_SNIFFED_CHARACTERS], "".join(delimiters)).delimiter
    except csv.Error:
        found = usual
    return found if found in delimiters else delimiters[0]


def read_table(file: TextFile, expected: Expected, delimiter: str | None, usual: str) -> Table:
    """Opens a delimited file. With no `delimiter`, `usual` is the one that its name suggests."""
    notices = Notices()
    delimiter = delimiter or find_delimiter(file, expected, usual, notices)
    as_if = usual if delimiter == _ONE_COLUMN else delimiter
    has_quotes = _quotes_are_syntax(file, as_if, notices)
    form = _FORMS.get(delimiter, f"CSV split at {delimiter!r}")
    form = "TSV with quoted fields" if form == "TSV" and has_quotes else form
    form += f" in {file.encoding}"
    batches = _batches(file, delimiter, has_quotes, notices)
    settings = ("header", "delimiter", "encoding")
    table = grid_of(file.path, form, batches, expected, notices, settings)
    table.delimiter = delimiter
    return table


def _batches(file: TextFile, delimiter: str, has_quotes: bool, notices: Notices) -> Iterator[Batch]:
    parser = _reader(file.lines(), delimiter, has_quotes)
    while True:
        line = parser.line_num + 1
        rows: list[list[str]] = []
        try:
            rows.extend(itertools.islice(parser, BATCH_ROWS))
        except _CSV.Error as error:
            line = _lines_of(rows, line)[-1]
            if "field limit" in str(error):
                raise too_long(file.path, line) from None
            raise UsageError(
                f"{file.path}, line {line}: a quoted field does not end where it should ({error}). "
                'Close the quote, and write a quote inside a field as "".'
            ) from None
        if not rows:
            return
        if line == 1 and _EXCEL_HINT.fullmatch(delimiter.join(rows[0])):
            rows[0] = []
        if parser.line_num - line + 1 == len(rows):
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
