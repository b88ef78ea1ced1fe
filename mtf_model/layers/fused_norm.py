"""LayerNorm as one operation, whose backward pass reads only the input and two statistics."""

import functools
from typing import Any

import mesh_tensorflow as mtf
import tensorflow.compat.v1 as tf

from mtf_model.errors import UsageError
from mtf_model.layers.kernels import Kernel


def fused_layer_norm(
    x: Any, dims: Any, scale: Any = None, bias: Any = None, epsilon: float = 1e-6
) -> Any:
    """Normalises over one dimension or a list, with float32 statistics. It keeps `x`'s dtype."""
    return _fused(x, as_list(dims), scale, bias, epsilon, x.dtype)


def mixed_fused_layer_norm(x: Any, dims: Any, scale: Any, bias: Any, epsilon: float = 1e-6) -> Any:
    """Works as `fused_layer_norm` does, with an output in the dtype of `scale`."""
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
        tuple(axis for axis, d in enumerate(x.shape.dims) if d not in shape.dims)
        for shape in (others, scale.shape, bias.shape)
    ]
    return mtf.slicewise(
        Kernel(_forward, axes, not_in_scale, not_in_bias, epsilon, dtype.name),
        [x, scale, bias],
        output_shape=[x.shape, others, others],
        output_dtype=[dtype, tf.float32, tf.float32],
        splittable_dims=others.dims,
        grad_function=_gradient,
        name="fused_layer_norm",
    )[0]


def _forward(
    xp: Any,
    axes: tuple[int, ...],
    not_in_scale: tuple[int, ...],
    not_in_bias: tuple[int, ...],
    epsilon: float,
    dtype: str,
    x: Any,
    scale: Any,
    bias: Any,
) -> tuple[Any, Any, Any]:
    def widened(parameter: Any, lacking: tuple[int, ...]) -> Any:
        return functools.reduce(xp.expand_dims, lacking, xp.astype(parameter, "float32"))

    wide = xp.astype(x, "float32")
    mean = xp.mean(wide, axes, keepdims=True)
    centred = wide - mean
    inverse = xp.rsqrt(xp.mean(centred * centred, axes, keepdims=True) + epsilon)
    y = centred * inverse * widened(scale, not_in_scale) + widened(bias, not_in_bias)
    return xp.astype(y, dtype), xp.squeeze(mean, axes), xp.squeeze(inverse, axes)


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
