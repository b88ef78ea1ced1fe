"""Pauses Python's garbage collector while many long-lived objects are created.

Importing TensorFlow and JAX creates about a million objects that live as long as the process, and
each full collection walks all of them. Nothing here has any effect before `tune_process`.
"""

import contextlib
import gc
from collections.abc import Iterator

from mtf_model.compat import process


@contextlib.contextmanager
def without_collecting() -> Iterator[None]:
    """Pauses the collector, which would otherwise walk a growing graph again and again."""
    pauses = process.is_tuned() and gc.isenabled()
    if pauses:
        gc.disable()
    try:
        yield
    finally:
        if pauses:
            gc.enable()


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """Pauses the collector for an import. The command also exempts its objects from later runs."""
    with without_collecting():
        yield
        if process.is_ours():
            gc.freeze()
