"""Makes a table of records that are mappings, sequences or texts, from JSON or from Python."""

import collections
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from mtf_model.data.files.columns import CONTEXT_COLUMNS
from mtf_model.data.files.headers import Expected, find_header
from mtf_model.data.files.table import Batch, Grid, Notices, Records, Table, in_batches
from mtf_model.errors import UsageError
from mtf_model.io.messages import quoted


def table_of(
    name: str,
    form: str,
    numbered: Iterable[tuple[int, Any]],
    expected: Expected,
    unit: str,
    settings: Sequence[str] = (),
) -> Table:
    """The first record decides whether all are mappings, texts or sequences."""
    batches = in_batches(numbered)
    first = next(batches, None)
    if first is None:
        return Grid(name, form, 1, [], settings=settings)
    kind = next((kind for kind in (list | tuple, str) if isinstance(first.rows[0], kind)), Mapping)
    checked = _all_of(kind, itertools.chain([first], batches), f"{name}, {unit}")
    first = next(checked)
    batches = itertools.chain([first], checked)
    if kind is Mapping:
        return Records(name, form, _keys_of(first.rows), batches, None, unit, settings)
    if kind is str:
        columns = (Batch(numbers, [(text,) for text in rows]) for numbers, rows in batches)
        return Grid(name, form, ["text"], columns, None, unit, settings)

    notices, top = Notices(), first.rows[0]
    names: list[str] | int = len(top)
    texts = [str(value) for value in top]
    if expected.header or (expected.header is None and expected.names) or expected.is_header(texts):
        below = [(n, list(map(str, row))) for n, row in zip(*first, strict=True)]
        start, names = find_header(below, expected, name, notices)
        first = Batch(first.numbers[start:], first.rows[start:])
    form += f", with {'no' if isinstance(names, int) else 'a'} header"
    batches = itertools.chain([first], checked)
    return Grid(name, form, names, batches, notices, unit, (*settings, "header"))


def _keys_of(records: Sequence[Mapping[Any, Any]]) -> list[str]:
    """Returns the first record's keys, and after them any that half of the records have."""
    counts = collections.Counter(itertools.chain.from_iterable(records))
    # Most of Alpaca's instructions have no input, and some copies leave that key out of those.
    wanted = {*records[0], *(CONTEXT_COLUMNS if "instruction" in counts else ())}
    return [str(key) for key, n in counts.items() if key in wanted or 2 * n >= len(records)]


def _all_of(kind: Any, batches: Iterator[Batch], where: str) -> Iterator[Batch]:
    for batch in batches:
        if not all(issubclass(found, kind) for found in set(map(type, batch.rows))):
            index = next(n for n, row in enumerate(batch.rows) if not isinstance(row, kind))
            wanted = "an object" if kind is Mapping else "of the same kind as the first"
            raise UsageError(
                f"{where} {batch.numbers[index]}: the record is {quoted(batch.rows[index])}, and "
                f'not {wanted}. Write each example as {{"inputs": "...", "targets": "..."}}.'
            )
        yield batch
