"""Random numbers that depend on the seed, the step, a name and loop indices, and on nothing else.

Mesh TensorFlow draws from stateful generators, one to a slice, so its numbers change with the
mesh and the process. TensorFlow's stateless generators give other numbers under XLA than without
it. So each element here is a hash of its keys and its index, in plain integer arithmetic, which
is the same on every device and which a partitioner can split.
"""

import functools
import hashlib
from collections.abc import Sequence
from typing import Any

import mesh_tensorflow as mtf
import tensorflow.compat.v1 as tf

from mtf_model.compat import mesh_graph
from mtf_model.errors import UsageError

# The shifts and multipliers of MurmurHash3's finalizer, which permutes the 32-bit integers.
_ROUNDS = ((16, 0x85EBCA6B), (13, 0xC2B2AE35))
_LAST_SHIFT = 16
# The bits that each format holds exactly, so that no draw rounds up to 1.
_BITS = {tf.bfloat16: 8, tf.float16: 11}


def name_key(name: str) -> int:
    """Returns 31 bits that stand for a name, the same in every process."""
    return int.from_bytes(hashlib.blake2b(name.encode(), digest_size=4).digest()) >> 1


def key_all(graph: Any, step: Any, seed: Any, microbatch: Any = None) -> None:
    """Makes every random operation in an `mtf.Graph` lower to a keyed draw.

    A graph for one `microbatch` draws what that turn of a loop over all of them would.
    """
    key = _folded(_mixed(tf.cast(seed, tf.uint32)), step)
    iteration_of = functools.cache(mesh_graph.count_iterations)
    for operation, loops in list(mesh_graph.walk(graph.operations)):
        if isinstance(operation, mtf.RandomOperation):
            if mesh_graph.distribution(operation)[0] not in (tf.random.normal, tf.random.uniform):
                raise UsageError(
                    f"The operation {operation.name} draws from a distribution that cannot be "
                    "seeded. Build it from mtf.random_uniform or mtf.random_normal."
                )
            iterations = [*filter(None, [microbatch]), *map(iteration_of, loops)]
            mesh_graph.lower_with(operation, functools.partial(_lower, operation, key, iterations))


def _lower(operation: Any, key: Any, iterations: Sequence[Any], lowering: Any) -> None:
    for iteration in iterations:
        key = _folded(key, lowering.tensors[iteration].tensor_list[0])
    (output,) = operation.outputs
    index = tf.reshape(tf.range(output.size), output.shape.to_integer_list)
    # The name is mixed in first, so that no two draws are one sequence at different offsets.
    name = tf.constant(name_key(operation.name), tf.uint32)
    bits = _folded(_folded(name, index), key)
    values = _distributed(bits, output.dtype, *mesh_graph.distribution(operation))
    lowering.set_tensor_lowering(
        output, lowering.mesh_impl(output).import_tf_tensor(output, values)
    )


def _folded(key: Any, value: Any) -> Any:
    return _mixed(tf.bitwise.bitwise_xor(key, tf.cast(value, tf.uint32)))


def _mixed(bits: Any) -> Any:
    for shift, multiplier in _ROUNDS:
        bits = tf.multiply(_shifted_in(bits, shift), tf.constant(multiplier, tf.uint32))
    return _shifted_in(bits, _LAST_SHIFT)


def _shifted_in(bits: Any, shift: int) -> Any:
    return tf.bitwise.bitwise_xor(bits, tf.bitwise.right_shift(bits, shift))


def _top(bits: Any, count: int, dtype: Any) -> Any:
    return tf.cast(tf.cast(tf.bitwise.right_shift(bits, 32 - count), tf.int32), dtype)


def _distributed(bits: Any, dtype: Any, function: Any, options: dict[str, Any]) -> Any:
    if function is tf.random.normal:
        standard = tf.math.ndtri((_top(bits, 23, tf.float32) + 0.5) * 2.0**-23)
        return tf.cast(standard, dtype) * options.get("stddev", 1.0) + options.get("mean", 0.0)
    low, high = options.get("minval", 0), options.get("maxval")
    if dtype.is_integer:
        return low + _top(bits, 31, dtype) % (high - low)
    count = _BITS.get(dtype, 24)
    values = _top(bits, count, dtype) * 2.0**-count
    return values if high is None and low == 0 else low + values * ((high or 1) - low)
