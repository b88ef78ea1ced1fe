"""softmax(q . k + bias) . v in float32, which reads only from the first visible key to the last.

Queries that share keys, such as an input's beams, are taken _GROUP at a time. The channels of q,
k, v and the output are contiguous and a multiple of LANES, and the bias is contiguous by key.
Keys and values are float32 or bfloat16. A query's result does not depend on the other queries, or
on where its keys lie among hidden ones.
"""

from typing import NamedTuple

import numpy as np

from mtf_model.backends.xla.kernels.ffi import argument, entry_point, in_parallel, kernel, result
from mtf_model.backends.xla.kernels.intrinsics import (
    Pointer,
    Vector,
    bytes_at,
    compiled,
    copy,
    floats_at,
    inlined,
    ints_at,
    is_all,
    lane_max,
    lane_sum,
    load,
    load_bfloat16,
    local,
    multiply_add,
    pair_sums,
    prefetch,
    spread,
    store,
    where,
)
from mtf_model.backends.xla.kernels.processor import LANES
from mtf_model.backends.xla.kernels.reductions import LOWEST, ZERO, exponential

# The registers hold _GROUP by _CHUNK vectors of output.
_GROUP, _CHUNK = 4, 2 if LANES == 8 else 4
_SUMS = _GROUP * _CHUNK
# A mask adds -1e9, so a key with a bias below this has a weight of exactly 0.
_MASKED = np.float32(-1e8)
_ONE = np.float32(1)
# The layout has five numbers for each of these: the sizes of five axes, and then each array's
# strides along them. Then come the channels of a key and of a value, and a channel's bytes.
_SIZES, _Q, _K, _V, _BIAS, _OUT, _CHANNELS = range(0, 35, 5)
# Keys differ along the two outer axes, and are shared along the queries' own two.
_OUTER, _OWN, _KEY = 0, 2, 4


class _Group(NamedTuple):
    """Queries that share `length` keys. The first three fields have a pointer for each query.

    Meanwhile the next item's keys and values are fetched from memory.
    """

    q: Pointer
    out: Pointer
    scores: Pointer
    length: int
    k: Pointer
    k_stride: int
    k_channels: int
    v: Pointer
    v_stride: int
    v_channels: int
    next_k: Pointer
    next_v: Pointer


@inlined
def _channels(keys: Pointer, offset: int, itemsize: int) -> Vector:
    """Loads from keys or values, of which one has `itemsize` bytes."""
    place = keys + offset * itemsize
    return load_bfloat16(place) if itemsize == 2 else load(floats_at(place))


@inlined
def _visible(bias: Pointer, keys: int, first: int, end: int) -> tuple[int, int]:
    """Widens a range of keys until it has all that are visible."""
    low, high = 0, keys
    while high - LANES >= end and is_all(load(bias + (high - LANES)) < _MASKED):
        high -= LANES
    while high > end and bias[high - 1] < _MASKED:
        high -= 1
    first = min(first, high - 1)
    while low + LANES <= first and is_all(load(bias + low) < _MASKED):
        low += LANES
    return low, high


@inlined
def _score(group: _Group, rows: int, itemsize: int) -> None:
    """Takes LANES products of a query and a key at a time, so that one vector gets their sums."""
    keys, first, done = LANES // rows, 0, local(spread(ZERO), 1)
    while first < group.length:
        sums = local(spread(ZERO), LANES)
        for c in range(0, group.k_channels, LANES):
            for n in range(keys):
                key = min(first + n, group.length - 1)
                k = _channels(group.k, key * group.k_stride + c, itemsize)
                prefetch(group.next_k + (key * group.k_stride + c) * itemsize)
                for r in range(rows):
                    sums[r * keys + n] = multiply_add(k, load(group.q[r] + c), sums[r * keys + n])
        # This is a tree of sums, with each level stored after the one that it adds up.
        for n in range(LANES - 1):
            sums[n % LANES] = pair_sums(sums[2 * n % LANES], sums[(2 * n + 1) % LANES])
        done[0] = sums[LANES - 2]
        for r in range(rows):
            copy(group.scores[r] + first, floats_at(done) + r * keys, 4 * keys)
        first += keys


@compiled
def _weigh(scores: Pointer, bias: Pointer, count: int) -> float:
    """Turns scores into weights, and returns their sum."""
    for n in range(count):
        scores[n] += bias[n]
    most, total = spread(LOWEST), spread(ZERO)
    store(scores + count, most)
    for n in range(0, count, LANES):
        most = where(most < load(scores + n), load(scores + n), most)
    largest = lane_max(most)
    for n in range(0, count, LANES):
        weights = exponential(load(scores + n) - largest)
        store(scores + n, weights)
        total += weights
    return lane_sum(total)


@inlined
def _mix(group: _Group, totals: Pointer, c: int, rows: int, itemsize: int, vectors: int) -> None:
    """Writes some vectors of each row's output, from the channel `c` on."""
    sums = local(spread(ZERO), _SUMS)
    for key in range(group.length):
        for n in range(vectors):
            v = _channels(group.v, key * group.v_stride + c + n * LANES, itemsize)
            prefetch(group.next_v + (key * group.v_stride + c + n * LANES) * itemsize)
            for r in range(rows):
                weight = spread(group.scores[r][key])
                sums[r * _CHUNK + n] = multiply_add(weight, v, sums[r * _CHUNK + n])
    for r in range(rows):
        for n in range(vectors):
            store(group.out[r] + (c + n * LANES), sums[r * _CHUNK + n] * (_ONE / totals[r]))


@inlined
def _attend_group(group: _Group, biases: Pointer, first: int, rows: int, itemsize: int) -> None:
    _score(group, rows, itemsize)
    totals = local(ZERO, _GROUP)
    for r in range(rows):
        totals[r] = _weigh(group.scores[r], biases[r] + first, group.length)
    whole = group.v_channels - group.v_channels % (_CHUNK * LANES)
    for c in range(0, whole, _CHUNK * LANES):
        _mix(group, totals, c, rows, itemsize, _CHUNK)
    for c in range(whole, group.v_channels, LANES):
        _mix(group, totals, c, rows, itemsize, 1)


@inlined
def _offset(layout: Pointer, array: int, item: int, query: int) -> int:
    """Returns where in an array one query of one item lies."""
    outer, own, strides = layout[_SIZES + _OUTER + 1], layout[_SIZES + _OWN + 1], layout + array
    offset = item // outer * strides[_OUTER] + item % outer * strides[_OUTER + 1]
    return offset + query // own * strides[_OWN] + query % own * strides[_OWN + 1]


@entry_point
def _attend(frame: int, first_part: int, end_part: int) -> int:
    """An item is all the queries of one set of keys. Each of its parts has every nth group."""
    layout, out = ints_at(argument(frame, 0)[0]), floats_at(result(frame, 0)[0])
    q, bias = floats_at(argument(frame, 1)[0]), floats_at(argument(frame, 4)[0])
    k, v = bytes_at(argument(frame, 2)[0]), bytes_at(argument(frame, 3)[0])
    scratch, room = floats_at(result(frame, 1)[0]), result(frame, 1)[1][2]
    queries, keys = layout[_SIZES + _OWN] * layout[_SIZES + _OWN + 1], layout[_SIZES + _KEY]
    k_stride, v_stride, itemsize = layout[_K + _KEY], layout[_V + _KEY], layout[_CHANNELS + 2]
    qs, outs = local(q, _GROUP), local(out, _GROUP)
    biases, scores = local(bias, _GROUP), local(scratch, _GROUP)
    kv_rows, items = ints_at(argument(frame, 5)[0]), argument(frame, 5)[1][0]
    parts = result(frame, 1)[1][0] // items
    for part in range(first_part, end_part):
        item, top = part // parts, part % parts * _GROUP
        following = kv_rows[min(item + 1, items - 1)]
        while top < queries:
            first, end = keys, 1
            for r in range(1 if queries == 1 else _GROUP):
                query = min(top + r, queries - 1)  # The last one fills up a short group.
                qs[r] = q + _offset(layout, _Q, item, query)
                outs[r] = out + _offset(layout, _OUT, item, query)
                biases[r] = bias + _offset(layout, _BIAS, item, query)
                scores[r] = scratch + (first_part * _GROUP + r) * room
                low, end = _visible(biases[r], keys, first, end)
                first = min(first, low)
            group = _Group(
                qs,
                outs,
                scores,
                end - first,
                k + (_offset(layout, _K, kv_rows[item], 0) + first * k_stride) * itemsize,
                k_stride,
                layout[_CHANNELS],
                v + (_offset(layout, _V, kv_rows[item], 0) + first * v_stride) * itemsize,
                v_stride,
                layout[_CHANNELS + 1],
                k + _offset(layout, _K, following, 0) * itemsize,
                v + _offset(layout, _V, following, 0) * itemsize,
            )
            if queries == 1 and itemsize == 2:
                _attend_group(group, biases, first, 1, 2)
            elif queries == 1:
                _attend_group(group, biases, first, 1, 4)
            elif itemsize == 2:
                _attend_group(group, biases, first, _GROUP, 2)
            else:
                _attend_group(group, biases, first, _GROUP, 4)
            top += parts * _GROUP
    return 0


@kernel
def attention(frame: int) -> None:
    """From a layout, q, k, v, the bias and `kv_rows`, to the output and scratch [parts, 4, room].

    `kv_rows` has the item whose keys and values each item reads.
    """
    layout, parts = ints_at(argument(frame, 0)[0]), result(frame, 1)[1][0]
    items = layout[_SIZES + _OUTER] * layout[_SIZES + _OUTER + 1]
    queries = layout[_SIZES + _OWN] * layout[_SIZES + _OWN + 1]
    operations = items * (queries + 12) * layout[_SIZES + _KEY] * layout[_CHANNELS] // LANES
    in_parallel(frame, _attend(), parts, operations)
