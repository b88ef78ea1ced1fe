"""Finds the header of a CSV file or a spreadsheet, and makes a table of the rows below it."""

import collections
import dataclasses
import itertools
import logging
import operator
import re
from collections.abc import Callable, Iterator, Sequence

from mtf_model.data.files.columns import HEADER_WORDS, Role, is_usual, normalized, role_of
from mtf_model.data.files.table import Batch, Grid, Notices, misfit
from mtf_model.errors import UsageError
from mtf_model.io.messages import quoted

MAX_TITLE_ROWS = 10
SAMPLE_ROWS = 200
_NAME = re.compile(r"([^\W\d][\w.-]*( [\w.-]+){0,2})?")
_IDENTIFIER = re.compile(r"_|[a-z][A-Z]|[^\W\d]\d")

Row = tuple[int, Sequence[str]]  # The line that it starts on, and its fields.


@dataclasses.dataclass(frozen=True)
class Expected:
    """What is known of a table's header before the table is opened.

    Attributes:
        header: Whether there is one, if the user has said.
        names: The names of columns that the user has asked for.
        likely: Sets of names, any of which marks a header: a template's, or an earlier file's.
        on_damage: Takes the line and the error of a row that cannot be read, for a caller that goes
            on without it. An empty row then stands in its place. By default the error is raised.
        languages: The codes of the languages, which name a TMX file's columns.
    """

    header: bool | None = None
    names: tuple[str, ...] = ()
    likely: tuple[tuple[str, ...], ...] = ()
    on_damage: Callable[[int, UsageError], None] | None = None
    languages: tuple[str, ...] = ()

    def is_named_by(self, fields: Sequence[str]) -> bool:
        """Whether a row has the very names that are expected."""
        found = set(map(normalized, fields))
        sets = [self.names] if self.names else [("inputs", "targets"), *self.likely]
        return any(names and found.issuperset(map(normalized, names)) for names in sets)

    def is_header(self, fields: Sequence[str]) -> bool:
        """Whether a row has the names that are expected, or else only usual ones."""
        names = [field.strip() for field in fields if field.strip()]
        is_all_usual = bool(names) and not self.names and all(map(is_usual, names))
        return self.header is not False and (self.is_named_by(names) or is_all_usual)


def width_of(fields: Sequence[str]) -> int:
    """Counts fields up to the last one with text. Spreadsheets pad rows with empty ones."""
    return next((n for n in range(len(fields), 0, -1) if fields[n - 1].strip()), 0)


def find_header(
    sample: Sequence[Row], expected: Expected, source: str, notices: Notices
) -> tuple[int, list[str] | int]:
    """Returns how many rows come before the data, and the columns' names or else their number."""
    rows = [[field.strip() for field in fields[: width_of(fields)]] for _, fields in sample]
    width = collections.Counter(map(len, rows[::-1])).most_common(1)[0][0]
    top = rows[:MAX_TITLE_ROWS]
    # Rows that are narrower than the table, and above all that are not, are titles.
    full = next((n for n, row in enumerate(top) if len(row) >= max(width, 2)), 0)
    candidates = (n for n, row in enumerate(top) if len(row) >= width and expected.is_header(row))
    place = next((n for n in candidates if n <= full or _is_apart(sample, rows, n, expected)), None)
    is_stated = expected.header or (expected.header is None and bool(expected.names))
    may_be = expected.header is None and _has_only_names(rows[full], rows[full + 1 :])
    if place is None and (is_stated or (may_be and _is_unlike(rows[full], rows[full + 1 :]))):
        place = full

    if place is None:
        if may_be and not any(" " in field for field in rows[full]):
            notices.add(
                f"{source}: the first row, {quoted(rows[0])}, is read as an example. Give --header "
                "if it names the columns, or --no_header to confirm that it does not."
            )
        # With no header to end it, a short first row is a damaged example and not a title.
        return 0, max(map(len, top[: full + 1])) if width < 2 else width
    for line, fields in sample[:place]:
        notices.add(
            f"{source}: skipped row {line}, {quoted(fields[: width_of(fields)])}, as a title above "
            "the header. If it is an example, give --no_header."
        )
    if not is_stated and not _is_beyond_doubt(rows[place], rows[place + 1 :], expected):
        notices.add(
            f"{source}: the row {quoted(rows[place])} is read as the header. Give --no_header if "
            "it is an example, or --header to confirm that it is not."
        )
    return place + 1, rows[place]


def _is_apart(sample: Sequence[Row], rows: list[list[str]], n: int, expected: Expected) -> bool:
    """Whether a row of names is a header although rows as wide as the table are above it."""
    gaps = [below - above for (above, _), (below, _) in itertools.pairwise(sample[n - 1 : n + 2])]
    follows_a_blank_row = gaps[0] > 1 and gaps[1:] == [1]
    has_several = len(rows[n]) > 1 or bool(expected.names)
    return (
        follows_a_blank_row
        or (has_several and expected.is_named_by(rows[n]))
        or (len(rows[n]) > 1 and _is_above_phrases(rows[n], rows[n + 1 :]))
    )


def _is_beyond_doubt(names: list[str], below: list[list[str]], expected: Expected) -> bool:
    return (
        expected.is_named_by(names)
        or {Role.INPUTS, Role.TARGETS} <= set(map(role_of, names))
        or (any(map(is_usual, filter(None, names))) and _is_above_phrases(names, below))
    )


def _has_only_names(first: list[str], below: list[list[str]]) -> bool:
    """Whether a row's fields could be names, and none of them comes again in its column."""
    columns = _columns(first, below)
    is_repeated = any(field in column for field, column in zip(first, columns, strict=True))
    return all(map(_NAME.fullmatch, first)) and not is_repeated


def _is_unlike(names: list[str], below: list[list[str]]) -> bool:
    """Whether a row that could be names differs in kind from the rows below it."""
    if not HEADER_WORDS.isdisjoint(map(normalized, names)):
        return True
    if any(" " in name for name in names):
        return False
    if {Role.INPUTS, Role.TARGETS} <= set(map(role_of, names)):
        return True
    is_like_code = any(_IDENTIFIER.search(name) or is_usual(name) for name in filter(None, names))
    columns = _columns(names, below)
    is_code = _IDENTIFIER.search
    if below and all(map(is_code, names)) and not any(map(is_code, columns[0])):
        return True
    for name, column in zip(names, columns, strict=True):
        if len(column) > 2 and all(value.isdecimal() for value in column):
            return True
        if len(column) > 2 and all(" " in value for value in column):
            # "Hello" above "Good morning" and "Thank you" is one more phrase. Above many
            # phrases and no other single word, it would be a rare one.
            has_sentences = sum(len(value.split()) for value in column) >= 3 * len(column)
            differs_in_case = name.islower() and any(value[0].isupper() for value in column)
            if is_like_code or has_sentences or differs_in_case or len(column) >= 8:
                return True
    return False


def _is_above_phrases(names: list[str], below: list[list[str]]) -> bool:
    """Whether most values of some column have several words."""
    return any(
        2 * sum(" " in value for value in column) > len(column) for column in _columns(names, below)
    )


def _columns(names: list[str], rows: list[list[str]]) -> list[list[str]]:
    return [[row[n] for row in rows if len(row) > n] for n in range(len(names))]


def grid_of(
    name: str,
    form: str,
    batches: Iterator[Batch],
    expected: Expected,
    notices: Notices,
    settings: Sequence[str],
    unit: str = "line",
) -> Grid:
    """Finds the header, and leaves out titles, empty rows and repeats of the header."""
    sample: list[Row] = []
    while len(sample) < SAMPLE_ROWS and (batch := next(batches, None)):
        sample += [(line, row) for line, row in zip(*batch, strict=True) if width_of(row)]
    if not sample:
        return Grid(name, form, 1, [], notices, unit, settings)
    start, names = find_header(sample[:SAMPLE_ROWS], expected, name, notices)
    first = Batch([line for line, _ in sample[start:]], [row for _, row in sample[start:]])
    tidied = _tidied(itertools.chain([first], batches), names, f"{name}, {unit}", expected, notices)
    form += f", with {'a' if start else 'no'} header"
    grid = Grid(name, form, names, tidied, notices, unit, settings)
    grid.has_padded_cells = True
    return grid


def _tidied(
    batches: Iterator[Batch],
    names: list[str] | int,
    where: str,
    expected: Expected,
    notices: Notices,
) -> Iterator[Batch]:
    header = [] if isinstance(names, int) else list(map(normalized, names))
    width = names if isinstance(names, int) else len(names)
    # A row is looked at closely only if it is too wide, or starts as a header or empty row would.
    starts = {""}
    for name in [] if isinstance(names, int) else [names[0], header[0]]:
        starts |= {name, name.lower(), name.upper(), name.title(), name.capitalize()}

    for batch in batches:
        firsts = map(str.strip, map(operator.itemgetter(0), batch.rows))
        if set(map(len, batch.rows)) == {width} and starts.isdisjoint(firsts):
            yield batch
            continue
        numbers, rows = [], []
        for line, row in zip(*batch, strict=True):
            used = width_of(row)
            if used > width:
                error = misfit(f"{where} {line}", row, width)
                if not expected.on_damage:
                    raise error
                expected.on_damage(line, error)
                row = [""] * width
            if used == width and row[0].strip() in starts and _repeats(row, header):
                notices.add(
                    f"{where} {line}: skipped {quoted(row)}, a repeat of the header.",
                    "repeats of the header",
                    logging.INFO,
                )
            elif used:
                if len(row) < width:
                    notices.add(
                        f"{where} {line}: the row {quoted(row)} lacks some of the {width} columns. "
                        "If it is the rest of the row above, put quotes around that text.",
                        "rows that lack some columns",
                    )
                numbers.append(line)
                rows.append(row)
        yield Batch(numbers, rows)


def _repeats(row: Sequence[str], header: list[str]) -> bool:
    return bool(header) and list(map(normalized, row[: len(header)])) == header
