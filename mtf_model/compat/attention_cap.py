"""Caps attention's logits. Mesh TensorFlow has no step between its product and its bias."""

import contextlib
from collections.abc import Callable
from typing import Any

import mesh_tensorflow as mtf

from mtf_model.compat.replacing import replaced


def editing_attention_logits(edit: Callable[[Any], Any]) -> contextlib.AbstractContextManager[None]:
    """Passes the logits of one call of `attention.attention` through `edit`.

    That function's only `us_einsum` is the product of the queries and the keys.
    """
    product = mtf.layers.us_einsum
    return replaced(mtf.layers, "us_einsum", lambda *args, **kwargs: edit(product(*args, **kwargs)))
