"""Elementwise functions that Mesh TensorFlow lacks."""

import math
from typing import Any

import mesh_tensorflow as mtf
import tensorflow.compat.v1 as tf


def exact_gelu(x: Any) -> Any:
    """Returns x times the normal distribution's CDF. `mtf.gelu` is the tanh approximation."""
    error_function = mtf.cwise(tf.math.erf, [x * 0.5**0.5], name="erf", grad_function=_erf_gradient)
    return x * (error_function + 1.0) * 0.5


def _erf_gradient(operation: Any, dy: Any) -> list[Any]:
    return [dy * mtf.exp(-mtf.square(operation.inputs[0])) * (2 / math.sqrt(math.pi))]


def soft_cap(x: Any, cap: float) -> Any:
    """Squashes values smoothly into the range from -cap to cap, as Gemma 2 does its logits."""
    return mtf.tanh(x / cap) * cap
