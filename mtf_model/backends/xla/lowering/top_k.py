"""The lowering rule for top-k."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax

from mtf_model.backends.xla.lowering import primitives
from mtf_model.backends.xla.lowering.nodes import Call, Value
from mtf_model.backends.xla.lowering.translation import Translation
from mtf_model.layers import mesh_internals

_BLOCK = 128
_FEWEST_BLOCKS_FOR_EACH = 8


def top_k(translation: Translation, operation: Any) -> Sequence[Value]:
    settings = (*mesh_internals.settings(operation), translation.target.is_one_cpu)
    return translation.add(_top_k, settings, operation.inputs, operation.outputs)


def _top_k(call: Call, among: Any, on_one_cpu: bool, x: Any) -> Any:
    *rows, (_, k) = call.outputs[0].dims
    x = primitives.aligned(x, call.inputs[0].dims, (*rows, among))
    return largest(x, k, on_one_cpu)


def largest(x: Any, k: int, on_one_cpu: bool) -> tuple[Any, Any]:
    """Returns the k largest values along the last axis, in falling order, and their indices."""
    blocks, rest = divmod(x.shape[-1], _BLOCK)
    if on_one_cpu and not rest and blocks >= _FEWEST_BLOCKS_FOR_EACH * k:
        return _by_blocks(x, k)
    if k == 1:
        return jnp.max(x, -1, keepdims=True), lax.argmax(x, x.ndim - 1, "int32")[..., None]
    return lax.top_k(x, k)


def _by_blocks(x: Any, k: int) -> tuple[Any, Any]:
    """Returns the top k on a CPU, where XLA's top-k is scalar code but a maximum is vectorized.

    The k largest values lie in the k blocks with the largest maxima, so only those are searched.
    """
    *rows, _ = x.shape
    blocks = x.reshape(*rows, -1, _BLOCK)
    # The blocks are sorted by index, so that a tie goes to the first value, as in a plain top-k.
    chosen = -lax.top_k(-lax.top_k(jnp.max(blocks, -1), k)[1], k)[0]
    candidates = jnp.take_along_axis(blocks, chosen[..., None], -2, mode="clip")
    values, places = lax.top_k(candidates.reshape(*rows, -1), k)
    starts = jnp.take_along_axis(chosen, places // _BLOCK, -1, mode="clip") * _BLOCK
    return values, starts + places % _BLOCK
