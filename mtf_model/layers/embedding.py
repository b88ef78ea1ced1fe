"""The input and output of a stack: token embeddings, token-type embeddings and the logits."""

import copy
import functools
from typing import Any

import mesh_tensorflow as mtf
import tensorflow.compat.v1 as tf

from mtf_model.layers import transformer_internals
from mtf_model.layers.activations import soft_cap
from mtf_model.layers.chunks import ChunkedLogits
from mtf_model.layers.compiler_hints import HasOutliers, Resplit
from mtf_model.layers.examples import example_starts, take
from mtf_model.layers.kernels import Kernel
from mtf_model.layers.options import Layers


class Embedding:
    """Wraps a `VocabEmbedding` to apply `Layers`. It computes the logits, tied or untied."""

    def __init__(self, words: Any, options: Layers, is_tied: bool, targets: Any = None) -> None:
        self._words, self._options, self._is_tied = words, options, is_tied
        self._targets = targets

    def ids_to_embedding(self, ids: Any, context: Any) -> Any:
        options = self._options
        if options.start_token and context.model.autoregressive:
            start = mtf.constant(ids.mesh, options.start_token, dtype=ids.dtype)
            words = mtf.where(mtf.equal(ids, 0), start, ids, ids.shape)
        else:
            words = ids
        x = self._words.ids_to_embedding(words, context)
        if options.scale_embeddings:
            x *= context.model.model_dim.size**0.5
        if not options.train_start_token and context.model.autoregressive:
            x = mtf.where(mtf.equal(ids, 0), mtf.stop_gradient(x), x, x.shape)
        if not options.token_types:
            return x
        model, types = context.model, mtf.Dimension("token_types", options.token_types)
        table = mtf.layers.embedding_weights(
            x.mesh,
            types,
            model.model_dim,
            context.variable_dtype,
            "token_type_embedding",
            model.ensemble_dim,
        )
        kinds = mtf.minimum(
            _separators_before(ids, options.token_type_separator, context), types.size - 1
        )
        return x + mtf.gather(table, kinds, types, output_shape=x.shape)

    def hidden_to_logits(self, hidden: Any, context: Any) -> Any:
        options, model = self._options, context.model
        if not options.chunked_logits or self._targets is None:
            return self._logits(context, hidden)
        if options.mask_padded_vocabulary:
            is_real = mtf.to_float(real_tokens(model, model.output_vocab_dim, hidden.mesh))
        else:
            is_real = mtf.ones(hidden.mesh, [model.output_vocab_dim])
        project = functools.partial(self._logits, context)
        chunked = ChunkedLogits(project, hidden, self._targets, options.logits_chunk, is_real)
        return chunked.outputs[0]

    def _logits(self, context: Any, hidden: Any) -> Any:
        model, vocab = context.model, context.model.output_vocab_dim
        if self._options.chunked_logits and self._targets is not None:
            context = copy.copy(context)
            context.length_dim = hidden.shape.get_dim_by_name(context.length_dim.name)
        # A few channels of GPT-2's last layer norm are hundreds of times as large as the others.
        if self._options.has_layer_norm and context.encoder_output is None and not context.train:
            (hidden,) = HasOutliers([hidden]).outputs
        if not self._is_tied:
            logits = mtf.layers.dense(
                hidden,
                vocab,
                [model.model_dim],
                use_bias=False,
                variable_dtype=context.variable_dtype,
                name="logits",
            )
        elif self._options.scale_tied_logits:
            logits = self._words.hidden_to_logits(hidden, context)
        else:
            table = transformer_internals.word_table(self._words)
            logits = mtf.einsum([hidden, table], reduced_dims=[model.model_dim])
        if self._options.logits_bias:
            logits += mtf.get_variable(
                hidden.mesh,
                "logits_bias",
                mtf.Shape([*model.ensemble_dims, vocab]),
                context.variable_dtype,
                initializer=tf.zeros_initializer(),
                trainable=False,
            )
        if self._options.logits_cap:
            logits = soft_cap(logits, self._options.logits_cap)
        if self._options.mask_padded_vocabulary:
            logits += transformer_internals.mask_as_bias(
                real_tokens(model, vocab, hidden.mesh), logits.dtype
            )
        # Decoding picks its tokens from the split logits, and returns none.
        if self._options.gather_logits and context.new_states is None:
            return Resplit(logits, vocab, "whole_vocab").outputs[0]
        return logits


def real_tokens(stack: Any, vocab: Any, mesh: Any) -> Any:
    """Returns a boolean [vocab]: false for id 0, and for the rows that only pad the table."""
    ids = mtf.range(mesh, vocab, tf.int32)
    return mtf.logical_and(mtf.greater(ids, 0), mtf.less(ids, stack.output_vocab_size_unpadded))


def _separators_before(ids: Any, separator: int, context: Any) -> Any:
    """Returns the number of separators before each token in its example, int32 [batch, length].

    While decoding, the running count is kept among the decoder's states.
    """
    is_separator = mtf.to_float(mtf.equal(ids, separator))
    if context.mode == "incremental":
        (count,) = context.get_states(1)
        context.record_new_states([count + is_separator])
        return mtf.to_int32(count)

    length = context.length_dim
    running = mtf.slicewise(
        Kernel(_sum_of_earlier), [is_separator], splittable_dims=ids.shape.dims[:-1]
    )
    if context.mode == "first_part":
        context.record_new_states([mtf.gather(running, context.initial_position, length)])
    starts = example_starts(context, context.sequence_id)
    return mtf.to_int32(running - take(running, starts, length, (ids.shape - length).dims))


def _sum_of_earlier(xp: Any, x: Any) -> Any:
    return xp.cumsum(x, -1) - x
