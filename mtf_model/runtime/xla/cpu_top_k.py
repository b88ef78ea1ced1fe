"""The largest few of a vocabulary's logits, on a CPU, where XLA compares them one at a time.

Maxima do vectorize, and the k largest values lie in the k blocks with the largest maxima.
"""

import functools
from typing import Any

import mesh_tensorflow as mtf
import tensorflow.compat.v1 as tf

from mtf_model.compat import mesh_graph

_BLOCK = 128
_FEWEST_BLOCKS_FOR_EACH = 8


def use_blocks(graph: Any) -> None:
    """Changes each top-k over a long last dimension, in an `mtf.Graph` for one device."""
    for operation, _ in mesh_graph.walk(graph.operations):
        if isinstance(operation, mtf.TopKOperation):
            *rows, among = operation.inputs[0].shape.dims
            *kept, k = operation.outputs[0].shape.dims
            blocks, rest = divmod(among.size, _BLOCK)
            if rows == kept and not rest and blocks >= _FEWEST_BLOCKS_FOR_EACH * k.size:
                mesh_graph.lower_with(operation, functools.partial(_lower, operation, k.size))


def _lower(operation: Any, k: int, lowering: Any) -> None:
    results = lowering.mesh_impl(operation).slicewise(
        functools.partial(_top_k, k), lowering.tensors[operation.inputs[0]]
    )
    for output, result in zip(operation.outputs, results, strict=True):
        lowering.set_tensor_lowering(output, result)


def _top_k(k: int, values: Any) -> tuple[Any, Any]:
    rows = values.shape.as_list()[:-1]
    blocks = tf.reshape(values, [*rows, -1, _BLOCK])
    # In their own order, so that of equal values the first is taken, as it would be without blocks.
    chosen = -tf.math.top_k(-tf.math.top_k(tf.reduce_max(blocks, -1), k).indices, k).values
    candidates = tf.reshape(tf.gather(blocks, chosen, batch_dims=len(rows)), [*rows, -1])
    largest, places = tf.math.top_k(candidates, k)
    starts = tf.gather(chosen, places // _BLOCK, batch_dims=len(rows)) * _BLOCK
    return largest, starts + places % _BLOCK
