"""Rotary position embeddings (RoPE; Su et al., 2021), and their scaling for longer texts.

A scaling is a dict, written as `rope_scaling` is in a Hugging Face config.
"""

import math
from collections.abc import Mapping
from typing import Any

import mesh_tensorflow as mtf
import tensorflow.compat.v1 as tf

from mtf_model.errors import UsageError, one_of, positive_number

_LENGTH = "original_max_position_embeddings"
# For each type, the fields that it needs and those that it may have.
_FIELDS = {
    "linear": (("factor",), ()),
    "llama3": (("factor", _LENGTH, "low_freq_factor", "high_freq_factor"), ()),
    "yarn": (("factor", _LENGTH), ("beta_fast", "beta_slow", "attention_factor")),
}


def check_scaling(setting: str, scaling: Any) -> None:
    """Refuses a scaling of another type, or with a field that is missing or not implemented."""
    if not isinstance(scaling, Mapping):
        raise UsageError(
            f"{setting}={scaling!r} must be a dict, such as {{'rope_type': 'linear', 'factor': 2}}."
        )
    kind = one_of(f"{setting}.rope_type", scaling.get("rope_type"), tuple(_FIELDS))
    needed, optional = _FIELDS[kind]
    if strays := scaling.keys() - {"rope_type", *needed, *optional}:
        raise UsageError(
            f"{setting} has {min(map(str, strays))}, which is not implemented. The fields of "
            f"{kind!r} scaling are {', '.join((*needed, *optional))}."
        )
    for name in (*needed, *filter(scaling.__contains__, optional)):
        positive_number(f"{setting}.{name}", scaling.get(name))
    if kind == "llama3" and scaling["high_freq_factor"] <= scaling["low_freq_factor"]:
        raise UsageError(f"{setting}.high_freq_factor must be above low_freq_factor. Raise it.")


def scaled(frequency: Any, pair: Any, pairs: int, base: float, scaling: Mapping[str, Any]) -> Any:
    """Returns the scaled frequencies. `pair` is each channel's pair, as a float below `pairs`.

    Linear scaling lowers every frequency. The other types lower only the low frequencies, keep
    those that complete many rotations within the original length, and interpolate in between.
    """
    slowed = frequency / scaling["factor"]
    if scaling["rope_type"] == "linear":
        return slowed
    turns_at_1 = scaling[_LENGTH] / (2 * math.pi)
    if scaling["rope_type"] == "llama3":
        few, many = scaling["low_freq_factor"], scaling["high_freq_factor"]
        share = (frequency * turns_at_1 - many) / (few - many)
    else:
        fast, slow = (
            pairs * math.log(turns_at_1 / turns) / math.log(base)
            for turns in (scaling.get("beta_fast", 32), scaling.get("beta_slow", 1))
        )
        first, last = max(math.floor(fast), 0), min(math.ceil(slow), 2 * pairs - 1)
        share = (pair - first) / (last - first or 0.001)
    share = mtf.minimum(mtf.maximum(share, 0.0), 1.0)
    return slowed * share + frequency * (1.0 - share)


def _attention_factor(scaling: Mapping[str, Any]) -> float:
    """Returns what queries and keys are multiplied by, which is 1 but for YaRN."""
    if scaling["rope_type"] != "yarn":
        return 1.0
    return float(scaling.get("attention_factor", 1 + 0.1 * math.log(max(1, scaling["factor"]))))


def rotary(
    x: Any,
    position: Any,
    channels: Any,
    base: float = 10000.0,
    scaling: Mapping[str, Any] | None = None,
    fraction: float = 1.0,
) -> Any:
    """Rotates pair i of the `channels` of `x` by `position * base ** (-2 * i / size)` radians.

    `scaling` changes those frequencies, as `Layers.rotary_scaling` does. With a `fraction` below
    1, only that share of the channels is rotated, from the first, and `size` is their number.
    """
    size = int(channels.size * fraction)
    half, is_odd = divmod(size, 2)
    if is_odd or not half:
        share = f", of which a fraction of {fraction} is {size}" if fraction < 1 else ""
        raise UsageError(
            f"Rotary positions turn channels in pairs, and {channels.name} is {channels.size}"
            f"{share}. Make it even."
        )
    channel = mtf.range(x.mesh, channels, tf.int32)
    pair = mtf.to_float(mtf.mod(channel, half))
    frequency = mtf.exp(pair * (-math.log(base) / half))
    if scaling:
        check_scaling("scaling", scaling)
        frequency = scaled(frequency, pair, half, base, scaling)
    angle = mtf.to_float(position) * frequency
    sign = mtf.to_float(mtf.greater_equal(channel, half)) * 2.0 - 1.0
    wide = mtf.to_float(x)
    if scaling and (factor := _attention_factor(scaling)) != 1:
        wide *= factor
    partner = mtf.shift(wide, half, channels, wrap=True)
    if size < channels.size:
        later = mtf.shift(wide, -half, channels, wrap=True)
        partner = mtf.where(mtf.less(channel, half), later, partner, x.shape)
    turned = mtf.cast(wide * mtf.cos(angle) + partner * (mtf.sin(angle) * sign), x.dtype)
    if size < channels.size:
        return mtf.where(mtf.less(channel, size), turned, x, turned.shape)
    return turned


def position_table(stack: Any, context: Any, kind: str | None, offset: int) -> Any:
    """Returns a stack's own table of absolute positions, [max_length, d_model].

    A learned one has `offset` more rows at its start, which nothing reads. A sinusoidal one has its
    sines first and then its cosines, at the frequencies of Vaswani et al. fairseq spaces those so
    that the last is exactly 1 / 10,000, and counts positions from 2.
    """
    mesh, positions, channels = context.mesh, stack.max_length_dim, stack.model_dim
    if kind == "learned":
        rows = mtf.Dimension(positions.name, positions.size + offset)
        table = mtf.layers.embedding_weights(
            mesh, rows, channels, context.variable_dtype, "positional_embedding", stack.ensemble_dim
        )
        return mtf.slice(table, offset, positions.size, rows.name)
    half, channel = (channels.size + 1) // 2, mtf.range(mesh, channels, tf.int32)
    position, steps = mtf.range(mesh, positions, tf.float32), channels.size / 2
    if kind == "fairseq_sinusoidal":
        if channels.size % 2 or half < 2:
            raise UsageError(
                f"Layers.positions={kind!r} needs an even d_model of 4 or more, and it is "
                f"{channels.size}. Change one or the other."
            )
        position, steps = position + 2.0, half - 1
    frequency = mtf.exp(mtf.to_float(mtf.mod(channel, half)) * (-math.log(1e4) / steps))
    angle = mtf.einsum([position, frequency], [positions, channels])
    table = mtf.where(mtf.less(channel, half), mtf.sin(angle), mtf.cos(angle), angle.shape)
    return mtf.cast(table, context.activation_dtype)
