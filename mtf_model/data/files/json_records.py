"""Reads JSON Lines, and JSON arrays of any size, one record at a time."""

import json
import re
from collections.abc import Iterator
from typing import Any

from mtf_model.data.files import columns as column_rules
from mtf_model.data.files.columns import Columns, Example
from mtf_model.errors import UsageError
from mtf_model.system.text import MAX_RECORD_CHARACTERS, TextFile, too_long

_CHUNK = 2**16
_BETWEEN_RECORDS = re.compile(r"[\s,\ufeff]*")
_STARTS_AN_ARRAY = re.compile(r"\[\s*[\[{\]]")
# Numbers keep their spelling, so that 1.50 is not trained on as 1.5.
_DECODER = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=str, strict=False)


def read_json(file: TextFile, columns: Columns | None) -> Iterator[Example]:
    for line, record in _records(file):
        where = f"{file.path}, line {line}"
        if isinstance(record, list):
            record = {str(number): value for number, value in enumerate(record, 1)}
        if not isinstance(record, dict):
            raise UsageError(
                f"{where}: the record is {record!r}, and not an object. Write each example as "
                '{"inputs": "...", "targets": "..."}.'
            )
        names = list(record)
        chosen = [names[place] for place in column_rules.choose(names, columns, where)]
        # The first record settles the names, since a later one may order its keys differently.
        columns = tuple(chosen)
        *inputs, target = chosen
        answers = record[target] if isinstance(record[target], list) else [record[target]]
        yield Example(
            _as_text(record[inputs[0]], inputs[0], where) if inputs else None,
            tuple(_as_text(answer, target, where) for answer in answers or [None]),
        )


def _as_text(value: Any, key: str, where: str) -> str:
    if isinstance(value, bool):
        return json.dumps(value)
    if not isinstance(value, str):
        found = "empty or null" if value is None else f"a nested {type(value).__name__}"
        raise UsageError(f"{where}: {key!r} is {found}. Give it text, or remove the record.")
    if not value.isascii() and re.search("[\ud800-\udfff]", value):
        raise UsageError(f"{where}: {key!r} has half of a surrogate pair. Mend that \\u escape.")
    return value.strip()


def _records(file: TextFile) -> Iterator[tuple[int, Any]]:
    """Yields each top-level value, or each item of a top-level array, with its first line."""
    with file.open() as stream:
        buffer, at, line = stream.read(_CHUNK), 0, 1
        in_array = began = False
        while True:
            start = _BETWEEN_RECORDS.match(buffer, at).end()  # type: ignore[union-attr]
            line += buffer.count("\n", at, start)
            at = start
            if not began and _STARTS_AN_ARRAY.match(buffer, at):
                in_array, began, at = True, True, at + 1
                continue
            if in_array and buffer.startswith("]", at):
                in_array, began, at = False, False, at + 1
                continue
            try:
                record, end = _DECODER.raw_decode(buffer, at)
            except (json.JSONDecodeError, RecursionError) as error:
                pending = buffer[at:]
                # An error far from the buffer's end is real. One near it may be a cut record.
                is_cut = "Unterminated" in str(error) or getattr(error, "pos", 0) > len(buffer) - 16
                if is_cut and len(pending) > MAX_RECORD_CHARACTERS:
                    raise too_long(file.path, line) from None
                if is_cut and (more := stream.read(max(_CHUNK, len(pending)))):
                    buffer, at = pending + more, 0
                    continue
                if not pending and not in_array:
                    return
                raise _invalid(file.path, line, error, buffer, at) from None
            if end - at > MAX_RECORD_CHARACTERS:
                raise too_long(file.path, line)
            yield line, record
            line += buffer.count("\n", at, end)
            at, began = end, True


def _invalid(path: str, line: int, error: Exception, buffer: str, at: int) -> UsageError:
    if at == len(buffer):
        return UsageError(f"{path}, line {line}: the JSON array is not closed. Is the file whole?")
    cause = getattr(error, "msg", "it is nested too deeply")
    return UsageError(
        f"{path}, line {line}: the record that starts {buffer[at : at + 40].splitlines()[0]!r} is "
        f"not valid JSON ({cause}). Mend it, or remove it."
    )
