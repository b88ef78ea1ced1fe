"""Makes a table of rows of text, as a CSV file or a sheet has them."""

import itertools
import logging
import operator
from collections.abc import Iterator, Sequence

from mtf_model.data.files.columns import normalized
from mtf_model.data.files.headers import Expected, Row, find_header, width_of
from mtf_model.data.files.table import Batch, Grid, Notices, misfit
from mtf_model.io.messages import quoted

SAMPLE_ROWS = 200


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
