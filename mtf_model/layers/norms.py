"""LayerNorm, RMSNorm and ScaleNorm. Statistics are float32, and outputs have the input's dtype."""

import copy
from typing import Any

import mesh_tensorflow as mtf
import tensorflow.compat.v1 as tf

from mtf_model.layers.fused_norm import as_list, fused_layer_norm, mixed_fused_layer_norm
from mtf_model.layers.options import Layers


def layer_norm(
    x: Any, dims: Any, scale: Any = None, bias: Any = None, epsilon: float = 1e-5
) -> Any:
    """Returns `(x - mean) / sqrt(variance + epsilon) * scale + bias`, over one or more `dims`."""
    others = x.shape - as_list(dims)
    wide = mtf.to_float(x)
    centred = wide - mtf.reduce_mean(wide, output_shape=others)
    y = centred * mtf.rsqrt(mtf.reduce_mean(mtf.square(centred), output_shape=others) + epsilon)
    if scale is not None:
        y *= mtf.to_float(scale)
    if bias is not None:
        y += mtf.to_float(bias)
    return mtf.cast(y, x.dtype)


def rms_norm(x: Any, dims: Any, scale: Any, epsilon: float = 1e-8) -> Any:
    """Returns `x / sqrt(mean(x ** 2) + epsilon) * scale`."""
    wide = mtf.to_float(x)
    mean_square = mtf.reduce_mean(mtf.square(wide), output_shape=x.shape - as_list(dims))
    return mtf.cast(wide * mtf.rsqrt(mean_square + epsilon) * mtf.to_float(scale), x.dtype)


def scale_norm(x: Any, dims: Any, scale: Any, epsilon: float = 1e-8) -> Any:
    """Returns `scale * x / max(norm2(x), epsilon)`, for a scalar `scale`.

    Mesh TensorFlow's `sublayer_scale_norm` is another function: it divides by the root mean square.
    """
    wide = mtf.to_float(x)
    square = mtf.reduce_sum(mtf.square(wide), output_shape=x.shape - as_list(dims))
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


def in_float32(sublayer: Any, x: Any, layer_stack: Any, context: Any) -> Any:
    """Runs one of Mesh TensorFlow's norms, which in float16 gives zeros if a square overflows."""
    wide, dtype = copy.copy(context), context.variable_dtype
    wide.variable_dtype = mtf.VariableDType(dtype.master_dtype, dtype.slice_dtype, tf.float32)
    return mtf.cast(sublayer(mtf.to_float(x), layer_stack, wide), x.dtype)
