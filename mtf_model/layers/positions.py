"""Rotary position embeddings (RoPE; Su et al., 2021). Channel i pairs with channel i + size / 2."""

import math
from collections.abc import Mapping
from typing import Any

import mesh_tensorflow as mtf
import tensorflow.compat.v1 as tf

from mtf_model.errors import UsageError
from mtf_model.layers import rotary_scaling


def rotary(
    x: Any,
    position: Any,
    channels: Any,
    base: float = 10000.0,
    scaling: Mapping[str, Any] | None = None,
) -> Any:
    """Rotates pair i of the `channels` of `x` by `position * base ** (-2 * i / size)` radians.

    `scaling` changes those frequencies, as `Layers.rotary_scaling` does.
    """
    half, is_odd = divmod(channels.size, 2)
    if is_odd:
        raise UsageError(
            f"Rotary positions turn channels in pairs, and {channels.name} is {channels.size}. "
            "Make it even."
        )
    channel = mtf.range(x.mesh, channels, tf.int32)
    pair = mtf.to_float(mtf.mod(channel, half))
    frequency = mtf.exp(pair * (-math.log(base) / half))
    if scaling:
        rotary_scaling.check_scaling("scaling", scaling)
        frequency = rotary_scaling.scaled(frequency, pair, half, base, scaling)
    angle = mtf.to_float(position) * frequency
    sign = mtf.to_float(mtf.greater_equal(channel, half)) * 2.0 - 1.0
    wide = mtf.to_float(x)
    if scaling and (amplitude := rotary_scaling.amplitude(scaling)) != 1:
        wide *= amplitude
    partner = mtf.shift(wide, half, channels, wrap=True)
    return mtf.cast(wide * mtf.cos(angle) + partner * (mtf.sin(angle) * sign), x.dtype)


def position_table(stack: Any, context: Any, is_sinusoidal: bool, offset: int) -> Any:
    """Returns a stack's own table of absolute positions, [max_length, d_model].

    A learned one has `offset` more rows at its start, which nothing reads. A sinusoidal one has its
    sines first and then its cosines, at the frequencies of Vaswani et al.
    """
    mesh, positions, channels = context.mesh, stack.max_length_dim, stack.model_dim
    if not is_sinusoidal:
        rows = mtf.Dimension(positions.name, positions.size + offset)
        table = mtf.layers.embedding_weights(
            mesh, rows, channels, context.variable_dtype, "positional_embedding", stack.ensemble_dim
        )
        return mtf.slice(table, offset, positions.size, rows.name)
    half, channel = (channels.size + 1) // 2, mtf.range(mesh, channels, tf.int32)
    frequency = mtf.exp(mtf.to_float(mtf.mod(channel, half)) * (-2 * math.log(1e4) / channels.size))
    angle = mtf.einsum([mtf.range(mesh, positions, tf.float32), frequency], [positions, channels])
    table = mtf.where(mtf.less(channel, half), mtf.sin(angle), mtf.cos(angle), angle.shape)
    return mtf.cast(table, context.activation_dtype)
