"""Random numbers that depend on the seed, the step, a name and loop indices, and on nothing else.

Mesh TensorFlow draws from stateful generators, one to a slice, so its numbers change with the
mesh and the process. Here each tensor is drawn whole from a counter-based generator and sliced.
"""

import functools
import hashlib
from collections.abc import Sequence
from typing import Any

import mesh_tensorflow as mtf
import tensorflow.compat.v1 as tf

from mtf_model.compat import mesh_graph
from mtf_model.errors import UsageError

_PHILOX = 1
_LOOP_STRIDE = 1_000_003


def name_key(name: str) -> int:
    """Returns 31 bits that stand for a name, the same in every process."""
    return int.from_bytes(hashlib.blake2b(name.encode(), digest_size=4).digest()) >> 1


def key_all(graph: Any, step: Any, seed: Any) -> None:
    """Makes every random operation in an `mtf.Graph` lower to a keyed draw."""
    iteration_of = functools.cache(mesh_graph.count_iterations)
    for operation, loops in list(mesh_graph.walk(graph.operations)):
        if isinstance(operation, mtf.RandomOperation):
            iterations = [iteration_of(loop) for loop in loops]
            lower = functools.partial(_lower, operation, step, seed, iterations)
            mesh_graph.lower_with(operation, lower)


def _lower(operation: Any, step: Any, seed: Any, iterations: Sequence[Any], lowering: Any) -> None:
    place = tf.constant(0, tf.int64)
    for iteration in iterations:
        index = lowering.tensors[iteration].tensor_list[0]
        place = place * _LOOP_STRIDE + tf.cast(index, tf.int64)
    key = tf.cast(seed, tf.int64) * 2**32 + name_key(operation.name)
    # The generator advances the counter's low word, so the high word is free to name the draw.
    counter = tf.stack([0, place * 2**32 + tf.cast(step, tf.int64)])

    (output,) = operation.outputs
    values = _draw(operation, tf.cast(key[tf.newaxis], tf.uint64), tf.cast(counter, tf.uint64))
    mesh_impl = lowering.mesh_impl(operation)
    lowering.set_tensor_lowering(output, mesh_impl.import_tf_tensor(output, values))


def _draw(operation: Any, key: Any, counter: Any) -> Any:
    (output,) = operation.outputs
    function, options = mesh_graph.distribution(operation)
    shape = tf.constant(output.shape.to_integer_list, tf.int32)
    source = {"shape": shape, "key": key, "counter": counter, "alg": _PHILOX}
    if function is tf.random.normal:
        values = tf.raw_ops.StatelessRandomNormalV2(dtype=output.dtype, **source)
        return values * options.get("stddev", 1.0) + options.get("mean", 0.0)
    if function is not tf.random.uniform:
        raise UsageError(
            f"The operation {operation.name} draws from {function.__name__}, which cannot be "
            "seeded. Build it from mtf.random_uniform or mtf.random_normal."
        )
    low, high = options.get("minval", 0), options.get("maxval")
    if output.dtype.is_integer:
        low, high = (tf.cast(bound, output.dtype) for bound in (low, high))
        return tf.raw_ops.StatelessRandomUniformIntV2(minval=low, maxval=high, **source)
    values = tf.raw_ops.StatelessRandomUniformV2(dtype=output.dtype, **source)
    return values if high is None and low == 0 else low + values * ((high or 1) - low)
