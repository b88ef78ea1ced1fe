"""Tries each fused attention kernel against the plain loop, on the device, before it is used."""

import functools
from typing import Any

import jax
import numpy as np

from mtf_model.backends import hosts
from mtf_model.backends.xla.lowering import attention
from mtf_model.backends.xla.placement import Placement
from mtf_model.io.messages import log
from mtf_model.layers.flash import FlashAttention, FlashGradient, Tiling
from mtf_model.models.program import TracedGraph

# Relative to a result's norm. Rounding to 16 bits alone makes the two differ by under 1%.
_MAX_RELATIVE_ERROR = 0.03
_ROWS = (2, 2)
_NAMES = ("result", "queries' gradient", "keys' gradient", "values' gradient", "bias's gradient")


def may_fuse(traced: TracedGraph, placement: Placement) -> bool:
    """Returns whether a program has fused kernels, and they all work. Every host must ask."""
    operations = [operation for operation, _ in traced.operations]
    has_gradient = any(isinstance(operation, FlashGradient) for operation in operations)
    kernels = {
        operation.tiling: kernel
        for operation in operations
        if isinstance(operation, FlashAttention)
        and (kernel := attention.kernel_for(operation.tiling, placement.platform))
    }
    if not kernels or placement.is_simulated:
        return bool(kernels)

    def all_work() -> bool:
        device = next(iter(placement.everywhere.addressable_devices), None)
        return not device or all(_works(k, t, has_gradient, device) for t, k in kernels.items())

    return all(hosts.all_gather("kernels", all_work))


@functools.cache
def _works(kernel: str, tiling: Tiling, has_gradient: bool, device: Any) -> bool:
    try:
        fault = _difference(kernel, tiling, has_gradient, device)
    except Exception as error:  # A device or a library that is too old fails in its own way.
        fault = f"it raised {type(error).__name__}: {str(error).partition(chr(10))[0]}"
    if fault:
        log.warning(
            f"{kernel}'s fused attention does not work on this {device.device_kind}, for "
            f"{tiling.queries:,} queries and {tiling.keys:,} keys: {fault}. Flash attention in "
            "XLA's own operations takes its place."
        )
    return not fault


def _difference(kernel: str, tiling: Tiling, has_gradient: bool, device: Any) -> str | None:
    dy, inputs = jax.device_put(_example(tiling), device)

    @functools.partial(jax.jit, static_argnums=0)
    def results(kernel: str | None, dy: Any, inputs: list[Any]) -> list[Any]:
        y, log_sum = attention.on_one_device(kernel, tiling, False)(*inputs)
        backward = attention.on_one_device(kernel, tiling, True)
        return [y, *backward(dy, y, log_sum, *inputs)] if has_gradient else [y]

    sides = ([np.asarray(x, np.float32) for x in results(k, dy, inputs)] for k in (kernel, None))
    for name, fused, plain in zip(_NAMES, *sides, strict=False):
        if name == _NAMES[-1]:
            fused, plain = _by_distance(tiling, fused), _by_distance(tiling, plain)
        relative_error = np.linalg.norm(fused - plain) / max(np.linalg.norm(plain), 1.0)
        if not relative_error <= _MAX_RELATIVE_ERROR:
            return f"its {name} differs from the plain one's by {relative_error:.0%}"
    return None


def _example(tiling: Tiling) -> tuple[np.ndarray, list[np.ndarray]]:
    """Returns a result's gradient and the inputs, with two packed examples in each row."""
    shape, numbers = tiling.shape, np.random.default_rng(0)
    dtype, lengths = jax.numpy.dtype(shape.dtype), (tiling.queries, tiling.keys)
    dy, q, k, v = (
        numbers.standard_normal((*_ROWS, length, shape.channels), np.float32)
        for length in np.repeat(lengths, 2)
    )
    places = [np.broadcast_to(np.arange(n, dtype=np.int32), (*_ROWS, n)) for n in lengths]
    segments = [(x >= min(lengths) // 2) * np.int32(shape.has_segments) for x in places]
    if not tiling.is_causal:
        places = [x // 3 * 3 * np.int32(shape.has_priorities) for x in places]
    floats = [x.astype(dtype) for x in (q * shape.channels**-0.5, k, v)]
    table = numbers.standard_normal((*_ROWS, _distances(tiling).max() + 1), np.float32)
    bias = [table[..., _distances(tiling)]] if shape.has_bias else []
    return dy.astype(dtype), [*floats, *segments, *places, *bias]


def _distances(tiling: Tiling) -> np.ndarray:
    """Returns `Tiling.distances`, counted from the least."""
    offsets, diagonals = map(np.arange, tiling.strips)
    return offsets[:, np.newaxis] * tiling.query_block + diagonals


def _by_distance(tiling: Tiling, strips: np.ndarray) -> np.ndarray:
    """Sums a bias's gradient over equal distances. Kernels divide it among them differently."""
    distances = _distances(tiling).ravel()
    return np.array([np.bincount(distances, row) for row in strips.reshape(-1, distances.size)])
