"""Reads JSON Lines, JSON arrays and documents such as {"data": [...]}, one record at a time.

Python's `json` decodes every value. This module only finds where each record starts, so that a file
of any size is streamed, and so that a record reads the same in all three layouts.
"""

import contextlib
import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator
from typing import IO, Any

from mtf_model.data.files.headers import Expected
from mtf_model.data.files.records import table_of
from mtf_model.data.files.table import Number, Table
from mtf_model.errors import UsageError
from mtf_model.io.text import MAX_RECORD_CHARACTERS, TextFile, too_long

_Numbered = Iterator[tuple[int, Any]]

_CHUNK = 2**16
_BETWEEN_RECORDS = re.compile(r"[\s,\ufeff]*")
_STARTS_AN_ARRAY = re.compile(r"\[\s*[\[{\]]")
_DECODER = json.JSONDecoder(
    parse_int=Number,
    parse_float=Number,
    parse_constant=lambda word: None if word == "NaN" else Number(word),
    strict=False,
)


class _TooLongError(UsageError):
    pass


def read_json(file: TextFile, expected: Expected, is_lines: bool) -> Table:
    """Opens a JSON file. Unless its name says that it `is_lines`, it may be one document."""
    form = f"JSON in {file.encoding}"
    values = _top_level_values(file, expected.on_damage if is_lines else None)
    with file.open() as stream:
        opening = "" if is_lines else _BETWEEN_RECORDS.sub("", stream.read(_CHUNK // 64))[:2]
    start: list[tuple[int, Any]] = []
    try:
        start.extend(itertools.islice(values, 2))
    except _TooLongError:
        keys = _keys_in_large_document(file) if opening == '{"' and not start else []
        if not keys and (start or opening != '["'):
            raise
    else:
        keys = _keys_in_document(file, start, expected) if opening == '{"' else []
    unit = "record"
    if keys:
        key, records = _records_under(file, keys, expected)
        form += f", under {key!r}"
    # One list of two texts is a pair, and any other list of texts is a column.
    elif opening == '["' and (not start or (len(start) == 1 and len(start[0][1]) != 2)):
        records = _items_of_document(file, None)
    else:
        records, unit = itertools.chain(start, values), "line"
    first = list(itertools.islice(records, 1))
    records = itertools.chain(first, records)
    if first and _is_squad_article(first[0][1]):
        records, unit = enumerate(_squad_questions(records, file.path), 1), "question"
        form += ", in SQuAD's layout"
    return table_of(file.path, form, records, expected, unit, ["encoding"])


def _keys_in_document(file: TextFile, start: list[tuple[int, Any]], expected: Expected) -> Any:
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
    firsts = (document[key][0] for key in keys if isinstance(document[key][0], dict))
    if any({"role", "content"} <= f.keys() or {"from", "value"} <= f.keys() for f in firsts):
        return []  # The object is one conversation, and its messages are no rows.
    is_dotted = any("." in name for name in itertools.chain(expected.names, *expected.likely))
    if not keys and len(document) > 1 and all(is_nested) and not is_dotted:
        raise UsageError(
            f"{file.path} holds one object of whole columns, {list(document)}. Save a record for "
            'each row instead, as pandas does with orient="records".'
        )
    return keys


def _keys_in_large_document(file: TextFile) -> list[str]:
    """Returns the keys of the top object that hold a list of objects or of lists."""
    with file.open() as stream:
        scanner = _Scanner(stream, file.path)
        return [key for key in scanner.keys_of_object() if scanner.skip_value()]


def _records_under(file: TextFile, keys: list[str], expected: Expected) -> tuple[str, _Numbered]:
    """Returns one of the keys and its records. Dotted column names choose among several keys."""
    names = expected.names or next(iter(expected.likely), ())
    named = [key for key in keys if names and all(name.startswith(f"{key}.") for name in names)]
    if len(keys) > 1 and not named:
        raise UsageError(
            f"{file.path} has records under each of {keys}. Choose one with dotted columns, "
            f"as in --columns {keys[0]}.a,{keys[0]}.b."
        )
    key = (named or keys)[0]
    records = _items_of_document(file, key)
    return key, ((number, {key: record}) for number, record in records) if named else records


def _items_of_document(file: TextFile, key: str | None) -> _Numbered:
    """Yields the numbered items of the list under a key, or of a document that is one list."""
    with file.open() as stream:
        scanner = _Scanner(stream, file.path)
        for found in [None] if key is None else scanner.keys_of_object():
            if found == key:
                yield from enumerate((item for _, item in scanner.items_of_array()), 1)
            else:
                scanner.skip_value()
        if scanner.peek():
            raise scanner.invalid("it follows the end of the document")


def _top_level_values(
    file: TextFile, on_damage: Callable[[int, UsageError], None] | None
) -> _Numbered:
    """Yields each top-level value, or each item of a top-level array, with its first line."""
    with file.open() as stream:
        scanner = _Scanner(stream, file.path)
        while scanner.peek() and scanner.is_at_an_array_of_records:
            yield from scanner.items_of_array()
        while scanner.peek():
            line = scanner.line
            try:
                record = scanner.value()
            except UsageError as error:
                if on_damage is None or isinstance(error, _TooLongError):
                    raise
                on_damage(line, error)
                scanner.skip_line()
                record = {}
            yield line, record
            yield from scanner.whole_lines()


class _Scanner:
    """Moves through JSON text, and holds only a buffer of it. Commas count as white space."""

    def __init__(self, stream: IO[str], path: str) -> None:
        self._stream, self._path = stream, path
        self._buffer, self._at, self.line = "", 0, 1
        self._has_tried_lines = False

    def peek(self) -> str:
        """Moves to the next character that is not white space, and returns it, or "" at the end."""
        while True:
            self._move_to(_BETWEEN_RECORDS.match(self._buffer, self._at).end())  # type: ignore[union-attr]
            if self._at < len(self._buffer) or not self._read_more():
                return self._buffer[self._at : self._at + 1]

    @property
    def is_at_an_array_of_records(self) -> bool:
        return bool(_STARTS_AN_ARRAY.match(self._buffer, self._at))

    def value(self) -> Any:
        """Decodes the value that `peek` has moved to."""
        while True:
            try:
                value, end = _DECODER.raw_decode(self._buffer, self._at)
            except (json.JSONDecodeError, RecursionError) as error:
                # An error far from the buffer's end is real. One near it may be a cut record.
                near_end = getattr(error, "pos", 0) > len(self._buffer) - 16
                is_cut = near_end or "Unterminated" in str(error)
                if is_cut and len(self._buffer) - self._at > MAX_RECORD_CHARACTERS:
                    raise _TooLongError(too_long(self._path, self.line)) from None
                if is_cut and self._read_more():
                    continue
                raise self.invalid(getattr(error, "msg", "it is nested too deeply")) from None
            if end - self._at > MAX_RECORD_CHARACTERS:
                raise _TooLongError(too_long(self._path, self.line))
            # A number may go on past the end of the buffer.
            if type(value) is not Number or end < len(self._buffer) - 2 or not self._read_more():
                self._move_to(end)
                return value

    def items_of_array(self) -> _Numbered:
        """Yields each item of the array that comes next, with its first line."""
        for _ in self._until("]", "array"):
            yield self.line, self.value()

    def keys_of_object(self) -> Iterator[str]:
        """Yields each key of the object that comes next. The caller must read past its value."""
        for _ in self._until("}", "object"):
            key = self.value()
            if self.peek() != ":":
                raise self.invalid("Expecting ':' delimiter")
            self._at += 1
            yield key

    def skip_value(self) -> bool:
        """Reads past a value of any size, and returns whether it is an array of records."""
        if self.peek() == "[":
            kinds = {type(item) for _, item in self.items_of_array()}
            return not kinds.isdisjoint((dict, list))
        for _ in self.keys_of_object() if self.peek() == "{" else [None]:
            self.peek()
            self.value()
        return False

    def skip_line(self) -> None:
        while (end := self._buffer.find("\n", self._at)) < 0:
            self._at = len(self._buffer)
            if not self._read_more():
                return
        self._at = end

    def whole_lines(self) -> _Numbered:
        """Decodes all of the buffer's next lines in one call, if each of them is a record."""
        has_tried, self._has_tried_lines = self._has_tried_lines, True
        if has_tried or not self._buffer.startswith("\n", self._at):
            return
        end, records = self._buffer.rfind("\n"), []
        lines = self._buffer[self._at + 1 : end]
        if len(lines) < MAX_RECORD_CHARACTERS:
            with contextlib.suppress(json.JSONDecodeError, RecursionError):
                records = _DECODER.decode("[" + lines.replace("\n", ",") + "]")
        if len(records) == lines.count("\n") + 1:
            yield from enumerate(records, self.line + 1)
            self._move_to(end)

    def invalid(self, cause: str) -> UsageError:
        start = self._buffer[self._at : self._at + 40].partition("\n")[0]
        return UsageError(
            f"{self._path}, line {self.line}: the record that starts {start!r} is not valid JSON "
            f"({cause}). Mend it, or remove it."
        )

    def _until(self, closing: str, kind: str) -> Iterator[None]:
        """Steps into an array or object, and yields at the start of each of its members."""
        self.peek()
        self._at += 1
        while (found := self.peek()) != closing:
            if not found:
                raise UsageError(
                    f"{self._path}, line {self.line}: the JSON {kind} is not closed. Is the file "
                    "whole?"
                )
            yield
        self._at += 1

    def _move_to(self, place: int) -> None:
        self.line += self._buffer.count("\n", self._at, place)
        self._at = place

    def _read_more(self) -> bool:
        pending = self._buffer[self._at :]
        if more := self._stream.read(max(_CHUNK, len(pending))):
            self._buffer, self._at, self._has_tried_lines = pending + more, 0, False
        return bool(more)


def _is_squad_article(record: Any) -> bool:
    paragraphs = record.get("paragraphs") if isinstance(record, dict) else None
    first = paragraphs[0] if isinstance(paragraphs, list) and paragraphs else None
    return isinstance(first, dict) and "qas" in first


def _squad_questions(articles: Iterable[tuple[int, Any]], path: str) -> Iterator[dict[str, Any]]:
    """Yields a row for each question of SQuAD's own files, as Hugging Face's copy has them."""
    for number, (_, article) in enumerate(articles, 1):
        try:
            rows = [
                {
                    **_without(article, "paragraphs"),
                    **_without(paragraph, "qas"),
                    "context": paragraph["context"],
                    **question,
                    "answers": {
                        key: [answer.get(key) for answer in question.get("answers", ())]
                        for key in ("text", "answer_start")
                    },
                }
                for paragraph in article["paragraphs"]
                for question in paragraph["qas"]
            ]
        except (LookupError, TypeError, AttributeError):
            raise UsageError(
                f"{path}, article {number}: it lacks SQuAD's layout, in which 'paragraphs', 'qas' "
                "and 'answers' are lists of objects, and a paragraph has a 'context'. Mend it."
            ) from None
        yield from rows


def _without(record: dict[str, Any], key: str) -> dict[str, Any]:
    return {name: value for name, value in record.items() if name != key}
