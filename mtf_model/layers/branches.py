"""Drop path (stochastic depth) and LayerScale, which act on a branch, and LayerDrop, on a block."""

from typing import Any

import mesh_tensorflow as mtf
import tensorflow.compat.v1 as tf

from mtf_model.layers.examples import example_starts, take


def drop_path(x: Any, context: Any, rate: float) -> Any:
    """In training, zeroes each example with probability `rate`, and scales the others up."""
    if not context.train or not rate:
        return x
    kept = _kept_examples("drop_path", context, rate)
    return x * mtf.cast(mtf.to_float(kept) / (1 - rate), x.dtype)


def layer_drop(x: Any, block_input: Any, context: Any, rate: float) -> Any:
    """In training, each example skips a block with probability `rate`. Nothing is scaled up."""
    if not context.train:
        return x
    return mtf.where(_kept_examples("layer_drop", context, rate), x, block_input, x.shape)


def _kept_examples(scope: str, context: Any, rate: float) -> Any:
    """Draws once for each example, and returns a boolean [batch, length]."""
    starts = example_starts(context, context.sequence_id)
    with tf.variable_scope(scope):
        draws = mtf.random_uniform(context.mesh, starts.shape)
    return mtf.greater_equal(take(draws, starts, context.length_dim, context.batch_dims), rate)


def layer_scale(x: Any, context: Any, init_values: float) -> Any:
    """Multiplies each channel by a weight that starts at `init_values`."""
    return x * mtf.get_variable(
        x.mesh,
        "layer_scale/scale",
        mtf.Shape([*context.model.ensemble_dims, context.model.model_dim]),
        dtype=context.variable_dtype,
        initializer=tf.constant_initializer(init_values),
    )
