"""JSON that any parser reads. Python's own has words for NaN and infinity that JSON lacks."""

import json
import re
from typing import Any


def dumps(value: Any, **options: Any) -> str:
    """Writes null for a number that is not finite, and text for a value that has no JSON type."""
    plain = json.loads(json.dumps(value, default=str), parse_constant=lambda _: None)
    return json.dumps(plain, **options)


def one_line(value: Any) -> str:
    """Returns readable JSON in which no character counts as a line break."""
    written = (json.dumps if isinstance(value, str) else dumps)(value, ensure_ascii=False)
    return re.sub("[\x85\u2028\u2029]", lambda match: f"\\u{ord(match[0]):04x}", written)
