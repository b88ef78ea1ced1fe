"""Adds biases, rotary positions, and flash or sparse attention to Mesh TensorFlow's layers.

An adapted layer keeps its class's name, its variables, its KV cache and its dropout masks.
"""

import functools
from typing import Any

import mesh_tensorflow as mtf
import tensorflow.compat.v1 as tf
from mesh_tensorflow.transformer import attention, transformer_layers

from mtf_model.compat import transformer_parts
from mtf_model.errors import UsageError
from mtf_model.layers.flash import flash_attention
from mtf_model.layers.options import Layers
from mtf_model.layers.positions import rotary
from mtf_model.layers.sparse import Sparsity, sparse_attention
from mtf_model.layers.visibility import Visibility

_PLAIN_CALLS = (transformer_layers.SelfAttention.call, transformer_layers.EncDecAttention.call)
# These settings of a layer need the whole [length, memory_length] matrix of attention logits.
_DENSE_ONLY = ("attention_kwargs", "attention_func", "z_loss_coeff", "use_hyperprompt")


def adapt_attention(layer: Any, options: Layers, block: int) -> None:
    """Applies the options to one attention layer, in place. `block` is its block's index."""
    is_self = not isinstance(layer, transformer_layers.EncDecAttention)
    if options.positions:
        is_relative = is_self and options.positions == "relative"
        transformer_parts.set_relative_attention(layer, "bias_shared" if is_relative else None)
    is_sparse = is_self and (
        options.sparse_attention == "all"
        or (options.sparse_attention == "interspersed" and block % 2 == 1)
    )
    is_rotary = is_self and options.positions == "rotary"
    if is_sparse or options.attention != "dense":
        _check_core(layer, "sparse_attention" if is_sparse else "attention", options, is_self)
    elif not (is_rotary or options.attention_bias):
        return
    has_own_projections = (
        type(layer).make_params is not transformer_layers.SelfAttention.make_params
    )
    if (layer.shared_kv or has_own_projections) and (is_rotary or options.attention_bias):
        raise _cannot(layer, "positions" if is_rotary else "attention_bias", options, "projections")

    sparsity = Sparsity(options.sparse_window, options.sparse_first_tokens) if is_sparse else None
    transformer_parts.mix_in(layer, _Adapted, options=options, sparsity=sparsity, is_self=is_self)


def _check_core(layer: Any, option: str, options: Layers, is_self: bool) -> None:
    """Refuses flash or sparse attention for a layer that they would not reproduce."""
    if type(layer).call not in _PLAIN_CALLS:
        raise _cannot(layer, option, options, "call")
    for name in filter(functools.partial(getattr, layer), _DENSE_ONLY):
        raise _cannot(layer, option, options, name)
    supported = (None, "bias", "bias_shared") if is_self else (None,)
    if layer.relative_attention_type not in supported:
        raise _cannot(layer, option, options, "relative_attention_type")


def _cannot(layer: Any, option: str, options: Layers, part: str) -> UsageError:
    return UsageError(
        f"Layers.{option}={getattr(options, option)!r} cannot apply to {layer.name}, a "
        f"{type(layer).__name__} with its own {part}. Leave out one or the other."
    )


class _Adapted:
    """A mixin that overrides an attention layer's projections and its attention function."""

    options: Layers
    sparsity: Sparsity | None
    is_self: bool

    def make_params(self: Any, context: Any) -> Any:
        is_rotary = self.is_self and self.options.positions == "rotary"
        plain = super().make_params(context)  # type: ignore[misc]
        return _Projections(plain, context, self.options, is_rotary)

    @property
    def attention_fn(self: Any) -> Any:
        return functools.partial(_attend, self, super().attention_fn)  # type: ignore[misc]


def _attend(
    layer: Any,
    dense: Any,
    q: Any,
    k: Any,
    v: Any,
    memory_length_dim: Any,
    key_dim: Any,
    value_dim: Any,
    bias: Any,
    context: Any,
    **others: Any,
) -> Any:
    """Computes dense, sparse or flash attention. From `q` on, the arguments are `dense`'s."""
    options, sparsity = layer.options, layer.sparsity
    # A decoding step has one query, so its logits are small and dense attention is used.
    if context.mode == "incremental" or (options.attention == "dense" and not sparsity):
        if sparsity:
            allowed = sparsity.allows(
                context.position, mtf.range(q.mesh, memory_length_dim, tf.int32)
            )
            bias += attention.visibility_mask_to_attention_bias(allowed, bias.dtype)
        return dense(
            q, k, v, memory_length_dim, key_dim, value_dim, bias, context=context, **others
        )

    # Mesh TensorFlow's attention dropout drops a key for all queries at once. That equals dropout
    # on the values, which needs no matrix of weights.
    rows = q.shape - context.length_dim - key_dim
    if context.train and others["dropout_rate"]:
        v = mtf.broadcast(v, [*rows, memory_length_dim, value_dim])
        v = mtf.dropout(v, True, rate=others["dropout_rate"], noise_shape=v.shape - value_dim)
    visibility = _visibility(layer, context)
    if sparsity:
        return sparse_attention(q, k, v, key_dim, context, visibility, sparsity)
    dims = (context.length_dim, memory_length_dim, key_dim)
    whole_keys = options.attention == "chunked"
    return flash_attention(q, k, v, *dims, visibility, options.attention_block, whole_keys)


def _visibility(layer: Any, context: Any) -> Visibility:
    """Describes the layer's masks and relative bias without forming its dense bias matrix."""
    of_keys = mtf.layers.rename_length_to_memory_length
    if not layer.is_self:
        own = context.sequence_id
        if own is None or context.encoder_sequence_id is None:
            return Visibility()
        if not isinstance(own, mtf.Tensor):
            own = mtf.constant(context.mesh, own, dtype=tf.int32)
        return Visibility((own, context.encoder_sequence_id))

    ids = [x for x in (context.subsequence_id, context.sequence_id) if isinstance(x, mtf.Tensor)]
    is_ordered = context.read_priority is not None
    return Visibility(
        (ids[0], of_keys(ids[0])) if ids else None,
        (context.read_priority, of_keys(context.write_priority)) if is_ordered else None,
        context.model.fully_autoregressive,
        transformer_parts.relative_bias(layer, context),
    )


class _Projections:
    """Wraps an `AttentionParams`, to add biases and to apply rotary positions to q and k."""

    def __init__(self, plain: Any, context: Any, options: Layers, is_rotary: bool) -> None:
        self._plain, self._context, self._options = plain, context, options
        self._is_rotary = is_rotary

    def __getattr__(self, name: str) -> Any:
        return getattr(self._plain, name)

    def compute_q(self, x: Any) -> Any:
        plain = self._plain
        scale = 1.0 if plain.fold_scaling_into_initializer else plain.key_dim.size**-0.5
        return self._turned(self._biased(plain.compute_q(x), "q", plain.q_dims, scale))

    def compute_k(self, x: Any) -> Any:
        return self._turned(self._biased(self._plain.compute_k(x), "k", self._plain.k_dims))

    def compute_v(self, x: Any) -> Any:
        return self._biased(self._plain.compute_v(x), "v", self._plain.v_dims)

    def compute_output(self, x: Any, output_shape: Any = None) -> Any:
        output = self._plain.compute_output(x, output_shape)
        return self._biased(output, "o", [self._plain.output_dim])

    def _biased(self, x: Any, name: str, dims: list[Any], scale: float = 1.0) -> Any:
        if not self._options.attention_bias:
            return x
        shape = mtf.Shape([*self._context.model.ensemble_dims, *dims])
        dtype, zeros = self._context.variable_dtype, tf.zeros_initializer()
        return x + mtf.get_variable(x.mesh, f"{name}_bias", shape, dtype, initializer=zeros) * scale

    def _turned(self, x: Any) -> Any:
        if not self._is_rotary:
            return x
        position = self._context.position
        if "memory_length" in x.shape.dimension_names:
            position = mtf.layers.rename_length_to_memory_length(position)
        return rotary(x, position, self._plain.key_dim, self._options.rotary_base)
