"""What a kernel needs of XLA's foreign function interface: its buffers, and its threads.

XLA passes a kernel the address of a call frame. Its structures, which jaxlib's `c_api.h` declares,
are read here as arrays of 64-bit fields.
"""

import importlib.resources
import re
from collections.abc import Callable
from typing import Any

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils

from mtf_model.backends.xla.kernels.intrinsics import (
    Pointer,
    address_of,
    atomic_add,
    atomic_read,
    call,
    compiled,
    inlined,
    instruction,
    ints_at,
    local,
    longs_at,
    pause,
)

_HEADER = (importlib.resources.files("jaxlib") / "include/xla/ffi/api/c_api.h").read_text()
_MAJOR, _MINOR = map(int, re.findall(r"#define XLA_FFI_API_M(?:AJ|IN)OR (\d+)", _HEADER))
# In XLA's table of functions, six other fields come first.
_FUNCTIONS = [*[""] * 6, *re.findall(r"STRUCT_FIELD\(XLA_FFI_(\w+)\)", _HEADER)]
_DESTROY_ERROR, _SCHEDULE, _COUNT_THREADS = map(
    _FUNCTIONS.index, ("Error_Destroy", "ThreadPool_Schedule", "ThreadPool_NumThreads")
)
# The fields of a call frame, of a buffer, and of an extension.
_EXTENSION, _API, _CONTEXT, _ARGUMENTS, _RESULT_COUNT, _RESULTS = 1, 2, 3, 9, 12, 14
_DATA, _RANK, _SIZES = 3, 4, 5
_KIND, _METADATA, _ASKS_FOR_METADATA = 1, 3, 1
# The fields of the work that threads share, which is ours.
_WORK, _FRAME, _COUNT, _PIECES, _TAKEN, _DONE, _USERS, _SHARED_FIELDS = range(8)
# Waking a thread costs about as much as this many vector operations.
_WORTH_A_THREAD, _PIECES_FOR_A_THREAD, _SPINS_BEFORE_YIELDING = 30_000, 4, 2000

_malloc = types.ExternalFunction("malloc", types.int64(types.int64))
_free = types.ExternalFunction("free", types.void(types.int64))
_sched_yield = types.ExternalFunction("sched_yield", types.int32())

ENTRY_POINTS: dict[str, Any] = {}


def entry_point(function: Callable[..., int], name: str = "") -> Any:
    """Compiles a function of integers so that other code can call it, by its name.

    For use in kernels, it returns a function that gives that entry point's address.
    """
    count, long = function.__code__.co_argcount, ir.IntType(64)
    entry = numba.cfunc(types.int64(*[types.int64] * count), error_model="numpy")(function)
    ENTRY_POINTS[name or function.__name__] = entry

    def address(builder: Any) -> Any:
        kind = ir.FunctionType(long, [long] * count)
        declared = cgutils.get_or_insert_function(builder.module, kind, entry.native_name)
        return builder.ptrtoint(declared, long)

    return instruction(types.int64)(address)


def kernel(function: Callable[[int], None], name: str = "") -> None:
    """Makes a function of a call frame into a kernel that XLA can call."""
    run = compiled(function)

    def handler(frame: int) -> int:
        if not _answers_a_query(frame):
            run(frame)
        return 0

    entry_point(handler, name or function.__name__)


@compiled
def _answers_a_query(frame: int) -> bool:
    """XLA first calls a kernel only to ask what version of the interface it was compiled with."""
    extension = longs_at(frame)[_EXTENSION]
    if not extension or ints_at(longs_at(extension) + _KIND)[0] != _ASKS_FOR_METADATA:
        return False
    version = longs_at(longs_at(extension)[_METADATA]) + 1
    numbers = ints_at(version + 2)
    version[0], version[1] = 24, 0  # Its size in bytes, and no extension.
    numbers[0], numbers[1], numbers[2] = _MAJOR, _MINOR, 0  # The last is the kernel's traits.
    return True


@inlined
def argument(frame: int, number: int) -> tuple[int, Pointer, int]:
    """Returns an argument's address, the sizes of its axes, and their number."""
    buffer = longs_at(longs_at(longs_at(frame)[_ARGUMENTS])[number])
    return buffer[_DATA], longs_at(buffer[_SIZES]), buffer[_RANK]


@inlined
def result(frame: int, number: int) -> tuple[int, Pointer, int]:
    """Returns the same of a result, whose memory XLA has allocated."""
    buffer = longs_at(longs_at(longs_at(frame)[_RESULTS])[number])
    return buffer[_DATA], longs_at(buffer[_SIZES]), buffer[_RANK]


@inlined
def result_count(frame: int) -> int:
    return longs_at(frame)[_RESULT_COUNT]


@instruction(types.CPointer(types.int64))
def _side_by_side(builder: Any) -> Any:
    """Points to the number of programs that run at once, and so share the cores."""
    variable = cgutils.add_global_variable(builder.module, ir.IntType(64), "programs_side_by_side")
    variable.initializer, variable.linkage = ir.IntType(64)(0), "weak"
    return variable


@entry_point
def set_side_by_side(programs: int) -> int:
    _side_by_side()[0] = programs
    return 0


@compiled
def _asks_xla(frame: int, function: int, count: int, first: int, second: int) -> bool:
    """Calls a function of XLA's with the context and `count` more fields. Returns if it worked."""
    api, fields = longs_at(longs_at(frame)[_API]), local(0, 5)
    fields[0], fields[2] = 8 * (3 + count), longs_at(frame)[_CONTEXT]
    fields[3], fields[4] = first, second
    error = call(api[function], fields)
    if error:
        fields[0], fields[2] = 8 * 3, error
        call(api[_DESTROY_ERROR], fields)
    return error == 0


@compiled
def _take_pieces(shared: Pointer) -> None:
    count, pieces, piece = shared[_COUNT], shared[_PIECES], atomic_add(shared + _TAKEN, 1)
    while piece < pieces:
        call(shared[_WORK], shared[_FRAME], count * piece // pieces, count * (piece + 1) // pieces)
        atomic_add(shared + _DONE, 1)
        piece = atomic_add(shared + _TAKEN, 1)


@compiled
def _release(shared: Pointer) -> None:
    """A helper may wake after the kernel has returned, so the last user frees what they share."""
    if atomic_add(shared + _USERS, -1) == 1:
        _free(address_of(shared))


@entry_point
def _help(shared: int) -> int:
    _take_pieces(longs_at(shared))
    _release(longs_at(shared))
    return 0


@compiled
def in_parallel(frame: int, work: int, count: int, operations: int) -> None:
    """Has the entry point `work(frame, first, end)` do `count` items, on XLA's threads.

    This thread takes part, so it never waits for another to be free.
    """
    found = local(1, 1)
    _asks_xla(frame, _COUNT_THREADS, 1, address_of(found), 0)
    threads = min(found[0] // max(_side_by_side()[0], 1), operations // _WORTH_A_THREAD, count)
    address = _malloc(8 * _SHARED_FIELDS) if threads > 1 else 0
    if not address:
        call(work, frame, 0, count)
        return
    shared, pieces = longs_at(address), min(count, threads * _PIECES_FOR_A_THREAD)
    shared[_WORK], shared[_FRAME], shared[_COUNT], shared[_PIECES] = work, frame, count, pieces
    shared[_TAKEN], shared[_DONE], shared[_USERS] = 0, 0, threads
    for _ in range(threads - 1):
        if not _asks_xla(frame, _SCHEDULE, 2, _help(), address):
            atomic_add(shared + _USERS, -1)
    _take_pieces(shared)
    spins = 0
    while atomic_read(shared + _DONE) < pieces:
        spins += 1
        pause()
        if spins > _SPINS_BEFORE_YIELDING:
            _sched_yield()
    _release(shared)
