"""Reductions of each row of a float32 matrix: its sum, its largest values, and its log-sum-exp.

XLA adds up a row in an order that depends on the number of rows. Here it never does.
"""

import math
from collections.abc import Callable

import numpy as np

from mtf_model.backends.xla.kernels.ffi import argument, entry_point, in_parallel, kernel, result
from mtf_model.backends.xla.kernels.intrinsics import (
    Pointer,
    Vector,
    as_floats,
    as_ints,
    compiled,
    floats_at,
    inlined,
    ints_at,
    is_any,
    lane_max,
    lane_sum,
    load,
    multiply_add,
    spread,
    where,
)
from mtf_model.backends.xla.kernels.processor import LANES
from mtf_model.backends.xla.kernels.product import ROUNDER

ZERO, LOWEST = np.float32(0), np.float32(-np.inf)


def _for_each_row(function: Callable[[int, int, Pointer, int], None]) -> None:
    """Makes a kernel of `function(frame, row's number, its values, their count)`."""
    reduce = compiled(function)

    def some_rows(frame: int, first: int, end: int) -> int:
        values, sizes, _ = argument(frame, 0)
        for row in range(first, end):
            reduce(frame, row, floats_at(values) + row * sizes[1], sizes[1])
        return 0

    work = entry_point(some_rows, f"{function.__name__}_of_some_rows")

    def all_rows(frame: int) -> None:
        sizes = argument(frame, 0)[1]
        in_parallel(frame, work(), sizes[0], 4 * sizes[0] * sizes[1] // LANES)

    kernel(all_rows, function.__name__)


@inlined
def exponential(x: Vector) -> Vector:
    """Returns exp(x) for x <= 0, to float32's precision, and 0 well before a subnormal number."""
    shifted = multiply_add(x, spread(np.float32(1.44269504)), spread(ROUNDER))
    n = shifted - ROUNDER
    # This takes away n * log(2) in two parts, of which the first is exact.
    rest = multiply_add(n, spread(np.float32(-0.693359375)), x)
    rest = multiply_add(n, spread(np.float32(2.12194440e-4)), rest)
    series, factorial = spread(np.float32(1 / 5040)), 5040
    for power in range(7, 0, -1):
        factorial //= power
        series = multiply_add(series, rest, spread(np.float32(1 / factorial)))
    return where(x < -60, spread(ZERO), series * as_floats((as_ints(shifted) + 127) << 23))


@_for_each_row
def row_sums(frame: int, row: int, x: Pointer, count: int) -> None:
    whole, sums = count - count % LANES, spread(ZERO)
    for n in range(0, whole, LANES):
        sums += load(x + n)
    total = lane_sum(sums)
    for n in range(whole, count):
        total += x[n]
    floats_at(result(frame, 0)[0])[row] = total


@_for_each_row
def log_sum_exp(frame: int, row: int, x: Pointer, count: int) -> None:
    """A row has at least LANES values."""
    whole, most, sums = count - count % LANES, load(x + (count - LANES)), spread(ZERO)
    for n in range(0, whole, LANES):
        most = where(most < load(x + n), load(x + n), most)
    largest = lane_max(most)
    for n in range(0, whole, LANES):
        sums += exponential(load(x + n) - largest)
    total = lane_sum(sums)
    for n in range(whole, count):
        total += lane_max(exponential(spread(x[n] - largest)))
    floats_at(result(frame, 0)[0])[row] = largest + math.log(total)


@inlined
def _insert(values: Pointer, ids: Pointer, last: int, value: float, number: int) -> None:
    """Replaces the last of some falling values, and keeps them in order. Of equals, it is last."""
    while last and values[last - 1] < value:
        values[last], ids[last] = values[last - 1], ids[last - 1]
        last -= 1
    values[last], ids[last] = value, number


@_for_each_row
def top_k(frame: int, row: int, x: Pointer, count: int) -> None:
    """The results are the k largest values, in falling order, and their indices."""
    k = result(frame, 0)[1][1]
    values, ids = floats_at(result(frame, 0)[0]) + row * k, ints_at(result(frame, 1)[0]) + row * k
    for n in range(k):
        _insert(values, ids, n, x[n], n)
    for first in range(k, count, LANES):
        if first + LANES > count or is_any(spread(values[k - 1]) < load(x + first)):
            for n in range(first, min(first + LANES, count)):
                if values[k - 1] < x[n]:
                    _insert(values, ids, k - 1, x[n], n)
