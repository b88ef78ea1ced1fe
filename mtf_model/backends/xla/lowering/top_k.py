"""The lowering rule for top-k."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax

from mtf_model.backends.xla.lowering import primitives
from mtf_model.backends.xla.lowering.nodes import Call, Value
from mtf_model.backends.xla.lowering.translation import Translation
from mtf_model.layers import mesh_internals


def top_k(translation: Translation, operation: Any) -> Sequence[Value]:
    settings = mesh_internals.settings(operation)
    return translation.add(_top_k, settings, operation.inputs, operation.outputs)


def _top_k(call: Call, among: Any, x: Any) -> Any:
    *rows, (_, k) = call.outputs[0].dims
    x = primitives.aligned(x, call.inputs[0].dims, (*rows, among))
    return largest(x, k)


def largest(x: Any, k: int) -> tuple[Any, Any]:
    """Returns the k largest values along the last axis, in falling order, and their indices."""
    if k == 1:
        return jnp.max(x, -1, keepdims=True), lax.argmax(x, x.ndim - 1, "int32")[..., None]
    return lax.top_k(x, k)
