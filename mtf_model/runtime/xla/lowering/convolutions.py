"""Convolutions and pooling. Arrays are [batch..., space..., channels], as in TensorFlow."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from mtf_model.runtime.xla.lowering.nodes import Call, Type

Strides = Sequence[int] | None


def convolution(_: Call, strides: Strides, padding: str, x: Any, filters: Any) -> Any:
    return _convolved(strides, padding, x, filters)


def transposed_convolution(call: Call, strides: Strides, padding: str, y: Any, filters: Any) -> Any:
    return _transposed(lambda x: _convolved(strides, padding, x, filters), call.outputs[0], y)


def input_gradient(
    call: Call, strides: Strides, padding: str, of_transposed: bool, dy: Any, filters: Any
) -> Any:
    function = convolution if of_transposed else transposed_convolution
    return function(call, strides, padding, dy, filters)


def filter_gradient(
    call: Call, strides: Strides, padding: str, of_transposed: bool, x: Any, dy: Any
) -> Any:
    x, dy = (dy, x) if of_transposed else (x, dy)
    return _transposed(lambda w: _convolved(strides, padding, x, w), call.outputs[0], dy)


def pool(call: Call, window: Sequence[int], kind: str, x: Any) -> Any:
    """Pools windows that do not overlap. `kind` is like "MAX_2D" or "AVG_3D"."""
    sizes = [*[1] * (x.ndim - len(window) - 1), *window, 1]
    if kind.startswith("MAX"):
        return lax.reduce_window(x, -jnp.inf, lax.max, sizes, sizes, "VALID")
    sums = lax.reduce_window(x.astype(jnp.float32), 0.0, lax.add, sizes, sizes, "VALID")
    return (sums / math.prod(window)).astype(call.outputs[0].dtype)


def pool_gradient(_: Call, window: Sequence[int], kind: str, x: Any, y: Any, dy: Any) -> Any:
    def spread(pooled: Any) -> Any:
        for axis, size in enumerate(window, x.ndim - len(window) - 1):
            pooled = jnp.repeat(pooled, size, axis)
        return pooled

    if kind.startswith("MAX"):
        return jnp.where(x == spread(y), spread(dy), 0)
    return spread(dy) / math.prod(window)


def _convolved(strides: Strides, padding: str, x: Any, filters: Any) -> Any:
    rank = filters.ndim - 2
    space = "DHW"[-rank:]
    y = lax.conv_general_dilated(
        x.reshape(-1, *x.shape[-rank - 1 :]),
        filters,
        strides[1:-1] if strides else [1] * rank,
        padding,
        dimension_numbers=(f"N{space}C", f"{space}IO", f"N{space}C"),
        precision=None if x.dtype == jnp.bfloat16 else lax.Precision.HIGHEST,
    )
    return y.reshape(*x.shape[: -rank - 1], *y.shape[1:])


def _transposed(linear: Callable[[Any], Any], argument: Type, y: Any) -> Any:
    return jax.linear_transpose(linear, jax.ShapeDtypeStruct(argument.shape, argument.dtype))(y)
