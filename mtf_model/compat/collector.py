"""Keeps Python's garbage collector from searching what large libraries make as they load.

Importing TensorFlow and JAX makes about a million objects that live as long as the process. Each
full collection walks all of them: during the imports, after them, and several times at exit.
"""

import atexit
import contextlib
import gc
from collections.abc import Iterator

# Python's own is 700 or 2,000, at which building a graph spends much of its time collecting.
_ALLOCATIONS_BETWEEN_COLLECTIONS = 50_000

_owns_the_process = False


def take_over() -> None:
    """Tunes the collector for a process that is ours alone, which a library's may not be."""
    global _owns_the_process
    _owns_the_process = True
    gc.set_threshold(_ALLOCATIONS_BETWEEN_COLLECTIONS)
    atexit.register(gc.freeze)


@contextlib.contextmanager
def without_collecting() -> Iterator[None]:
    """Pauses the collector, which would search a growing graph of objects again and again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """Surrounds an import. In our own process, what it made is never searched afterwards either."""
    with without_collecting():
        yield
        if _owns_the_process:
            gc.freeze()
