"""Streams the records under one key of a JSON document, such as {"data": [...]}."""

import decimal
import re
from collections.abc import Iterator, Sequence
from typing import Any

from mtf_model.errors import UsageError
from mtf_model.system.text import TextFile

# ijson would put a question mark in its place.
_HALF_A_PAIR = re.compile(r"(?<!\\)\\u[dD][89abAB]..(?!\\u)..")


def keys_with_records(file: TextFile) -> list[str]:
    """Returns the keys of the top object that hold a list of objects or of lists."""
    keys, key, depth, last = [], "", 0, ""
    for event, value in _parsed(file, "basic_parse"):
        if event in ("start_map", "start_array"):
            depth += 1
            if depth == 3 and last == "start_array":
                keys.append(key)
        elif event in ("end_map", "end_array"):
            depth -= 1
        elif event == "map_key" and depth == 1:
            key = value
        last = event
    return keys


def records_under(file: TextFile, keys: Sequence[str], names: Sequence[str]) -> tuple[str, Any]:
    """Returns the key and its numbered records. Dotted `names` choose among several keys."""
    named = [key for key in keys if names and all(name.startswith(f"{key}.") for name in names)]
    if len(keys) > 1 and not named:
        raise UsageError(
            f"{file.path} has records under each of {list(keys)}. Choose one with dotted columns, "
            f"as in --columns {keys[0]}.a,{keys[0]}.b."
        )
    key = (named or keys)[0]
    records = _parsed(file, "items", f"{key}.item")
    return key, enumerate(({key: record} for record in records) if named else records, 1)


def items_of(file: TextFile) -> Iterator[tuple[int, Any]]:
    """Yields the numbered items of a document that is one list."""
    return enumerate(_parsed(file, "items", "item"), 1)


def _parsed(file: TextFile, function: str, *arguments: str) -> Iterator[Any]:
    import ijson

    with file.open() as stream:
        try:
            yield from getattr(ijson, function)(_Utf8(stream, file.path), *arguments)
        except (ijson.JSONError, decimal.DecimalException) as error:
            raise UsageError(
                f"{file.path} is not valid JSON ({' '.join(str(error).split())[:200]!r}). Mend it, "
                "or save its records as JSON Lines."
            ) from None


class _Utf8:
    """Gives ijson the UTF-8 bytes of text in any encoding."""

    def __init__(self, stream: Any, path: str) -> None:
        self._stream, self._path, self._end = stream, path, ""

    def read(self, size: int) -> bytes:
        text = self._stream.read(size)
        if found := _HALF_A_PAIR.search(self._end + text):
            raise UsageError(
                f"{self._path} has half of a surrogate pair, {found[0][:6]}. Mend that escape."
            )
        if not self._end:
            text = text.removeprefix("\ufeff")
        self._end = text[-7:]
        return text.encode()
