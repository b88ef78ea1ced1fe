"""Rows times a weight that was packed once, in float32 or int8.

Both are treated as 32-bit words: a float, or four int8s of one row or column. The weight is cut
into panels of PANEL columns, [panels, depth + 2, PANEL]. A panel ends with each column's scale
and the sum of its int8s. A sum is taken in order, so no row's result depends on the others.

Only the rows that are live are multiplied. The others are padding, and their results are 0.
"""

from typing import NamedTuple

import numpy as np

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
    Vector,
    add_products,
    as_floats,
    as_ints,
    bytes_at,
    clear,
    compiled,
    copy,
    floats_at,
    inlined,
    ints_at,
    load,
    local,
    multiply_add,
    prefetch,
    spread,
    store,
    to_floats,
    where,
)
from mtf_model.backends.xla.kernels.processor import (
    LANES,
    ROW_OFFSET,
    SUMS_PAIRS_IN_INT16,
    TILE_ROWS,
    TILE_VECTORS,
)

PANEL, _TILE = TILE_VECTORS * LANES, TILE_ROWS * TILE_VECTORS
# A slab of a panel's words, and a block of rows, stay in the L2 cache while they are multiplied.
_SLAB, _BLOCK = 512, 44 * TILE_ROWS
# Reading a weight from memory takes as long as multiplying about so many rows by it.
_ROWS_TO_READ = 12
# Adding this to a small float rounds it to an integer, which is then the sum's low bits.
ROUNDER = np.float32(1.5 * 2**23)
_ROUNDER_BITS, _MAGNITUDE = ROUNDER.view(np.int32), np.int32(2**31 - 1)
_ZERO, _LARGEST, _TINY = np.int32(0), np.float32(127), np.float32(1e-30)


class _Tile(NamedTuple):
    """Some rows times one panel, over the words from `begin` to `end` of all `depth`.

    `places` has the rows' numbers, and `out_places` those of their results.
    """

    rows: Pointer
    places: Pointer
    row_stride: int
    panel: Pointer
    begin: int
    end: int
    depth: int
    out: Pointer
    out_places: Pointer
    out_stride: int
    ahead: Pointer  # A share of the next slab, which this tile fetches from memory.
    ahead_step: int


@inlined
def _multiply_tile(tile: _Tile, rows: int, is_int8: bool) -> None:
    """Between slabs, the sums wait in the output."""
    sums, ahead = local(spread(_ZERO), _TILE), tile.ahead
    xs, outs = local(tile.rows, TILE_ROWS), local(tile.out, TILE_ROWS)
    for r in range(rows):
        xs[r] = tile.rows + tile.places[r] * tile.row_stride
        outs[r] = tile.out + tile.out_places[r] * tile.out_stride
        for v in range(TILE_VECTORS):
            out = outs[r] + v * LANES
            prefetch(out)
            if tile.begin:
                sums[r * TILE_VECTORS + v] = load(out)
    for k in range(tile.begin, tile.end):
        prefetch(ahead)
        prefetch(ahead + (tile.ahead_step >> 1))
        ahead += tile.ahead_step
        for r in range(rows):
            x = spread(xs[r][k])
            for v in range(TILE_VECTORS):
                weights, n = load(tile.panel + (k * PANEL + v * LANES)), r * TILE_VECTORS + v
                if is_int8:
                    sums[n] = add_products(sums[n], x, weights)
                else:
                    total = multiply_add(as_floats(x), as_floats(weights), as_floats(sums[n]))
                    sums[n] = as_ints(total)
    for r in range(rows):
        for v in range(TILE_VECTORS):
            done = sums[r * TILE_VECTORS + v]
            if is_int8 and tile.end == tile.depth:
                tail = tile.panel + (tile.depth * PANEL + v * LANES)
                whole = to_floats(done - load(tail + PANEL) * ROW_OFFSET)
                scale = as_floats(xs[r][tile.depth])
                done = as_ints(whole * scale * as_floats(load(tail)))
            store(outs[r] + v * LANES, done)


@inlined
def _any_tile(tile: _Tile, rows: int, is_int8: bool) -> None:
    """The sums stay in registers only if their number is a constant."""
    if rows == 1:
        _multiply_tile(tile, 1, is_int8)
    elif rows == 2:
        _multiply_tile(tile, 2, is_int8)
    elif rows == 3:
        _multiply_tile(tile, 3, is_int8)
    elif rows == 4:
        _multiply_tile(tile, 4, is_int8)
    elif rows == 5:
        _multiply_tile(tile, 5, is_int8)
    else:
        _multiply_tile(tile, TILE_ROWS, is_int8)


@inlined
def _live_rows(frame: int) -> tuple[int, Pointer]:
    """Returns how many rows are live, and their numbers."""
    found = ints_at(result(frame, 1)[0])
    return int(found[0]), found + 1


@entry_point
def _multiply(frame: int, first: int, end: int) -> int:
    """An item is one block of rows times one panel."""
    is_int8 = result_count(frame) > 2
    rows, row_sizes, _ = result(frame, 2) if is_int8 else argument(frame, 0)
    (panels, sizes, _), (out, out_sizes, rank) = argument(frame, 1), result(frame, 0)
    depth, stride, outputs = sizes[1] - 2, row_sizes[1], out_sizes[rank - 1]
    spare, in_order = ints_at(local(spread(_ZERO), _TILE)), local(_ZERO, TILE_ROWS)
    for r in range(TILE_ROWS):
        in_order[r] = r
    live, places = _live_rows(frame)
    for item in range(first, end):
        top, number = item // sizes[0] * _BLOCK, item % sizes[0]
        count, columns = min(_BLOCK, live - top), min(PANEL, outputs - number * PANEL)
        panel, tiles = ints_at(panels) + number * (depth + 2) * PANEL, (count - 1) // TILE_ROWS + 1
        width = outputs if columns == PANEL else PANEL
        step, begin = (4 * PANEL - 1) // tiles + 1, 0
        while begin < depth:
            # A last panel that is not full has no place for its sums, so it is taken in one slab.
            stop = min(begin + _SLAB, depth) if columns == PANEL else depth
            ahead, row = bytes_at(panel + stop * PANEL), top
            for n in range(tiles):
                height = top + count * (n + 1) // tiles - row
                x, own, place = ints_at(rows), places + row, ints_at(out) + number * PANEL
                to, at = (place, own) if columns == PANEL else (spare, in_order)
                tile = _Tile(x, own, stride, panel, begin, stop, depth, to, at, width, ahead, step)
                if is_int8:
                    _any_tile(tile, height, True)
                else:
                    _any_tile(tile, height, False)
                for r in range(height if columns < PANEL else 0):
                    copy(place + own[r] * outputs, spare + r * PANEL, 4 * columns)
                ahead, row = ahead + step * (stop - begin), row + height
            begin = stop
    return 0


@entry_point
def _quantize(frame: int, first: int, end: int) -> int:
    """Scales each row so that its largest value is 127, and rounds it. Its scale follows it."""
    (given, sizes, _), (rounded, rounded_sizes, _) = argument(frame, 0), result(frame, 2)
    inputs, stride, places = sizes[1], rounded_sizes[1], _live_rows(frame)[1]
    for number in range(first, end):
        row = places[number]
        x, words = floats_at(given) + row * inputs, ints_at(rounded) + row * stride
        most = as_ints(_TINY)
        for n in range(inputs):  # Magnitudes sort as their bits do, which puts a NaN above all.
            most = max(most, np.int32(as_ints(x[n]) & _MAGNITUDE))
        factor = _LARGEST / as_floats(most)
        words[stride - 3], words[stride - 2] = 0, as_ints(as_floats(most) / _LARGEST)
        for n in range(inputs):
            bytes_at(words)[n] = as_ints(x[n] * factor + ROUNDER) + ROW_OFFSET
    return 0


@kernel
def product(frame: int) -> None:
    """From rows, panels and whether each row is live, to their product.

    A second result is for `_live_rows`. In int8, a third holds the rounded rows.
    """
    rows, panels = argument(frame, 0)[1], argument(frame, 1)[1]
    is_live, found = bytes_at(argument(frame, 2)[0]), ints_at(result(frame, 1)[0])
    (out, out_sizes, rank), live = result(frame, 0), 0
    for row in range(rows[0]):
        if is_live[row]:
            live += 1
            found[live] = row
        else:
            clear(floats_at(out) + row * out_sizes[rank - 1], 4 * out_sizes[rank - 1])
    found[0] = live
    if result_count(frame) > 2:
        in_parallel(frame, _quantize(), live, 4 * live * rows[1] // LANES)
    operations = (live + _ROWS_TO_READ) * panels[1] * panels[0] * TILE_VECTORS
    in_parallel(frame, _multiply(), ((live - 1) // _BLOCK + 1) * panels[0], operations)


@inlined
def _absmax(most: Vector, values: Vector) -> Vector:
    """Returns the larger of `most` and abs(values) in each lane, as a float's bits like `most`."""
    magnitude = as_ints(values) & _MAGNITUDE
    return where(most < magnitude, magnitude, most)


@compiled
def _round_vector(values: Pointer, inputs: int, words: Pointer) -> None:
    """Rounds LANES columns of a panel of floats, so that each one's largest value is 127.

    With SUMS_PAIRS_IN_INT16, the sum of two neighbours counts as a value too.
    """
    most, total = spread(_ZERO), spread(_ZERO)
    for k in range(inputs):
        most = _absmax(most, load(values + k * PANEL))
        if SUMS_PAIRS_IN_INT16 and k % 2:
            most = _absmax(most, load(values + k * PANEL) + load(values + (k - 1) * PANEL))
    scale = as_floats(most) / _LARGEST
    divisor = where(as_floats(spread(_ZERO)) < scale, scale, spread(_LARGEST))
    for k in range(inputs):
        rounded = as_ints(load(values + k * PANEL) / divisor + ROUNDER) - _ROUNDER_BITS
        total += rounded
        word = words + k // 4 * PANEL
        store(word, load(word) + ((rounded & 0xFF) << k % 4 * 8))
    tail = words + (inputs + 3) // 4 * PANEL
    store(tail, as_ints(scale))
    store(tail + PANEL, total)


@entry_point
def pack(
    matrix: int, outputs: int, inputs: int, down: int, across: int, panels: int, staging: int
) -> int:
    """Packs [outputs, inputs], whose strides are `down` and `across`, into `panels` of zeros.

    To round it to int8, give `staging`, which is [inputs, PANEL] of zeros.
    """
    depth = (inputs + 3) // 4 if staging else inputs
    # Rows that are far apart evict each other from the cache, so only a few are read at a time.
    together = PANEL if down == 1 else 8
    for first in range(0, outputs, PANEL):
        panel = ints_at(panels) + first * (depth + 2)
        values = floats_at(staging) if staging else floats_at(panel)
        left, columns = 0, min(PANEL, outputs - first)
        while left < columns:
            for k in range(inputs):
                source = floats_at(matrix) + (first * down + k * across)
                for n in range(left, min(left + together, columns)):
                    values[k * PANEL + n] = source[n * down]
            left += together
        for v in range(TILE_VECTORS if staging else 0):
            _round_vector(values + v * LANES, inputs, panel + v * LANES)
    return 0


@entry_point
def panel_columns() -> int:
    return PANEL
