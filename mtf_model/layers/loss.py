"""Mesh TensorFlow's objective, with a choice of denominator and of precision.

Its cross-entropy is already vocabulary-parallel: each device sums over its own slice of the logits.
"""

from typing import Any

import mesh_tensorflow as mtf
import tensorflow.compat.v1 as tf
from mesh_tensorflow.transformer import transformer

from mtf_model.layers.embedding import real_tokens
from mtf_model.layers.options import Layers


def note_whole_batch(stack: Any, targets: Any) -> None:
    """Tells a stack the targets that its microbatches are parts of, which a mean is taken over."""
    stack.whole_targets = targets


def objective(options: Layers, stack: Any, context: Any, logits: Any, targets: Any, _: Any) -> Any:
    """Is a `Unitransformer`'s `loss_fn`. The result is float32."""
    is_mean = options.loss == "masked_mean"
    in_float32 = options.float32_loss
    if in_float32 is None:
        # A batch's sum would overflow in float16.
        in_float32 = is_mean or logits.dtype == tf.float16
    logits = mtf.to_float(logits) if in_float32 else logits
    vocab = logits.shape.dims[-1]

    wanted = mtf.one_hot(mtf.maximum(targets, 0), vocab, dtype=logits.dtype)
    if smoothing := stack.label_smoothing:
        spread = 1 / vocab.size
        if options.mask_padded_vocabulary:
            is_real = mtf.cast(real_tokens(stack, vocab, logits.mesh), logits.dtype)
            spread = is_real / (stack.output_vocab_size_unpadded - 1)
        wanted = wanted * (1 - smoothing) + spread * smoothing
    z_loss = stack.z_loss if context.train else 0.0
    nats = mtf.layers.softmax_cross_entropy_with_logits(logits, wanted, vocab, z_loss)
    total = mtf.reduce_sum(mtf.to_float(nats) * _mask(stack, targets))
    if not is_mean:
        return total / stack.loss_denominator(targets, context.num_microbatches)

    # As in Mesh TensorFlow, an ensemble's objective is the sum of its members'.
    counts = _mask(stack, getattr(stack, "whole_targets", targets))
    members = stack.ensemble_dim.size if stack.ensemble_dim in counts.shape.dims else 1
    return total / mtf.maximum(mtf.reduce_sum(counts) / members, 1.0)


def _mask(stack: Any, targets: Any) -> Any:
    counts = mtf.greater(targets, 0)
    if stack.loss_on_targets_only:
        counts = mtf.logical_and(
            counts, mtf.logical_not(transformer.delimited_lm_inputs_mask(targets))
        )
    return mtf.to_float(counts)
