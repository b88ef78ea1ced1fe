"""A KV cache that each decoding step reads once and never copies.

Mesh TensorFlow's layers rewrite the whole cache to add a position, and keep it in a layout that
must be transposed for each product. Its beam search also copies the cache to reorder the beams.
Here the same layers get a cache with the heads outermost, which is written in place. Each beam
writes to its own slot and attends to all slots, through a mask that shows only its ancestors.

The state of any other kind of layer is left to Mesh TensorFlow.
"""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import mesh_tensorflow as mtf
import tensorflow.compat.v1 as tf
from mesh_tensorflow.transformer import attention

from mtf_model.layers import transformer_internals
from mtf_model.layers.compiler_hints import Written

_BEAM, _SLOT, _MEMORY = "beam", "beam_slot", "memory_length"
# Without a dimension that the keys lack, q times k would lower to a much slower reduction.
_ONE_QUERY = mtf.Dimension("one_query", 1)


class AttentionCache:
    """Manages the KV cache of one decoding loop, while that loop's graph is built.

    Attributes:
        places: The indices, among the decoder's states, of the keys and values that are kept here.
        ancestry: In beam search, float32 [batch, beam, memory_length]: the slot that holds each
            of a beam's positions. It is set before a step, and has that step's position after it.
    """

    def __init__(self, rows_in_step: bool) -> None:
        """`rows_in_step` says that all rows are at one position, as they are with no prompts."""
        self.places: list[int] = []
        self.ancestry: Any = None
        self._rows_in_step = rows_in_step

    def active(self) -> contextlib.AbstractContextManager[None]:
        return transformer_internals.wrapping_attention(self._attend)

    def first_ancestry(self, beams: Any) -> Any:
        """Returns `ancestry` before the first step, for ids of shape [batch, beam, length]."""
        batch, beam, length = beams.shape.dims
        slots = mtf.range(beams.mesh, beam, tf.float32)
        return mtf.broadcast(slots, [batch, beam, mtf.Dimension(_MEMORY, length.size)])

    def _attend(
        self,
        attend: Callable[..., Any],
        q: Any,
        k: Any,
        v: Any,
        memory_length_dim: Any,
        key_dim: Any,
        value_dim: Any,
        bias: Any = None,
        *others: Any,
        context: Any = None,
        **options: Any,
    ) -> Any:
        """Wraps attention: lays out the cache at the prefill, and writes to it at each step."""
        kind = transformer_internals.plain_attention_kind(context, k, v)
        memory, wanted = memory_length_dim, q.shape - key_dim + value_dim
        if kind and context.mode == "first_part":
            laid_out = [ending_in(k, key_dim.name, _MEMORY, _BEAM)]
            laid_out += [ending_in(v, _MEMORY, _BEAM, value_dim.name)]
            if kind == "self":
                self.places += range(len(context.new_states))[-2:]
                context.new_states[-2:] = laid_out
            else:
                context.constant_states[-1] = (*laid_out, memory)
        elif kind:
            # A flash or sparse layer did not come through here in the prefill, so it has no place.
            if kind == "self" and len(context.new_states) - 1 in self.places:
                k, v = context.new_states[-2:] = [self._written(x, context) for x in (k, v)]
                if self.ancestry is not None:
                    k, v, bias, memory = self._all_slots(k, v, bias, memory, context)
            own = (q.shape - k.shape).dims or [_ONE_QUERY]
            q = mtf.broadcast(q, [*(q.shape - own - key_dim), *own, key_dim])
        result = attend(
            q, k, v, memory, key_dim, value_dim, bias, *others, context=context, **options
        )
        if kind and context.mode == "incremental":
            return mtf.reduce_sum(result, output_shape=wanted)
        return result

    def _written(self, cache: Any, context: Any) -> Any:
        if not self._rows_in_step and context.position.size > 1:
            return cache
        old, new = transformer_internals.parts_of_cache(cache)
        if "position" not in context.cache:
            context.cache["position"] = mtf.reduce_max(context.position)
        return Written(cache, old, new, context.cache["position"]).outputs[0]

    def _all_slots(
        self, k: Any, v: Any, bias: Any, memory: Any, context: Any
    ) -> tuple[Any, Any, Any, Any]:
        """Returns attention's arguments with the slots of an example joined into one memory."""
        beam = k.shape.get_dim_by_name(_BEAM)
        slot, joined = (
            mtf.Dimension(_SLOT, beam.size),
            mtf.Dimension(_MEMORY, beam.size * memory.size),
        )
        if "ancestors" not in context.cache:
            is_past = mtf.less(mtf.range(k.mesh, memory, tf.int32), context.position)
            own = mtf.range(k.mesh, beam, tf.float32)
            self.ancestry = mtf.where(is_past, self.ancestry, own, self.ancestry.shape)
            visible = mtf.equal(self.ancestry, mtf.range(k.mesh, slot, tf.float32))
            context.cache["ancestors"] = attention.visibility_mask_to_attention_bias(
                visible, bias.dtype
            )
        bias = ending_in(bias + context.cache["ancestors"], _BEAM, _MEMORY, _SLOT)
        k, v = (mtf.replace_dimensions(x, [memory, beam], joined) for x in (k, v))
        return k, v, mtf.replace_dimensions(bias, [memory, slot], joined), joined

    def apart(self, states: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        """Returns those of the decoder's states that are kept here, and the others."""
        others = [state for place, state in enumerate(states) if place not in self.places]
        return [states[place] for place in self.places], others

    def together(self, kept: Sequence[Any], others: Sequence[Any]) -> list[Any]:
        """Undoes `apart`."""
        states = list(others)
        for place, state in zip(self.places, kept, strict=True):
            states.insert(place, state)
        return states


def ending_in(x: Any, *names: str) -> Any:
    """Moves those of the named dimensions that a tensor has to its end, in this order."""
    last = [dimension for name in names for dimension in x.shape.dims if dimension.name == name]
    return mtf.transpose(x, [*(x.shape - last), *last])
