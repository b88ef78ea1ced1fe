"""LayerNorm, RMSNorm and ScaleNorm. Statistics are float32, and outputs have the input's dtype."""

import copy
import functools
from typing import Any

import mesh_tensorflow as mtf
import tensorflow.compat.v1 as tf

from mtf_model.errors import UsageError
from mtf_model.layers.kernels import Kernel
from mtf_model.layers.options import Layers


def layer_norm(
    x: Any, dims: Any, scale: Any = None, bias: Any = None, epsilon: float = 1e-5
) -> Any:
    """Returns `(x - mean) / sqrt(variance + epsilon) * scale + bias`, over one or more `dims`."""
    others = x.shape - _as_list(dims)
    wide = mtf.to_float(x)
    centred = wide - mtf.reduce_mean(wide, output_shape=others)
    y = centred * mtf.rsqrt(mtf.reduce_mean(mtf.square(centred), output_shape=others) + epsilon)
    if scale is not None:
        y *= mtf.to_float(scale)
    if bias is not None:
        y += mtf.to_float(bias)
    return mtf.cast(y, x.dtype)


def fused_layer_norm(
    x: Any, dims: Any, scale: Any = None, bias: Any = None, epsilon: float = 1e-6
) -> Any:
    """Returns `layer_norm` as one operation, with float32 statistics and the dtype of `x`.

    Its backward pass keeps only the input, the mean and the inverse standard deviation.
    """
    return _fused(x, _as_list(dims), scale, bias, epsilon, x.dtype)


def mixed_fused_layer_norm(x: Any, dims: Any, scale: Any, bias: Any, epsilon: float = 1e-6) -> Any:
    """Works as `fused_layer_norm` does, with an output in the dtype of `scale`."""
    if scale is None or bias is None:
        raise UsageError(
            "mixed_fused_layer_norm takes its output's dtype from its parameters, so it needs both "
            "a scale and a bias. Give them, or use the plain fused layer norm."
        )
    return _fused(x, _as_list(dims), scale, bias, epsilon, scale.dtype)


def rms_norm(x: Any, dims: Any, scale: Any, epsilon: float = 1e-8) -> Any:
    """Returns `x / sqrt(mean(x ** 2) + epsilon) * scale`."""
    wide = mtf.to_float(x)
    mean_square = mtf.reduce_mean(mtf.square(wide), output_shape=x.shape - _as_list(dims))
    return mtf.cast(wide * mtf.rsqrt(mean_square + epsilon) * mtf.to_float(scale), x.dtype)


def scale_norm(x: Any, dims: Any, scale: Any, epsilon: float = 1e-8) -> Any:
    """Returns `scale * x / max(norm2(x), epsilon)`, for a scalar `scale`.

    Mesh TensorFlow's `sublayer_scale_norm` is another function: it divides by the root mean square.
    """
    wide = mtf.to_float(x)
    square = mtf.reduce_sum(mtf.square(wide), output_shape=x.shape - _as_list(dims))
    # The floor comes before the root, whose gradient at 0 is not finite.
    return mtf.cast(
        wide * mtf.rsqrt(mtf.maximum(square, epsilon**2)) * mtf.to_float(scale), x.dtype
    )


def sublayer_norm(options: Layers, x: Any, _: Any, context: Any) -> Any:
    """The sublayer that applies `options.norm`. All layer norms have the same variables."""
    channels, dtype = context.model.model_dim, context.variable_dtype
    if options.norm == "mixed_fused_layer":
        dtype = mtf.VariableDType(dtype.master_dtype, dtype.slice_dtype, dtype.slice_dtype)

    def variable(name: str, initializer: Any, *dims: Any) -> Any:
        shape = mtf.Shape([*context.model.ensemble_dims, *dims])
        return mtf.get_variable(x.mesh, name, shape, dtype=dtype, initializer=initializer)

    ones, zeros = tf.ones_initializer(), tf.zeros_initializer()
    given = {} if options.norm_epsilon is None else {"epsilon": options.norm_epsilon}
    if options.norm_unit_offset:
        offset = mtf.to_float(variable("rms_norm/scale", zeros, channels))
        return rms_norm(x, channels, offset + 1.0, **given)
    if options.norm == "rms":
        return rms_norm(x, channels, variable("rms_norm/scale", ones, channels), **given)
    if options.norm == "scale":
        return scale_norm(x, channels, variable("scale_norm/scale", ones), **given)

    scale = variable("layer_norm/scale", ones, channels) if options.norm_scale else None
    bias = variable("layer_norm/bias", zeros, channels) if options.norm_bias else None
    norm: Any = {
        "layer": layer_norm,
        "fused_layer": fused_layer_norm,
        "mixed_fused_layer": mixed_fused_layer_norm,
    }[str(options.norm)]
    return mtf.cast(norm(x, channels, scale, bias, options.norm_epsilon or 1e-5), x.dtype)


def further_norm(scope: str, options: Layers, x: Any, _: Any, context: Any) -> Any:
    """The sublayer for a second norm in one place, whose variables need a scope of their own."""
    with tf.variable_scope(scope):
        return sublayer_norm(options, x, None, context)


def in_float32(sublayer: Any, x: Any, layer_stack: Any, context: Any) -> Any:
    """Runs one of Mesh TensorFlow's norms in float32, since its squares overflow in float16."""
    wide, dtype = copy.copy(context), context.variable_dtype
    wide.variable_dtype = mtf.VariableDType(dtype.master_dtype, dtype.slice_dtype, tf.float32)
    return mtf.cast(sublayer(mtf.to_float(x), layer_stack, wide), x.dtype)


def _as_list(dims: Any) -> list[Any]:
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
        Kernel(_fused_forward, axes, not_in_scale, not_in_bias, epsilon, dtype.name),
        [x, scale, bias],
        output_shape=[x.shape, others, others],
        output_dtype=[dtype, tf.float32, tf.float32],
        splittable_dims=others.dims,
        grad_function=_fused_gradient,
        name="fused_layer_norm",
    )[0]


def _fused_forward(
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


def _fused_gradient(operation: Any, dy: Any, *_: Any) -> list[Any]:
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
