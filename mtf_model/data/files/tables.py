"""Reads CSV and TSV files: finds the delimiter, the quoting and the header, then streams rows."""

import collections
import csv
import dataclasses
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from mtf_model.data.files import columns as column_rules
from mtf_model.data.files.columns import Columns, Example, normalized
from mtf_model.errors import UsageError
from mtf_model.system.notices import counted, log
from mtf_model.system.text import MAX_RECORD_CHARACTERS, TextFile, too_long

_DELIMITERS = ("\t", ",", ";", "|")
_SAMPLE_ROWS = 200
_MOST_TITLE_ROWS = 10
_EXCEL_HINT = re.compile(r'"?sep=(.)"?\s*')
# A first row is a header if it uses one of these words, or the names that the user gave.
_HEADER_WORDS = column_rules.INPUT_WORDS | column_rules.TARGET_WORDS | {"id"}

Row = tuple[int, list[str]]  # The line that it starts on, and its fields.

csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_CHARACTERS))


@dataclasses.dataclass(frozen=True)
class _Dialect:
    delimiter: str
    quoted: bool = True


def read_table(file: TextFile, columns: Columns | None, usual_delimiter: str) -> Iterator[Example]:
    """Yields a table's examples. `usual_delimiter`, from the file's name, wins a tie."""
    dialect = _sniff(file, columns, usual_delimiter)
    rows = _rows(file.lines(), dialect, file.path)
    sample = list(itertools.islice(rows, _SAMPLE_ROWS))
    if not sample:
        return
    start, names = _find_header(sample, columns, file.path)
    places = column_rules.choose(names, columns, file.path)
    header = [normalized(name) for name in names]

    for line, fields in itertools.chain(sample[start:], rows):
        if start and normalized(fields[0]) == header[0] and list(map(normalized, fields)) == header:
            log.info(f"{file.path}, line {line}: skipped a repeat of the header.")
            continue
        if len(fields) <= max(places) or _width(fields) > len(names):
            raise UsageError(
                f"{file.path}, line {line}: the row has {counted(len(fields), 'field')}, and the "
                f"table has {counted(len(names), 'column')}. Put quotes around text that holds "
                f"{dialect.delimiter!r} or a line break, or add the missing field."
            )
        *inputs, target = (fields[place].strip() for place in places)
        yield Example(inputs[0] if inputs else None, (target,))


def _rows(lines: Iterable[str], dialect: _Dialect, path: str) -> Iterator[Row]:
    """Yields the rows that are not empty."""
    reader = csv.reader(
        lines,
        delimiter=dialect.delimiter,
        quoting=csv.QUOTE_MINIMAL if dialect.quoted else csv.QUOTE_NONE,
        skipinitialspace=True,
        strict=True,
    )
    line = 1
    try:
        for fields in reader:
            is_hint = line == 1 and _EXCEL_HINT.fullmatch(dialect.delimiter.join(fields))
            if _width(fields) and not is_hint:
                yield line, fields
            line = reader.line_num + 1
    except csv.Error as error:
        if "field limit" in str(error):
            raise too_long(path, line) from None
        raise _QuotingError(
            f"{path}, line {line}: a quoted field does not end where it should ({error}). Close "
            'the quote, and write a quote inside a field as "".'
        ) from None


class _QuotingError(UsageError):
    pass


def _width(fields: Sequence[str]) -> int:
    """Counts fields up to the last one with text. Spreadsheets pad rows with empty ones."""
    return next((n for n in range(len(fields), 0, -1) if fields[n - 1].strip()), 0)


def _sniff(file: TextFile, columns: Columns | None, usual: str) -> _Dialect:
    lines = list(itertools.islice(file.lines(), _SAMPLE_ROWS))
    hint = _EXCEL_HINT.fullmatch(lines[0]) if lines else None

    def merit(delimiter: str) -> tuple[bool, float, bool]:
        """Whether a header shows, and what share of the rows agree on two or more fields."""
        quoting: Any = csv.QUOTE_NONE if delimiter == "\t" else csv.QUOTE_MINIMAL
        rows: list[list[str]] = []
        try:
            rows.extend(
                csv.reader(lines, delimiter=delimiter, quoting=quoting, skipinitialspace=True)
            )
        except csv.Error:
            return False, 0.0, delimiter == usual
        rows = [row for row in rows if _width(row)]
        agreed = collections.Counter(len(row) for row in rows if len(row) > 1).most_common(1)
        share = agreed[0][1] / len(rows) if agreed else 0.0
        top = [row for row in rows[:_MOST_TITLE_ROWS] if len(row) > 1]
        has_header = any(_is_header([f.strip('" ') for f in row], columns) for row in top)
        return has_header, share if share > 0.5 or has_header else 0.0, delimiter == usual

    delimiter = hint[1] if hint else max(_DELIMITERS, key=merit)
    return _Dialect(delimiter, delimiter != "\t" or _quotes_are_syntax(file))


def _quotes_are_syntax(file: TextFile) -> bool:
    """Whether a TSV file quotes fields as a spreadsheet does, or has quotes only as text.

    They are syntax if all of them are well formed, and some field could not do without them or
    every row uses them. A stray quote would otherwise swallow rows up to the next one.
    """
    if not any('"' in line for line in file.lines()):
        return False
    plain_widths = {line.count("\t") for line in file.lines() if line.strip()}
    needed = False
    try:
        for _, fields in _rows(file.lines(), _Dialect("\t"), file.path):
            text = "".join(fields)
            if "\n" in text and "\t" in text and len(plain_widths) == 1:
                return False
            needed = needed or any(char in text for char in "\n\t")
    except _QuotingError:
        return False
    bare_quote = re.compile(r'(?:^|\t)[^"\t][^\t]*"')
    return needed or not any(bare_quote.search(line) for line in file.lines())


def _is_header(fields: Sequence[str], columns: Columns | None) -> bool:
    """Whether a row is beyond doubt a header: it has the user's names, or only usual ones."""
    names = [normalized(field) for field in fields if field.strip()]
    if columns and not column_rules.by_position(columns):
        return all(normalized(column) in names for column in columns)
    return {"inputs", "targets"} <= set(names) or _HEADER_WORDS.issuperset(names)


def _find_header(sample: list[Row], columns: Columns | None, path: str) -> tuple[int, list[str]]:
    """Returns how many rows come before the data, and the columns' names."""
    width = collections.Counter(_width(fields) for _, fields in sample[::-1]).most_common(1)[0][0]
    top = [fields for _, fields in sample[:_MOST_TITLE_ROWS]]
    titles = next((n for n, fields in enumerate(top) if _width(fields) >= max(width, 2)), 0)
    certain = (n for n, row in enumerate(top) if _is_header(row, columns) and _width(row) >= width)
    place = next(certain, None)
    named = columns is not None and not column_rules.by_position(columns)
    if place is None and (named or _looks_like_header(top[titles], sample[titles + 1 :])):
        place = titles

    if place is None:
        # With no header to end it, a short first row is a damaged example and not a title.
        width = max(_width(fields) for fields in top[: titles + 1]) if width < 2 else width
        if columns is None and width > 2:
            column_rules.choose(top[titles][:width], None, path)
        log.info(
            f"{path} seems to have no header, so its first row is an example. If it is a header, "
            "name its columns with --columns."
        )
        return 0, [str(number + 1) for number in range(width)]
    if place:
        log.info(f"{path}: skipped {counted(place, 'title row')} above the header.")
    return place + 1, [field.strip() for field in top[place][: _width(top[place])]]


def _looks_like_header(first: list[str], below: list[Row]) -> bool:
    """Whether a first row is made of names, and unlike the rows below it."""
    fields = [field.strip() for field in first[: _width(first)]]
    if not all(re.fullmatch(r"([^\W\d][\w.-]*( [\w.-]+){0,2})?", field) for field in fields):
        return False
    values = [[row[n].strip() for _, row in below if len(row) > n] for n in range(len(fields))]
    if any(field in column for field, column in zip(fields, values, strict=True)):
        return False
    if any(normalized(field) in _HEADER_WORDS for field in fields):
        return True
    # Single words above a column that holds nothing but sentences, or nothing but numbers.
    return all(" " not in field for field in fields) and any(
        len(column) > 2 and (all(" " in v for v in column) or all(v.isdecimal() for v in column))
        for column in values
    )
