"""A transformer's own loss: cross-entropy, with label smoothing and z-loss.

Mesh TensorFlow computes it inside a `Unitransformer`, unless `Layers` or float16 call for another
denominator or precision. Either way it is vocabulary-parallel: each device sums over its own slice
of the logits.
"""

import functools
from typing import Any

import mesh_tensorflow as mtf
import tensorflow.compat.v1 as tf
from mesh_tensorflow.transformer import transformer

from mtf_model.errors import UsageError
from mtf_model.layers import transformer_internals
from mtf_model.layers.chunks import ChunkedLogits
from mtf_model.layers.embedding import real_tokens
from mtf_model.layers.options import Layers


def install(stack: Any, options: Layers, is_float16: bool, whole_targets: Any = None) -> None:
    """Gives a new `Unitransformer` our cross-entropy, where Mesh TensorFlow's would not do.

    Args:
        stack: The stack that produces the logits.
        options: That stack's `Layers`.
        is_float16: Whether activations are float16, in which a batch's summed loss overflows.
        whole_targets: The whole batch's targets, if the stack will be given only a microbatch.
    """
    has_own_fn, has_denominator = transformer_internals.own_objective(stack)
    changes_loss = options.loss != "mesh" or options.float32_loss is not None
    if (has_own_fn and changes_loss) or (has_denominator and options.loss != "mesh"):
        raise UsageError(
            f"Layers.loss={options.loss!r} and float32_loss={options.float32_loss} cannot "
            f"apply with Unitransformer.{'loss_fn' if has_own_fn else 'loss_denominator'}. "
            "Leave out one or the other."
        )
    if has_own_fn and options.chunked_logits:
        raise UsageError(
            "Layers.chunked_logits=True cannot apply with Unitransformer.loss_fn, which reads "
            "whole logits. Leave out one or the other."
        )
    changes_logits = (
        options.mask_padded_vocabulary or options.gather_logits or options.chunked_logits
    )
    if not has_own_fn and (changes_loss or changes_logits or is_float16):
        transformer_internals.set_loss_fn(stack, functools.partial(_loss, options, whole_targets))


def token_weights(stack: Any, targets: Any) -> Any:
    """Returns float32 1 for each target token that is trained on, and 0 for padding and prompts."""
    counts = mtf.greater(targets, 0)
    if stack.loss_on_targets_only:
        counts = mtf.logical_and(
            counts, mtf.logical_not(transformer.delimited_lm_inputs_mask(targets))
        )
    return mtf.to_float(counts)


def token_count(stack: Any, targets: Any) -> Any:
    """Returns the denominator of a mean over target tokens, which is at least 1.

    For an ensemble it is the count for one member. As in Mesh TensorFlow, the objective is then
    the sum of the members' means.
    """
    weights = token_weights(stack, targets)
    members = stack.ensemble_dim.size if stack.ensemble_dim in weights.shape.dims else 1
    return mtf.maximum(mtf.reduce_sum(weights) / members, 1.0)


def _loss(
    options: Layers, whole_targets: Any, stack: Any, context: Any, logits: Any, targets: Any, _: Any
) -> Any:
    """Returns a float32 scalar. From `stack` on, the arguments are those of a stack's `loss_fn`."""
    z_loss = stack.z_loss if context.train else 0.0
    if isinstance(logits.operation, ChunkedLogits):
        nats = _from_chunks(options, stack, logits.operation, z_loss)
    else:
        nats = _from_logits(options, stack, logits, targets, z_loss)
    total = mtf.reduce_sum(mtf.to_float(nats) * token_weights(stack, targets))
    if options.loss == "masked_mean":
        return total / token_count(stack, whole_targets or targets)
    return total / stack.loss_denominator(targets, context.num_microbatches)


def _from_chunks(options: Layers, stack: Any, logits: ChunkedLogits, z_loss: float) -> Any:
    """Returns what `_from_logits` does, from each position's statistics."""
    expected = logits.of_target
    if smoothing := stack.label_smoothing:
        is_masked = options.mask_padded_vocabulary
        tokens = stack.output_vocab_size_unpadded - 1 if is_masked else stack.output_vocab_dim.size
        expected = expected * (1 - smoothing) + logits.total * (smoothing / tokens)
    return logits.log_sum - expected + z_loss * mtf.square(logits.log_sum)


def _from_logits(options: Layers, stack: Any, logits: Any, targets: Any, z_loss: float) -> Any:
    """Returns each token's loss, with label smoothing and z-loss."""
    in_float32 = options.float32_loss
    if in_float32 is None:
        in_float32 = options.loss == "masked_mean" or logits.dtype == tf.float16
    logits = mtf.to_float(logits) if in_float32 else logits
    vocab = logits.shape.dims[-1]

    wanted = mtf.one_hot(mtf.maximum(targets, 0), vocab, dtype=logits.dtype)
    if smoothing := stack.label_smoothing:
        spread = 1 / vocab.size
        if options.mask_padded_vocabulary:
            is_real = mtf.cast(real_tokens(stack, vocab, logits.mesh), logits.dtype)
            spread = is_real / (stack.output_vocab_size_unpadded - 1)
        wanted = wanted * (1 - smoothing) + spread * smoothing
    return mtf.layers.softmax_cross_entropy_with_logits(logits, wanted, vocab, z_loss)
