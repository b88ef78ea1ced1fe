"""Checks for seqio's classes without importing seqio, which is slow.

If seqio is not loaded, no value can be an instance of one of its classes.
"""

import sys
from collections.abc import Callable
from typing import Any, TypeVar

from mtf_model.compat import import_hook

_Class = TypeVar("_Class", bound=type)


def seqio_class(name: str) -> Any:
    """Returns one of seqio's public classes, or None if seqio is not loaded."""
    return getattr(sys.modules.get("seqio"), name, None)


def is_seqios(value: Any, class_name: str) -> bool:
    found: type | None = seqio_class(class_name)
    return found is not None and isinstance(value, found)


def counts_as(vocabulary_class: str) -> Callable[[_Class], _Class]:
    """Makes a class a virtual subclass of one of seqio's vocabularies, whenever seqio is loaded."""

    def decorate(ours: _Class) -> _Class:
        import_hook.after(
            "seqio.vocabularies", lambda module: getattr(module, vocabulary_class).register(ours)
        )
        return ours

    return decorate
