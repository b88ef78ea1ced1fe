"""Rotary position embeddings (RoPE; Su et al., 2021). Channel i pairs with channel i + size / 2."""

import math
from typing import Any

import mesh_tensorflow as mtf
import tensorflow.compat.v1 as tf

from mtf_model.errors import UsageError


def rotary(x: Any, position: Any, channels: Any, base: float = 10000.0) -> Any:
    """Rotates pair i of the `channels` of `x` by `position * base ** (-2 * i / size)` radians."""
    half, is_odd = divmod(channels.size, 2)
    if is_odd:
        raise UsageError(
            f"Rotary positions turn channels in pairs, and {channels.name} is {channels.size}. "
            "Make it even."
        )
    channel = mtf.range(x.mesh, channels, tf.int32)
    frequency = mtf.exp(mtf.to_float(mtf.mod(channel, half)) * (-math.log(base) / half))
    angle = mtf.to_float(position) * frequency
    sign = mtf.to_float(mtf.greater_equal(channel, half)) * 2.0 - 1.0
    wide = mtf.to_float(x)
    partner = mtf.shift(wide, half, channels, wrap=True)
    return mtf.cast(wide * mtf.cos(angle) + partner * (mtf.sin(angle) * sign), x.dtype)
