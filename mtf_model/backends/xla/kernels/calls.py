"""Calls the kernels from JAX, and packs weights as `product.py` reads them."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from mtf_model.backends.xla.kernels.library import library

# Attention's channels must be a multiple of the widest vector.
LANES = 16
# For the top k or the log-sum-exp of a shorter row, XLA's own kernels are quick enough.
SHORTEST_ROW = 1024
# The kernel takes queries in groups. With few heads, it needs more parts for threads to share.
_GROUP, _PARTS_OF_ATTENTION = 4, 24


def packed_shape(outputs: int, inputs: int, dtype: str, panel: int) -> tuple[int, int, int]:
    return -(-outputs // panel), -(-inputs * np.dtype(dtype).itemsize // 4) + 2, panel


def packed(matrix: np.ndarray, dtype: str) -> np.ndarray:
    """Packs [outputs, inputs] in float32, or rounds it to int8 with a scale for each output."""
    kernels, matrix = library(), matrix.astype(np.float32, copy=False)
    (outputs, inputs), strides = matrix.shape, [step // 4 for step in matrix.strides]
    panels = np.zeros(packed_shape(outputs, inputs, dtype, kernels.panel), np.int32)
    staging = np.zeros((inputs, kernels.panel), np.float32)
    buffers = (panels.ctypes.data, staging.ctypes.data if dtype == "int8" else 0)
    kernels.pack(matrix.ctypes.data, outputs, inputs, *strides, *buffers)
    return panels


def product(
    target: str, rows: Any, panels: Any, outputs: int, dtype: str, is_live: Any = None
) -> Any:
    """Returns float32 rows times a packed weight. In int8, each row is rounded on its own scale.

    A row whose `is_live` is false costs almost nothing, and its result is 0.
    """
    results = [jax.ShapeDtypeStruct((*rows.shape[:-1], outputs), np.float32)]
    rows = rows.reshape(-1, rows.shape[-1])
    results += [jax.ShapeDtypeStruct((len(rows) + 1,), np.int32)]
    if dtype == "int8":
        results += [jax.ShapeDtypeStruct((len(rows), panels.shape[1]), np.int32)]
    is_live = np.ones(len(rows), bool) if is_live is None else is_live.ravel()
    return jax.ffi.ffi_call(target, results)(rows, panels, is_live)[0]


def attention(
    target: str, axes: Sequence[Sequence[int]], shape: Sequence[int], *arrays: Any
) -> Any:
    """Returns attention's output, in `shape`, for q, k, v, a bias and `kv_rows`.

    `axes` is the sizes of the five axes that `attention.py` names, and then the strides along them
    of each of the arrays and of the output.
    """
    (*sizes, keys), (q, _, v, *_) = axes[0], arrays
    layout = np.array([*np.ravel(axes), q.shape[-1], v.shape[-1], v.dtype.itemsize], np.int32)
    items, queries = math.prod(sizes[:2]), math.prod(sizes[2:])
    parts = items * min(-(-queries // _GROUP), -(-_PARTS_OF_ATTENTION // items))
    shapes = (shape, (parts, _GROUP, keys + LANES))
    results = [jax.ShapeDtypeStruct(each, np.float32) for each in shapes]
    return jax.ffi.ffi_call(target, results)(layout, *arrays)[0]


def unset(target: str, shape: tuple[int, ...], dtype: str) -> Any:
    """Returns an array that holds anything."""
    return jax.ffi.ffi_call(target, jax.ShapeDtypeStruct(shape, dtype))()


def copy_rows(
    target: str, clears: Sequence[bool], arrays: Sequence[Any], sources: Sequence[Any], moves: Any
) -> Any:
    """Returns the arrays, with rows of the sources in them. See `rows.py`."""
    results = [jax.ShapeDtypeStruct(array.shape, array.dtype) for array in arrays]
    aliases = {2 + len(arrays) + n: n for n in range(len(arrays))}
    call = jax.ffi.ffi_call(target, results, input_output_aliases=aliases)
    settings = np.transpose([clears, [array.dtype.itemsize for array in arrays]]).astype(np.int32)
    return call(moves, settings, *sources, *arrays)


def reduced(target: str, x: Any) -> Any:
    """Returns the sum or the log-sum-exp along the last axis of a float32 array."""
    rows = x.reshape(-1, x.shape[-1])
    return jax.ffi.ffi_call(target, jax.ShapeDtypeStruct(x.shape[:-1], np.float32))(rows)


def top_k(target: str, x: Any, k: int) -> tuple[Any, ...]:
    """Returns what `lax.top_k` does for a float32 array."""
    rows = x.reshape(-1, x.shape[-1])
    results = [jax.ShapeDtypeStruct((len(rows), k), dtype) for dtype in (np.float32, np.int32)]
    return tuple(each.reshape(*x.shape[:-1], k) for each in jax.ffi.ffi_call(target, results)(rows))
