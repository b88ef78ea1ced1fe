"""JSON that any parser reads. Python's own has words for NaN and infinity that JSON lacks."""

import json
from typing import Any


def dumps(value: Any, **options: Any) -> str:
    """Writes null for a number that is not finite, and text for a value that has no JSON type."""
    plain = json.loads(json.dumps(value, default=str), parse_constant=lambda _: None)
    return json.dumps(plain, **options)
