"""Patches another library temporarily."""

import contextlib
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def replaced(holder: Any, name: str, replacement: Any) -> Iterator[None]:
    """Replaces an attribute for the length of the context."""
    # `getattr` alone would unwrap a class's static method.
    original = getattr(holder, "__dict__", {}).get(name, getattr(holder, name))
    setattr(holder, name, replacement)
    try:
        yield
    finally:
        setattr(holder, name, original)
