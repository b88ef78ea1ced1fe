"""Stateless random numbers, keyed only by the seed, the step, the operation and loop indices.

Mesh TensorFlow draws from a stateful generator for each slice, so its numbers change with the mesh
and the process. TensorFlow's stateless generators give different numbers under XLA. So each element
here is a hash of those keys and of its own index. The hash is plain integer arithmetic, which is
the same on every device and which XLA can partition.
"""

import functools
import hashlib
import math
from collections.abc import Sequence
from typing import Any

import mesh_tensorflow as mtf
import tensorflow.compat.v1 as tf

from mtf_model.errors import UsageError
from mtf_model.layers import mesh_internals
from mtf_model.layers.kernels import Kernel

# The shifts and multipliers of MurmurHash3's finalizer, which permutes the 32-bit integers.
_ROUNDS = ((16, 0x85EBCA6B), (13, 0xC2B2AE35))
_LAST_SHIFT = 16
# The significant bits of each format. A uniform draw has no more, so that it never rounds up to 1.
_BITS = {"bfloat16": 8, "float16": 11}


def name_key(name: str) -> int:
    """Returns a 31-bit hash of a name, which is the same in every process."""
    return int.from_bytes(hashlib.blake2b(name.encode(), digest_size=4).digest()) >> 1


def draw_of(operation: Any) -> tuple[Kernel, list[Any]]:
    """Returns the kernel of an `mtf.RandomOperation`, and its offset and scale.

    The kernel takes `(offset, scale, name_key, seed, step, *iterations)`, with an iteration for
    each loop around the operation, outermost first.
    """
    function, options = mesh_internals.distribution(operation)
    (output,) = operation.outputs
    if function is tf.random.normal:
        kind, offset_and_scale = "normal", [options.get("mean", 0.0), options.get("stddev", 1.0)]
    elif function is tf.random.uniform:
        low, high = options.get("minval", 0), options.get("maxval")
        kind = "integer" if output.dtype.is_integer else "uniform"
        offset_and_scale = [low, (1 if high is None else high) - low]
    else:
        raise UsageError(
            f"The operation {operation.name} draws from a distribution that cannot be "
            "seeded. Build it from mtf.random_uniform or mtf.random_normal."
        )
    return Kernel(
        _draw, kind, tuple(output.shape.to_integer_list), output.dtype.name
    ), offset_and_scale


def key_all(graph: Any, step: Any, seed: Any) -> None:
    """Makes every random operation in an `mtf.Graph` lower to a stateless draw in TensorFlow."""
    iteration_of = functools.cache(mesh_internals.count_iterations)
    for operation, loops in list(mesh_internals.walk(graph.operations)):
        if isinstance(operation, mtf.RandomOperation):
            lower = functools.partial(_lower, operation, seed, step, [*map(iteration_of, loops)])
            mesh_internals.lower_with(operation, lower)


def _lower(operation: Any, seed: Any, step: Any, iterations: Sequence[Any], lowering: Any) -> None:
    (output,), (kernel, offset_and_scale) = operation.outputs, draw_of(operation)
    name = tf.constant(name_key(operation.name), tf.uint32)
    counters = [lowering.tensors[iteration].tensor_list[0] for iteration in iterations]
    values = kernel(*offset_and_scale, name, seed, step, *counters)
    lowering.set_tensor_lowering(
        output, lowering.mesh_impl(output).import_tf_tensor(output, values)
    )


def _draw(
    xp: Any,
    kind: str,
    shape: tuple[int, ...],
    dtype: str,
    offset: Any,
    scale: Any,
    name: Any,
    seed: Any,
    *counters: Any,
) -> Any:
    key = _mixed(xp, xp.astype(seed, "uint32"))
    for counter in counters:
        key = _folded(xp, key, counter)
    index = xp.reshape(xp.arange(math.prod(shape)), shape)
    # The name is mixed in first, so that no two draws are one sequence at different offsets.
    bits = _folded(xp, _folded(xp, name, index), key)

    def top(count: int, dtype: str) -> Any:
        shifted = xp.right_shift(bits, xp.scalar(32 - count, "uint32"))
        return xp.astype(xp.astype(shifted, "int32"), dtype)

    if kind == "normal":
        return xp.astype(xp.ndtri((top(23, "float32") + 0.5) * 2.0**-23), dtype) * scale + offset
    if kind == "integer":
        return top(31, dtype) % scale + offset
    count = _BITS.get(dtype, 24)
    return top(count, dtype) * 2.0**-count * scale + offset


def _folded(xp: Any, key: Any, value: Any) -> Any:
    return _mixed(xp, xp.bitwise_xor(key, xp.astype(value, "uint32")))


def _mixed(xp: Any, bits: Any) -> Any:
    for shift, multiplier in _ROUNDS:
        bits = _shifted_in(xp, bits, shift) * xp.scalar(multiplier, "uint32")
    return _shifted_in(xp, bits, _LAST_SHIFT)


def _shifted_in(xp: Any, bits: Any, shift: int) -> Any:
    return xp.bitwise_xor(bits, xp.right_shift(bits, xp.scalar(shift, "uint32")))
