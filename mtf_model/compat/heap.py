"""Keeps glibc from giving a step's scratch memory back to the kernel, only to ask for it again.

XLA allocates that memory anew for each step on a CPU. A large block is mapped and unmapped every
time, and the page faults take about a sixth of T5-Small's step. This helps only the main thread,
since the others' heaps cannot hold such a block.
"""

import contextlib
import ctypes
import gc
import platform
from collections.abc import Callable, Iterator

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4
_KEEPING = {_MMAP_MAX: 0, _TRIM_THRESHOLD: -1}
# Once set, the thresholds no longer adapt, so they go back to the values that they adapt to.
_USUAL = {_MMAP_MAX: 65536, _MMAP_THRESHOLD: 2**25, _TRIM_THRESHOLD: 2**26}
_MUCH = 2**26
# As `malloc_trim`'s padding, it frees the pages of holes and leaves the top of the heap alone.
_UNLIMITED = 2**40


@contextlib.contextmanager
def keeping_freed_memory(wanted: bool) -> Iterator[Callable[[], None]]:
    """Yields a function to call after each step."""
    if not wanted or platform.libc_ver()[0] != "glibc":
        yield lambda: None
        return
    libc = ctypes.CDLL(None)
    libc.sbrk.restype, libc.sbrk.argtypes = ctypes.c_size_t, [ctypes.c_ssize_t]
    end = libc.sbrk(0)

    def change(options: dict[int, int]) -> None:
        for option, value in options.items():
            libc.mallopt(option, value)
        libc.malloc_trim(0)

    def after_step() -> None:
        # A step that grew the heap by much may have left a hole that the next block will not fit.
        nonlocal end
        if libc.sbrk(0) > end + _MUCH:
            libc.malloc_trim(ctypes.c_size_t(_UNLIMITED))
        end = libc.sbrk(0)

    gc.collect()  # What tracing left.
    change(_KEEPING)
    try:
        yield after_step
    finally:
        change(_USUAL)
