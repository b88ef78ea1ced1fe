"""Records which changes to the whole process have been asked for.

As a library, this package leaves the allocator, the garbage collector and standard error as they
are. A script may opt in to the first two. The `mtf-model` command owns its process, and takes all.
"""

import atexit
import gc

# Python's default is 700 or 2,000, at which building a graph spends much of its time collecting.
_ALLOCATIONS_BETWEEN_COLLECTIONS = 50_000

_is_tuned = False
_is_ours = False


def tune_process() -> None:
    """Tunes the process's memory allocator and garbage collector for speed, as the command does.

    From now on, glibc keeps freed memory while a model trains on one CPU device, which saves page
    faults in every step. The garbage collector runs less often, and is paused while a graph is
    built. Both affect all code in the process, and this cannot be undone.
    """
    global _is_tuned
    if not _is_tuned:
        _is_tuned = True
        gc.set_threshold(_ALLOCATIONS_BETWEEN_COLLECTIONS)
        atexit.register(gc.freeze)


def take_over() -> None:
    """Tunes a process that runs only our command, and lets `quiet` redirect its standard error."""
    global _is_ours
    _is_ours = True
    tune_process()


def is_tuned() -> bool:
    return _is_tuned


def is_ours() -> bool:
    return _is_ours
