"""Hooks into Mesh TensorFlow's transformers, for the values that they compute and do not return.

Each patch lasts only while one graph is being built.
"""

import contextlib
import functools
from collections.abc import Callable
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


def finite_masks() -> contextlib.AbstractContextManager[None]:
    """Makes attention's masks work in float16 too."""
    return replaced(attention, "visibility_mask_to_attention_bias", transformer_parts.mask_as_bias)
