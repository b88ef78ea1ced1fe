"""How a model's texts begin and end, and the tokens that its decoding must or must not write."""

from typing import Any

import mesh_tensorflow as mtf
import numpy as np
import tensorflow.compat.v1 as tf

from mtf_model.layers import transformer_internals
from mtf_model.layers.options import Layers

_END = 1
_NORMALIZERS = "normalizers before suppressing"


def hide_start(context: Any, ids: Any) -> None:
    """Changes a context's masks, so that no token attends to the start of its example.

    Mesh TensorFlow shifts the tokens right, and so each example's first input is id 0. With that
    position hidden, the others compute what a model with no start token does.
    """
    length = context.length_dim
    if context.mode == "incremental":
        is_hidden = mtf.logical_and(
            mtf.equal(mtf.range(ids.mesh, length, tf.int32), 0), mtf.greater(context.position, 0)
        )
        context.write_priority += mtf.to_int32(is_hidden) * length.size
        return
    # Each start becomes a segment of its own.
    segments = mtf.to_int32(mtf.equal(ids, 0))
    if isinstance(context.sequence_id, mtf.Tensor):
        segments += context.sequence_id * 2
    context.subsequence_id = segments


def with_first_tokens_as_prompts(targets: Any, segments: Any) -> Any:
    """Makes each example's first id negative, so that it is read but not scored."""
    length = targets.shape.dims[-1]
    if segments is None:
        is_first = mtf.equal(mtf.range(targets.mesh, length, tf.int32), 0)
    else:
        is_first = mtf.not_equal(segments, mtf.shift(segments, 1, length, wrap=False))
    return mtf.where(is_first, -mtf.abs(targets), targets, targets.shape)


def ending_after(end_tokens: tuple[int, ...], logits: Any, context: Any) -> Any:
    """Returns a decoding step's logits, with id 1 made certain where an end token was just written.

    Decoding stops only at id 1. Those of the end tokens that are in the prompt end nothing, so the
    prompt's length is kept among the decoder's states.
    """
    if context.mode == "first_part":
        context.record_new_states([mtf.to_float(context.initial_position)])
        return logits
    (prompt_length,) = context.get_states(1)
    context.record_new_states([prompt_length])
    matches = [mtf.to_int32(mtf.equal(context.inputs, token)) for token in end_tokens]
    is_written = mtf.greater(mtf.to_float(context.position), prompt_length)
    has_ended = mtf.logical_and(mtf.greater(mtf.add_n(matches), 0), is_written)
    return certain_where(has_ended, _END, logits)


def as_decoded(options: Layers, logits: Any, position: Any) -> Any:
    """Returns logits in which the model's forced first token, if it has one, is certain."""
    if not options.forced_first_token:
        return logits
    return certain_where(mtf.equal(position, 0), options.forced_first_token, logits)


def without_suppressed(options: Layers, logits: Any, context: Any) -> Any:
    """Returns a decoding step's logits, with the model's suppressed tokens barred."""
    if not options.suppressed_tokens:
        return logits
    vocab = logits.shape.dims[-1]
    context.cache[_NORMALIZERS] = mtf.reduce_logsumexp(mtf.to_float(logits), vocab)
    is_allowed = np.isin(np.arange(vocab.size), options.suppressed_tokens, invert=True)
    allowed = mtf.import_tf_tensor(logits.mesh, tf.constant(is_allowed.astype(np.int32)), [vocab])
    return logits + transformer_internals.mask_as_bias(mtf.greater(allowed, 0), logits.dtype)


def normalizers_before_suppressing(context: Any) -> Any:
    """Returns a step's log-sum-exp before tokens were suppressed, or None if none were.

    As in transformers, the other tokens keep the probabilities that the model gave them.
    """
    return context.cache.get(_NORMALIZERS)


def certain_where(condition: Any, token: int, logits: Any) -> Any:
    """Returns logits that give one token all the probability, in the rows that meet a condition."""
    is_it = mtf.equal(mtf.range(logits.mesh, logits.shape.dims[-1], tf.int32), token)
    certain = transformer_internals.mask_as_bias(is_it, logits.dtype)
    return mtf.where(condition, certain, logits, logits.shape)
