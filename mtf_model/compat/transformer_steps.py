"""Runs the passes of Mesh TensorFlow's decoding one at a time, outside its own loop."""

import contextlib
from collections.abc import Callable
from typing import Any

from mtf_model.compat import transformer_hooks


class _FirstPartBuilt(BaseException):
    """Leaves a decoding method early. Gin would rewrite a plain `Exception` on its way out."""


def first_part(decoder: Any, decode: Callable[[], Any]) -> Any:
    """Runs `decode` up to its loop, and returns the `Context` in which it read the prompt."""
    contexts = []

    def leave(context: Any, _: Any) -> Any:
        contexts.append(context)
        raise _FirstPartBuilt

    with contextlib.suppress(_FirstPartBuilt), transformer_hooks.editing_logits(decoder, leave):
        decode()
    return contexts[0]


def shared_params(model: Any, mesh: Any, variable_dtype: Any) -> Any:
    """Returns the embeddings that a Bitransformer's stacks share."""
    return model._shared_params(mesh, variable_dtype)


def logits_of(decoder: Any, context: Any, ids: Any) -> Any:
    """Runs one pass of a Unitransformer, in whatever mode the context has."""
    return decoder._call_internal(context, ids)
