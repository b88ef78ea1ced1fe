"""The private parts of Mesh TensorFlow's transformers that our layers and decoding build on.

Each patch lasts only while one graph is being built.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import mesh_tensorflow as mtf
import tensorflow.compat.v1 as tf
from mesh_tensorflow.transformer import attention, transformer, transformer_layers
from mesh_tensorflow.transformer import utils as mtf_utils

from mtf_model.compat.patching import replaced


def own_sublayers(layer_stack: Any) -> tuple[list[Any], list[Any]]:
    """Returns a stack's per-layer sublayers and its final ones, as lists that may be edited."""
    layer_stack._sublayers_per_layer = list(layer_stack._sublayers_per_layer)
    layer_stack._sublayers_final = list(layer_stack._sublayers_final)
    return layer_stack._sublayers_per_layer, layer_stack._sublayers_final


def runs_layers_in_turn(layer_stack: Any) -> bool:
    """Returns whether a stack just calls its layers in order, with no custom gradient."""
    return (
        type(layer_stack).call is transformer.LayerStack.call and not layer_stack._recompute_grads
    )


def own_objective(stack: Any) -> tuple[bool, bool]:
    """Returns whether a Unitransformer has a `loss_fn`, and whether it has a `loss_denominator`."""
    return stack._loss_fn is not None, stack._loss_denominator is not None


def set_loss_fn(stack: Any, loss_fn: Callable[..., Any]) -> None:
    stack._loss_fn = loss_fn


def set_positions(stack: Any, is_learned: bool, longest: int) -> None:
    """Gives a Unitransformer a learned table of `longest` positions, or no absolute positions."""
    stack.positional_embedding = is_learned
    stack.sinusoid_positional_embedding = False
    stack.max_length_dim = mtf.Dimension("max_length", longest) if is_learned else None


def round_up_vocabulary(stack: Any, multiple: int) -> None:
    """Rounds up the sizes of a Unitransformer's vocabulary dimensions."""
    for name in ("input_vocab_dim", "output_vocab_dim"):
        if dim := getattr(stack, name):
            setattr(stack, name, mtf.Dimension(dim.name, dim.size + -dim.size % multiple))


def take_logits_from_embedding(stack: Any) -> bool:
    """Has a Unitransformer ask its embedding for the logits. Returns whether it did before."""
    was_tied = stack.shared_embedding_and_softmax_weights
    stack.shared_embedding_and_softmax_weights = True
    return was_tied


def set_relative_attention(layer: Any, kind: str | None) -> None:
    layer.relative_attention_type = kind


def mix_in(layer: Any, mixin: type, **attributes: Any) -> None:
    """Makes a layer an instance of a subclass of `mixin` and of its own class, in that order.

    The subclass has the name of the layer's class, since variables are named after that.
    """
    members = {**attributes, "__module__": mixin.__module__}
    layer.__class__ = type(type(layer).__name__, (mixin, type(layer)), members)


def wrap_layer_call(layer: Any, wrapper: Callable[..., Any]) -> None:
    """Sends each call of one layer through `wrapper(call, context, x)`."""
    layer.call = functools.partial(wrapper, layer.call)


def wrap_call(stack: Any, wrapper: Callable[..., Any]) -> None:
    """Sends each pass of a Unitransformer through `wrapper(call, context, inputs, [targets])`."""
    stack._call_internal = functools.partial(wrapper, stack._call_internal)


def make_shared_params_in(
    model: Any, context: Callable[[], contextlib.AbstractContextManager[Any]]
) -> None:
    """Has a Bitransformer make its shared embeddings inside a context."""
    make = model._shared_params

    def make_inside(*args: Any) -> Any:
        with context():
            return make(*args)

    model._shared_params = make_inside


def word_table(embedding: Any) -> Any:
    return embedding._embedding_weights


def relative_bias(layer: Any, context: Any) -> Callable[[Any], Any] | None:
    """Returns T5's bias as a function of distance, once the layer has made its table."""
    if layer.relative_attention_type is None:
        return None
    if layer.relative_attention_type == "bias":
        name = f"{tf.get_variable_scope().name}/relative_attention_bias"
        table = context.mesh.graph.name_to_variable[name].value
    else:
        table = next(
            t for key, t in context.cache.items() if key[:3] == ("self_attention_bias", None, None)
        )
    buckets = table.shape.dims[-1]
    is_bidirectional = not context.model.fully_autoregressive

    def bias(distance: Any) -> Any:
        bucket = transformer_layers._relative_position_bucket(
            distance, is_bidirectional, buckets.size
        )
        return mtf.gather(table, bucket, buckets)

    return bias


def mask_as_bias(visible: Any, dtype: Any) -> Any:
    """Returns a large negative bias where `visible` is false. The usual -1e9 overflows float16."""
    return mtf.cast(mtf.logical_not(visible), dtype) * (-1e4 if dtype == tf.float16 else -1e9)


def plain_attention_kind(context: Any, k: Any, v: Any) -> str | None:
    """Returns "self" or "encoder" if `k` and `v` are the KV cache of an unmodified layer's call."""
    if context is None or context.mode not in ("first_part", "incremental") or k is v:
        return None
    call = getattr(type(getattr(context, "current_layer", None)), "call", None)
    if call is transformer_layers.SelfAttention.call:
        return "self" if context.new_states[-2:] == [k, v] else None
    if call is transformer_layers.EncDecAttention.call:
        return "encoder" if any(state[:2] == (k, v) for state in _tuples(context)) else None
    return None


def _tuples(context: Any) -> list[tuple[Any, ...]]:
    return [state for state in context.constant_states if isinstance(state, tuple)]


def parts_of_cache(cache: Any) -> tuple[Any, Any]:
    """Returns `old` and `new` of `SelfAttention`'s `old * (1 - one_hot) + new * one_hot`."""
    old, new = (term.operation.inputs[0] for term in cache.operation.inputs)
    return old, new


# Joins each example's inputs and targets into one sequence, for `delimited_lm`.
join_inputs_and_targets = mtf_utils._dynamic_text2self


def diverting_loss(
    stack: Any, receive: Callable[[Any, Any, Any], None]
) -> contextlib.AbstractContextManager[None]:
    """Hands a Unitransformer's loss to `receive(logits, targets, loss)`, and not to its caller.

    The loss that `call_simple` returns is then only the layers' auxiliary losses. For an ensemble,
    `receive` gets each member's logits, whereas `call_simple` returns their mixture.
    """
    compute = stack._compute_loss

    def compute_and_divert(context: Any, logits: Any, targets: Any, vocab_dim: Any) -> Any:
        loss = compute(context, logits, targets, vocab_dim)
        receive(logits, targets, loss)
        return mtf.zeros_like(loss)

    return replaced(stack, "_compute_loss", compute_and_divert)


def editing_logits(
    stack: Any, edit: Callable[[Any, Any], Any]
) -> contextlib.AbstractContextManager[None]:
    """Passes the logits of each call of a Unitransformer through `edit(context, logits)`.

    Our sampling needs this. Mesh TensorFlow's has no top-p, and its draws depend on the batch.
    """
    call = stack._call_internal

    def call_and_edit(context: Any, *args: Any, **kwargs: Any) -> Any:
        return edit(context, call(context, *args, **kwargs))

    return replaced(stack, "_call_internal", call_and_edit)


def wrapping_attention(wrapper: Callable[..., Any]) -> contextlib.AbstractContextManager[None]:
    """Sends dot-product attention through `wrapper(attention, *its_arguments)`."""
    return replaced(attention, "attention", functools.partial(wrapper, attention.attention))


def wrapping_beam_search(wrapper: Callable[..., Any]) -> contextlib.AbstractContextManager[None]:
    """Sends a Unitransformer's beam search through `wrapper(beam_search, *its_arguments)`.

    `Unitransformer.beam_search` drops the scores and all but the best beam, and takes no prompt.
    """
    search = mtf.beam_search.beam_search
    return replaced(
        mtf.beam_search, "beam_search", lambda *args, **kwargs: wrapper(search, *args, **kwargs)
    )


def finite_masks() -> contextlib.AbstractContextManager[None]:
    """Makes attention's masks work in float16 too."""
    return replaced(attention, "visibility_mask_to_attention_bias", mask_as_bias)


class _FirstPartBuilt(BaseException):
    """Leaves a decoding method early. Gin would rewrite a plain `Exception` on its way out."""


def first_part(decoder: Any, decode: Callable[[], Any]) -> Any:
    """Runs `decode` up to its loop, and returns the `Context` in which it read the prompt."""
    contexts = []

    def leave(context: Any, _: Any) -> Any:
        contexts.append(context)
        raise _FirstPartBuilt

    with contextlib.suppress(_FirstPartBuilt), editing_logits(decoder, leave):
        decode()
    return contexts[0]


def shared_params(model: Any, mesh: Any, variable_dtype: Any) -> Any:
    """Returns the embeddings that a Bitransformer's stacks share."""
    return model._shared_params(mesh, variable_dtype)


def logits_of(decoder: Any, context: Any, ids: Any) -> Any:
    """Runs one pass of a Unitransformer, in whatever mode the context has."""
    return decoder._call_internal(context, ids)


def editing_attention_logits(edit: Callable[[Any], Any]) -> contextlib.AbstractContextManager[None]:
    """Passes the logits of one call of `attention.attention` through `edit`.

    That function's only `us_einsum` is the product of the queries and the keys.
    """
    product = mtf.layers.us_einsum
    return replaced(mtf.layers, "us_einsum", lambda *args, **kwargs: edit(product(*args, **kwargs)))
