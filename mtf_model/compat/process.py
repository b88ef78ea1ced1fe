"""The process: the cores that it may use, and the tuning that is done only on request.

As a library, this package leaves the allocator, the garbage collector, other libraries' imports,
the environment and standard error as they are. A script may opt in to tuning the first three. The
`mtf-model` command owns its process, and changes all five.

On a CPU, XLA allocates one large scratch block for each step and frees it afterwards. By default
glibc serves such a block with `mmap` and returns it with `munmap`, so every step page-faults on all
of it again. That takes about a sixth of a T5-Small step. Here `mallopt` turns off both `mmap` and
trimming while training runs, so the block stays in the heap.

This helps only a step that runs in the main thread. The arenas of other threads are too small for
such a block.
"""

import atexit
import contextlib
import ctypes
import gc
import hashlib
import os
import platform
from collections.abc import Callable, Iterator

from mtf_model.compat import lazy_imports

# Python's default is 700 or 2,000, at which building a graph spends much of its time collecting.
_ALLOCATIONS_BETWEEN_COLLECTIONS = 50_000
_USUAL_THRESHOLDS = gc.get_threshold()

_is_tuned = False
_is_ours = False


def tune_process() -> None:
    """Tunes the process's allocator, garbage collector and imports for speed, as the command does.

    From now on, glibc keeps up to 1 GiB of freed memory, and all of it while a model trains on
    one CPU device, which saves page faults in every step. The garbage collector runs less often,
    and is paused while a graph is built. If TensorFlow, Mesh TensorFlow and t5 are not loaded yet,
    they will import SciPy and other slow libraries only on first use. This affects the whole
    process, and cannot be undone.
    """
    global _is_tuned
    if not _is_tuned:
        _is_tuned = True
        _set_allocator(_USUAL)
        gc.set_threshold(_ALLOCATIONS_BETWEEN_COLLECTIONS)
        lazy_imports.install()
        atexit.register(gc.freeze)


def take_over() -> None:
    """Tunes a process that runs only our command, and lets `quiet` redirect its standard error."""
    global _is_ours
    _is_ours = True
    tune_process()


def settle_for_serving() -> None:
    """Has the command collect new objects at the usual rate, and keep little freed memory.

    A server needs it: a failed request leaves a reference cycle that holds the request's body.
    """
    if _is_ours:
        gc.collect()
        gc.freeze()
        gc.set_threshold(*_USUAL_THRESHOLDS)
        _set_allocator(_WHILE_SERVING)


def release_memory() -> None:
    """Has the command return its free memory to the system."""
    if _is_ours:
        gc.collect()
        _set_allocator({})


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


# The parameters of `mallopt`, as <malloc.h> numbers them.
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4
_WHILE_TRAINING = {_M_MMAP_MAX: 0, _M_TRIM_THRESHOLD: -1}
# The threshold for `mmap` is the largest that glibc allows. That for trimming lets a small model's
# KV cache and scratch blocks use the last call's pages.
_USUAL = {_M_MMAP_MAX: 65536, _M_MMAP_THRESHOLD: 2**25, _M_TRIM_THRESHOLD: 2**30}
_WHILE_SERVING = {_M_TRIM_THRESHOLD: 2**26}
_LARGE_GROWTH_BYTES = 2**26
# With this much padding, `malloc_trim` releases free pages inside the heap and none at its top.
_KEEP_THE_TOP = 2**40


@contextlib.contextmanager
def keeping_freed_memory(wanted: bool) -> Iterator[Callable[[], None]]:
    """Keeps freed memory in the heap within the context. Yields a function to call after each step.

    It does nothing unless it is `wanted`, `tune_process` has been called, and the libc is glibc.
    """
    if not wanted or not is_tuned() or platform.libc_ver()[0] != "glibc":
        yield lambda: None
        return
    libc = ctypes.CDLL(None)
    libc.sbrk.restype, libc.sbrk.argtypes = ctypes.c_size_t, [ctypes.c_ssize_t]
    heap_end = libc.sbrk(0)

    def after_step() -> None:
        # If the heap grew a lot, the scratch block did not fit where the last one had been. That
        # place is then unused, so its pages are released.
        nonlocal heap_end
        if libc.sbrk(0) > heap_end + _LARGE_GROWTH_BYTES:
            libc.malloc_trim(ctypes.c_size_t(_KEEP_THE_TOP))
        heap_end = libc.sbrk(0)

    gc.collect()  # Frees the garbage from tracing, while its memory can still be returned.
    _set_allocator(_WHILE_TRAINING)
    try:
        yield after_step
    finally:
        _set_allocator(_USUAL)


def _set_allocator(parameters: dict[int, int]) -> None:
    """Sets some of glibc's parameters, and returns its free pages to the system."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        for parameter, value in parameters.items():
            libc.mallopt(parameter, value)
        libc.malloc_trim(0)


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def instruction_set() -> str:
    """Names the CPU's instruction set, since a home folder may be shared by unlike machines."""
    features = ""
    with contextlib.suppress(OSError), open("/proc/cpuinfo") as file:
        features = next((line for line in file if line.startswith(("flags", "Features"))), "")
    return f"{platform.machine()}-{hashlib.sha256(features.encode()).hexdigest()[:8]}"
