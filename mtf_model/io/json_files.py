"""Reads and checks the JSON files of a model's folder, and writes JSON that any parser reads."""

import json
import re
import reprlib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from mtf_model.io import storage


class Kind(NamedTuple):
    """A JSON field's type: a description for error messages, and a predicate."""

    description: str
    accepts: Callable[[Any], bool]

    def or_null(self) -> "Kind":
        return Kind(f"{self.description} or null", lambda v: v is None or self.accepts(v))


def whole_number_up_to(most: int, least: int = 0) -> Kind:
    return Kind(
        f"a whole number from {least} to {most:,}", lambda v: type(v) is int and least <= v <= most
    )


TEXT = Kind("text", lambda value: isinstance(value, str) and "\0" not in value)
TRUTH = Kind("true or false", lambda value: isinstance(value, bool))
OBJECT = Kind("an object", lambda value: isinstance(value, dict))
WHOLE_NUMBER = Kind("a whole number", lambda value: type(value) is int)
FRACTION = Kind("a number from 0 to 1", lambda v: type(v) in (int, float) and 0 <= v <= 1)


def read_object(path: str) -> dict[str, Any]:
    """Returns the object in a file. Damage is a ValueError, for the caller to name the file."""
    content = storage.read_bytes(path)
    if not content.strip():
        raise ValueError("it is empty")
    try:
        value = json.loads(content)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    if not isinstance(value, dict):
        raise ValueError(f"it holds {reprlib.repr(value)} in place of a JSON object")
    return value


def check_fields(
    fields: Mapping[str, Any], kinds: Mapping[str, Kind], within: str = "", required: bool = False
) -> None:
    """Raises a ValueError for the first field that is not of its kind. `within` is their path."""
    for name, kind in kinds.items():
        if name not in fields and required:
            raise ValueError(f"it lacks {within}{name}")
        if name in fields and not kind.accepts(fields[name]):
            value = reprlib.repr(fields[name])
            raise ValueError(f"{within}{name} is {value}, and must be {kind.description}")


def dumps(value: Any, **options: Any) -> str:
    """Writes null for a number that is not finite, and text for a value that has no JSON type."""
    plain = json.loads(json.dumps(value, default=str), parse_constant=lambda _: None)
    return json.dumps(plain, **options)


def one_line(value: Any) -> str:
    """Returns readable JSON in which no character counts as a line break."""
    written = (json.dumps if isinstance(value, str) else dumps)(value, ensure_ascii=False)
    return re.sub("[\x85\u2028\u2029]", lambda match: f"\\u{ord(match[0]):04x}", written)
