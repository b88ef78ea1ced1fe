"""Makes and fills the rows of a KV cache without touching the cells that attention will not read.

The system gives a page memory only once it is touched, so unused room costs nothing.
"""

from mtf_model.backends.xla.kernels.ffi import (
    argument,
    entry_point,
    in_parallel,
    kernel,
    result,
    result_count,
)
from mtf_model.backends.xla.kernels.intrinsics import (
    Pointer,
    bytes_at,
    clear,
    compiled,
    copy,
    ints_at,
    local,
)
from mtf_model.backends.xla.kernels.processor import LANES

_MAX_RANK = 64


@kernel
def unset(frame: int) -> None:
    """Returns an array as it was allocated."""


@compiled
def _values_after(sizes: Pointer, axis: int, rank: int) -> int:
    """Returns the number of values in one index of an axis."""
    count = 1
    for each in range(axis + 1, rank):
        count *= sizes[each]
    return count


@compiled
def _copy_row(
    to: Pointer,
    sizes: Pointer,
    source: Pointer,
    given: Pointer,
    rank: int,
    itemsize: int,
    keys: int,
) -> None:
    """Copies what two rows have in common. `sizes` and `given` are their arrays' shapes.

    Along the last axis but one, it copies at most so many `keys`, unless that is negative.
    """
    common = local(0, _MAX_RANK)
    for axis in range(rank):
        common[axis] = min(sizes[axis], given[axis])
        if axis == rank - 2 and keys >= 0:
            common[axis] = min(common[axis], keys)
    last = rank - 1
    while last and sizes[last] == given[last] == common[last]:
        last -= 1
    # Along the last axis that differs, and all after it, the common values lie in one run.
    run = _values_after(sizes, last, rank) * (common[last] if last else 1)
    runs = 1
    for axis in range(1, last):
        runs *= common[axis]
    for number in range(runs):
        here, there = to, source
        for axis in range(last - 1, 0, -1):
            number, index = divmod(number, common[axis])
            here += index * _values_after(sizes, axis, rank) * itemsize
            there += index * _values_after(given, axis, rank) * itemsize
        copy(here, there, run * itemsize)


@entry_point
def _copy_arrays(frame: int, first: int, end: int) -> int:
    settings = ints_at(argument(frame, 1)[0])
    for n in range(first, end):
        (source, given, _), (array, sizes, rank) = argument(frame, 2 + n), result(frame, n)
        clears, itemsize = settings[2 * n], settings[2 * n + 1]
        move, length = ints_at(argument(frame, 0)[0]), _values_after(sizes, 0, rank) * itemsize
        while move[0] >= 0:
            to = bytes_at(array) + move[1] * length
            if clears:
                clear(to, length)
            row = bytes_at(source) + move[0] * _values_after(given, 0, rank) * itemsize
            _copy_row(to, sizes, row, given, rank, itemsize, -1 if clears else move[2])
            move += 3
    return 0


@kernel
def copy_rows(frame: int) -> None:
    """Copies rows of some sources into arrays, whose buffers are the results'.

    The first argument has the moves: a source's row, its new place, and its keys in use or -1 for
    all. A move from row -1 ends them. The second has, for each array, whether to clear its row
    first and copy all of it, and a value's bytes. Then come the sources, and the arrays.
    """
    values = 0
    for n in range(result_count(frame)):
        _, sizes, rank = argument(frame, 2 + n)
        values += _values_after(sizes, 0, rank)
    in_parallel(frame, _copy_arrays(), result_count(frame), values // LANES)
