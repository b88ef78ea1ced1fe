"""LayerNorm as one operation, whose backward pass reads only the input and two statistics."""

import functools
from typing import Any

import mesh_tensorflow as mtf
import tensorflow.compat.v1 as tf

from mtf_model.errors import UsageError


def fused_layer_norm(
    x: Any, dims: Any, scale: Any = None, bias: Any = None, epsilon: float = 1e-6
) -> Any:
    """Normalises over one dimension or a list, with float32 statistics. It keeps `x`'s dtype."""
    return _fused(x, as_list(dims), scale, bias, epsilon, x.dtype)


def mixed_fused_layer_norm(x: Any, dims: Any, scale: Any, bias: Any, epsilon: float = 1e-6) -> Any:
    """Is `fused_layer_norm` with an output in the dtype of `scale`."""
    if scale is None or bias is None:
        raise UsageError(
            "mixed_fused_layer_norm takes its output's dtype from its parameters, so it needs both "
            "a scale and a bias. Give them, or use the plain fused layer norm."
        )
    return _fused(x, as_list(dims), scale, bias, epsilon, scale.dtype)


def as_list(dims: Any) -> list[Any]:
    return [dims] if isinstance(dims, mtf.Dimension) else list(dims)


def _fused(x: Any, dims: list[Any], scale: Any, bias: Any, epsilon: float, dtype: Any) -> Any:
    scale = mtf.ones(x.mesh, []) if scale is None else scale
    bias = mtf.zeros(x.mesh, []) if bias is None else bias
    others = x.shape - dims
    # The order of their dimensions must be that of the input's, to be broadcast against it.
    scale, bias = (
        mtf.transpose(p, [d for d in x.shape.dims if d in p.shape.dims]) for p in (scale, bias)
    )
    axes, not_in_scale, not_in_bias = [
        [axis for axis, d in enumerate(x.shape.dims) if d not in shape.dims]
        for shape in (others, scale.shape, bias.shape)
    ]
    return mtf.slicewise(
        functools.partial(_forward, axes, not_in_scale, not_in_bias, epsilon, dtype),
        [x, scale, bias],
        output_shape=[x.shape, others, others],
        output_dtype=[dtype, tf.float32, tf.float32],
        splittable_dims=others.dims,
        grad_function=_gradient,
        name="fused_layer_norm",
    )[0]


def _forward(
    axes: list[int],
    not_in_scale: list[int],
    not_in_bias: list[int],
    epsilon: float,
    dtype: Any,
    x: Any,
    scale: Any,
    bias: Any,
) -> tuple[Any, Any, Any]:
    wide = tf.cast(x, tf.float32)
    mean, variance = tf.nn.moments(wide, axes, keepdims=True)
    inverse = tf.math.rsqrt(variance + epsilon)
    y = (wide - mean) * inverse * _widened(scale, not_in_scale) + _widened(bias, not_in_bias)
    return tf.cast(y, dtype), tf.squeeze(mean, axes), tf.squeeze(inverse, axes)


def _widened(parameter: Any, axes: list[int]) -> Any:
    return functools.reduce(tf.expand_dims, axes, tf.cast(parameter, tf.float32))


def _gradient(operation: Any, dy: Any, *_: Any) -> list[Any]:
    (x, scale, bias), (_y, mean, inverse) = operation.inputs, operation.outputs
    dy = mtf.to_float(dy)
    normal = (mtf.to_float(x) - mean) * inverse
    scaled = dy * mtf.to_float(scale)
    average = functools.partial(mtf.reduce_mean, output_shape=mean.shape)
    dx = (scaled - average(scaled) - normal * average(scaled * normal)) * inverse
    return [
        mtf.cast(dx, x.dtype),
        mtf.cast(mtf.reduce_sum(dy * normal, output_shape=scale.shape), scale.dtype),
        mtf.cast(mtf.reduce_sum(dy, output_shape=bias.shape), bias.dtype),
    ]
