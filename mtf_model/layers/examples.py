"""Finds where each example starts in a packed row, without any [length, length] tensor."""

from typing import Any

import mesh_tensorflow as mtf
import tensorflow.compat.v1 as tf

from mtf_model.layers.kernels import Kernel


def example_starts(context: Any, sequence_id: Any) -> Any:
    """Returns, for each token, the index at which its example starts: int32 [batch, length]."""
    shape = mtf.Shape([*context.batch_dims, context.length_dim])
    if not isinstance(sequence_id, mtf.Tensor):
        return mtf.zeros(context.mesh, shape, tf.int32)
    length = context.length_dim
    is_first = mtf.not_equal(sequence_id, mtf.shift(sequence_id, 1, length, wrap=False))
    starts = mtf.to_int32(is_first) * mtf.range(context.mesh, length, tf.int32)
    # A cumulative maximum carries each start forward, in log2(length) shifts.
    for power in range((length.size - 1).bit_length()):
        starts = mtf.maximum(starts, mtf.shift(starts, 2**power, length, wrap=False))
    return mtf.broadcast(starts, shape)


def take(x: Any, indices: Any, dim: Any, batch_dims: list[Any]) -> Any:
    """Gathers from `x` along `dim`, row by row, with no one-hot product as `mtf.gather` has.

    The result's dimensions are `batch_dims`, the others of `indices`, and then the others of `x`.
    """
    rest = (x.shape - batch_dims - dim).dims
    indices = mtf.broadcast(indices, [*batch_dims, *(indices.shape - batch_dims)])
    return mtf.slicewise(
        Kernel(_gather, len(batch_dims)),
        [mtf.broadcast(x, [*batch_dims, dim, *rest]), indices],
        output_shape=indices.shape + rest,
        splittable_dims=[*batch_dims, *rest],
        name="take",
    )


def _gather(xp: Any, batch_rank: int, x: Any, indices: Any) -> Any:
    return xp.gather(x, xp.clip(indices, 0, xp.shape(x)[batch_rank] - 1), batch_rank)
