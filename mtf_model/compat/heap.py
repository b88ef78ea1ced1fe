"""Has glibc's allocator reuse a training step's scratch memory, in a process that is tuned.

On a CPU, XLA allocates one large scratch block for each step and frees it afterwards. By default
glibc serves such a block with `mmap` and returns it with `munmap`, so every step page-faults on all
of it again. That takes about a sixth of a T5-Small step. Here `mallopt` turns off both `mmap` and
trimming while training runs, so the block stays in the heap.

This helps only a step that runs in the main thread. The arenas of other threads are too small for
such a block.
"""

import contextlib
import ctypes
import gc
import platform
from collections.abc import Callable, Iterator

from mtf_model.compat import process

# The parameters of `mallopt`, as <malloc.h> numbers them.
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4
_WHILE_TRAINING = {_M_MMAP_MAX: 0, _M_TRIM_THRESHOLD: -1}
# glibc adjusts its thresholds by itself only until `mallopt` is first called. So afterwards they
# are set to the largest values that it would have reached.
_AFTER_TRAINING = {_M_MMAP_MAX: 65536, _M_MMAP_THRESHOLD: 2**25, _M_TRIM_THRESHOLD: 2**26}
_LARGE_GROWTH_BYTES = 2**26
# With this much padding, `malloc_trim` releases free pages inside the heap and none at its top.
_KEEP_THE_TOP = 2**40


@contextlib.contextmanager
def keeping_freed_memory(wanted: bool) -> Iterator[Callable[[], None]]:
    """Keeps freed memory in the heap within the context. Yields a function to call after each step.

    It does nothing unless it is `wanted`, `tune_process` has been called, and the libc is glibc.
    """
    if not wanted or not process.is_tuned() or platform.libc_ver()[0] != "glibc":
        yield lambda: None
        return
    libc = ctypes.CDLL(None)
    libc.sbrk.restype, libc.sbrk.argtypes = ctypes.c_size_t, [ctypes.c_ssize_t]
    heap_end = libc.sbrk(0)

    def set_parameters(parameters: dict[int, int]) -> None:
        for parameter, value in parameters.items():
            libc.mallopt(parameter, value)
        libc.malloc_trim(0)

    def after_step() -> None:
        # If the heap grew a lot, the scratch block did not fit where the last one had been. That
        # place is then unused, so its pages are released.
        nonlocal heap_end
        if libc.sbrk(0) > heap_end + _LARGE_GROWTH_BYTES:
            libc.malloc_trim(ctypes.c_size_t(_KEEP_THE_TOP))
        heap_end = libc.sbrk(0)

    gc.collect()  # Frees the garbage from tracing, while its memory can still be returned.
    set_parameters(_WHILE_TRAINING)
    try:
        yield after_step
    finally:
        set_parameters(_AFTER_TRAINING)
