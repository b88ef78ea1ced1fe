"""Hooks into Mesh TensorFlow's transformers, for the values that they compute and do not return.

Each patch lasts only while one graph is being built.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import mesh_tensorflow as mtf
from mesh_tensorflow.transformer import attention
from mesh_tensorflow.transformer import utils as mtf_utils

from mtf_model.compat import transformer_parts
from mtf_model.compat.replacing import replaced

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


@contextlib.contextmanager
def steering_beam_search(
    go_on: Callable[..., Any], after_step: Callable[..., Any], carried: list[Any]
) -> Iterator[list[Any]]:
    """Replaces the condition of beam search's loop, edits its state, and collects the last.

    The built-in condition stops before the n best are known, so that they depend on the batch.
    The state is: step, live ids, live log-probabilities, finished ids, finished scores, finished
    flags, then the decoder's states.

    The tensors in `carried` go round the loop too, and are not reordered with the beams. The list
    holds their current values while a step is built, and the step puts the next ones in it.
    """
    namespace = mtf.beam_search.mtf
    while_loop = namespace.while_loop
    final_state: list[Any] = []

    def loop(_: Any, body: Callable[..., Any], inputs: list[Any], **options: Any) -> Any:
        def carrying(*state: Any) -> list[Any]:
            carried[:] = state[len(inputs) :]
            return [*after_step(*body(*state[: len(inputs)])), *carried]

        with replaced(namespace, "while_loop", while_loop):
            final_state.extend(while_loop(go_on, carrying, [*inputs, *carried], **options))
        return final_state

    with replaced(namespace, "while_loop", loop):
        yield final_state


def ending_beams_at_several_tokens() -> contextlib.AbstractContextManager[None]:
    """Lets beam search take a tuple of ids as its `eos_id`."""
    namespace = mtf.beam_search.mtf
    equal = namespace.equal

    def equal_to_any(ids: Any, tokens: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(tokens, tuple):
            return functools.reduce(mtf.logical_or, (equal(ids, token) for token in tokens))
        return equal(ids, tokens, *args, **kwargs)

    return replaced(namespace, "equal", equal_to_any)


def finite_masks() -> contextlib.AbstractContextManager[None]:
    """Makes attention's masks work in float16 too."""
    return replaced(attention, "visibility_mask_to_attention_bias", transformer_parts.mask_as_bias)
