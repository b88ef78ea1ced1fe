"""Reads JSON Lines, and JSON arrays of any size, one record at a time.

These are decoded by `json`, since ijson refuses a NaN or a tab in any column and a comma after the
last record, respells numbers, and names no line.
"""

import contextlib
import itertools
import json
import re
from collections.abc import Iterator
from typing import Any

from mtf_model.data.files import json_documents
from mtf_model.data.files.headers import Expected
from mtf_model.data.files.records import table_of
from mtf_model.data.files.table import Table
from mtf_model.errors import UsageError
from mtf_model.system.text import MAX_RECORD_CHARACTERS, TextFile, too_long


class Number(str):
    """A number as it was spelt, so that 1.50 is not trained on as 1.5."""

    __slots__ = ()


class _TooLongError(UsageError):
    pass


_CHUNK = 2**16
_BETWEEN_RECORDS = re.compile(r"[\s,\ufeff]*")
_STARTS_AN_ARRAY = re.compile(r"\[\s*[\[{\]]")
_DECODER = json.JSONDecoder(
    parse_int=Number,
    parse_float=Number,
    parse_constant=lambda word: None if word == "NaN" else Number(word),
    strict=False,
)


def read_json(file: TextFile, expected: Expected, is_lines: bool) -> Table:
    """Opens a JSON file. Unless its name says that it `is_lines`, it may be one document."""
    form, values = f"JSON in {file.encoding}", _values(file)
    with file.open() as stream:
        opening = "" if is_lines else _BETWEEN_RECORDS.sub("", stream.read(_CHUNK // 64))[:2]
    start: list[tuple[int, Any]] = []
    try:
        start.extend(itertools.islice(values, 2))
    except _TooLongError:
        keys = json_documents.keys_with_records(file) if opening == '{"' and not start else []
        if not keys and (start or opening != '["'):
            raise
    else:
        keys = _keys_with_records(file, start, expected) if opening == '{"' else []
    if keys:
        names = expected.names or next(iter(expected.likely), ())
        key, numbered = json_documents.records_under(file, keys, names)
        form += f", under {key!r}"
    # One list of two texts is a pair, and any other list of texts is a column.
    elif opening == '["' and (not start or (len(start) == 1 and len(start[0][1]) != 2)):
        numbered = json_documents.items_of(file)
    else:
        numbered = itertools.chain(start, values)
        return table_of(file.path, form, numbered, expected, "line", ["encoding"])
    return table_of(file.path, form, numbered, expected, "record", ["encoding"])


def _keys_with_records(file: TextFile, start: list[tuple[int, Any]], expected: Expected) -> Any:
    """Returns where a file's only object keeps its records, unless it is a record itself."""
    if len(start) != 1 or not isinstance(start[0][1], dict):
        return []
    document = start[0][1]
    is_nested = [isinstance(value, list | dict) for value in document.values()]
    if expected.is_named_by(list(document)) and not all(is_nested):
        return []
    keys = [
        key
        for key, value in document.items()
        if isinstance(value, list) and value and isinstance(value[0], list | dict)
    ]
    is_dotted = any("." in name for name in itertools.chain(expected.names, *expected.likely))
    if not keys and len(document) > 1 and all(is_nested) and not is_dotted:
        raise UsageError(
            f"{file.path} holds one object of whole columns, {list(document)}. Save a record for "
            'each row instead, as pandas does with orient="records".'
        )
    return keys


def _values(file: TextFile) -> Iterator[tuple[int, Any]]:
    """Yields each top-level value, or each item of a top-level array, with its first line."""
    with file.open() as stream:
        buffer, at, line = stream.read(_CHUNK), 0, 1
        in_array = began = tried_lines = False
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
                    raise _TooLongError(too_long(file.path, line)) from None
                if is_cut and (more := stream.read(max(_CHUNK, len(pending)))):
                    buffer, at, tried_lines = pending + more, 0, False
                    continue
                if not pending and not in_array:
                    return
                raise _invalid(file.path, line, error, buffer, at) from None
            if end - at > MAX_RECORD_CHARACTERS:
                raise _TooLongError(too_long(file.path, line))
            yield line, record
            line += buffer.count("\n", at, end)
            at, began = end, True
            if not in_array and not tried_lines:
                tried_lines = True
                records, at = _whole_lines(buffer, at)
                yield from enumerate(records, line + 1)
                line += len(records)


def _whole_lines(buffer: str, at: int) -> tuple[list[Any], int]:
    """Decodes all of a buffer's next lines in one call if each is a record, and says where to."""
    end = buffer.rfind("\n")
    if end - at < MAX_RECORD_CHARACTERS and buffer.startswith("\n", at):
        lines = buffer[at + 1 : end]
        with contextlib.suppress(json.JSONDecodeError, RecursionError):
            records = _DECODER.decode("[" + lines.replace("\n", ",") + "]")
            if len(records) == lines.count("\n") + 1:
                return records, end
    return [], at


def _invalid(path: str, line: int, error: Exception, buffer: str, at: int) -> UsageError:
    if at == len(buffer):
        return UsageError(f"{path}, line {line}: the JSON array is not closed. Is the file whole?")
    cause = getattr(error, "msg", "it is nested too deeply")
    return UsageError(
        f"{path}, line {line}: the record that starts {buffer[at : at + 40].splitlines()[0]!r} is "
        f"not valid JSON ({cause}). Mend it, or remove it."
    )
