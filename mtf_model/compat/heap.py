"""Keeps glibc from giving a step's scratch memory back to the kernel, only to ask for it again.

XLA allocates that memory anew for each step on a CPU. A large block is mapped and unmapped every
time, and the page faults take about a sixth of T5-Small's step. This helps only the main thread,
since the others' heaps cannot hold such a block.
"""

import contextlib
import ctypes
import platform
from collections.abc import Iterator

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4
_KEEPING = {_MMAP_MAX: 0, _TRIM_THRESHOLD: -1}
# Once set, the thresholds no longer adapt, so they go back to the values that they adapt to.
_USUAL = {_MMAP_MAX: 65536, _MMAP_THRESHOLD: 2**25, _TRIM_THRESHOLD: 2**26}


@contextlib.contextmanager
def keeping_freed_memory() -> Iterator[None]:
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)

    def change(options: dict[int, int]) -> None:
        for option, value in options.items():
            libc.mallopt(option, value)
        libc.malloc_trim(0)

    change(_KEEPING)
    try:
        yield
    finally:
        change(_USUAL)
