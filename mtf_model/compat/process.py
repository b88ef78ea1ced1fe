"""Changes to the whole process, which are made only when they are asked for.

As a library, this package leaves the allocator, the garbage collector, other libraries' imports,
the environment and standard error as they are. A script may opt in to tuning the first three. The
`mtf-model` command owns its process, and changes all five.
"""

import atexit
import contextlib
import gc
from collections.abc import Iterator

from mtf_model.compat import deferred

# Python's default is 700 or 2,000, at which building a graph spends much of its time collecting.
_ALLOCATIONS_BETWEEN_COLLECTIONS = 50_000
_USUAL_THRESHOLDS = gc.get_threshold()

_is_tuned = False
_is_ours = False


def tune_process() -> None:
    """Tunes the process's allocator, garbage collector and imports for speed, as the command does.

    From now on, glibc keeps freed memory while a model trains on one CPU device, which saves page
    faults in every step. The garbage collector runs less often, and is paused while a graph is
    built. If TensorFlow, Mesh TensorFlow and t5 are not loaded yet, they will import SciPy and
    other slow libraries only on first use. This affects the whole process, and cannot be undone.
    """
    global _is_tuned
    if not _is_tuned:
        _is_tuned = True
        gc.set_threshold(_ALLOCATIONS_BETWEEN_COLLECTIONS)
        deferred.install()
        atexit.register(gc.freeze)


def take_over() -> None:
    """Tunes a process that runs only our command, and lets `quiet` redirect its standard error."""
    global _is_ours
    _is_ours = True
    tune_process()


def settle_for_serving() -> None:
    """Restores the usual rate of garbage collection in the command, for objects made from now on.

    A server needs it: a failed request leaves a reference cycle that holds the request's body.
    """
    if _is_ours:
        gc.collect()
        gc.freeze()
        gc.set_threshold(*_USUAL_THRESHOLDS)


def is_tuned() -> bool:
    return _is_tuned


def is_ours() -> bool:
    """Whether the process runs only the `mtf-model` command."""
    return _is_ours


@contextlib.contextmanager
def without_collecting() -> Iterator[None]:
    """Pauses a tuned process's collector, which would walk a growing graph again and again."""
    pauses = _is_tuned and gc.isenabled()
    if pauses:
        gc.disable()
    try:
        yield
    finally:
        if pauses:
            gc.enable()


@contextlib.contextmanager
def importing() -> Iterator[None]:
    """Pauses the collector for an import. The command also exempts its objects from later runs.

    TensorFlow and JAX create about a million objects that live as long as the process.
    """
    with without_collecting():
        yield
        if _is_ours:
            gc.freeze()
