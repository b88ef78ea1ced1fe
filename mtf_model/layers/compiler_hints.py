"""Operations that tell a compiler when to compute a tensor and where each layer begins.

In TensorFlow they pass their inputs through. The xla runtime has a lowering rule for each.
"""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import mesh_tensorflow as mtf
import tensorflow.compat.v1 as tf

from mtf_model.layers import mesh_internals


class Marker(mesh_internals.Operation):
    """An identity operation: it has an output for each input, with the same value."""

    def __init__(self, inputs: Sequence[Any]) -> None:
        super().__init__(inputs, [(x.shape, x.dtype) for x in inputs], type(self).__name__)

    def gradient(self, grad_ys: list[Any]) -> list[Any]:
        return grad_ys

    def lower(self, lowering: Any) -> None:
        self.lower_as(lambda *slices: tf.identity_n(slices), lowering)

    def lower_as(self, function: Any, lowering: Any) -> None:
        """Lowers with a function from one device's slices of the inputs to those of the outputs."""
        values = lowering.mesh_impl(self).slicewise(
            lambda *slices: tuple(function(*slices)), *(lowering.tensors[x] for x in self.inputs)
        )
        for output, value in zip(self.outputs, values, strict=True):
            lowering.set_tensor_lowering(output, value)


class Barrier(Marker):
    """An optimization barrier: a compiler may not fuse, reorder or share work across it."""


class ToHost(Marker):
    """Offloads a tensor to pinned host memory. It must pass through `ToDevice` to be used again."""


class ToDevice(Marker):
    """Brings an offloaded tensor back to its device."""


class Resplit(mtf.ReshapeOperation):  # type: ignore[misc]
    """Renames a dimension, and forces the sharding that the layout rules give the new name."""

    def __init__(self, x: Any, old: Any, name: str) -> None:
        new = mtf.Dimension(name, old.size)
        super().__init__(x, mtf.replace_dimensions(x.shape, old, new), name="resplit")


class Written(Marker):
    """Marks a KV cache as `old` with `new` written at one position, so XLA can write in place."""

    def __init__(self, cache: Any, old: Any, new: Any, position: Any) -> None:
        (length,) = (cache.shape - new.shape).dims
        self.axis = cache.shape.dims.index(length)
        super().__init__([cache, old, mtf.transpose(new, cache.shape - length), position])


class Scattered(Marker):
    """Writes to a KV cache at different slots in each row, in a way that XLA can do in place.

    `places`, [batch, count], are distinct indices along the cache's dimension `along`. An index
    outside it writes nothing. `new` has the cache's dimensions, with `count` for `along`.
    """

    def __init__(self, old: Any, new: Any, places: Any, along: Any) -> None:
        count = places.shape.dims[-1]
        self.axis = old.shape.dims.index(along)
        new = mtf.broadcast(new, mtf.replace_dimensions(old.shape, along, count))
        chosen = mtf.one_hot(places, along, dtype=old.dtype)
        kept = old * (1 - mtf.reduce_sum(chosen, reduced_dim=count))
        super().__init__([kept + mtf.einsum([new, chosen], old.shape), old, new, places])
        self.result = self.outputs[0]


class Attended(Marker):
    """Marks `result` as softmax(q . k + bias) . v, so that one kernel can compute it.

    `kv_rows`, int32 [batch], names for each row another whose keys and values equal its own. A
    kernel may read that row's, which are then already in the processor's cache.
    """

    def __init__(
        self, result: Any, q: Any, k: Any, v: Any, bias: Any, memory: Any, kv_rows: Any = None
    ) -> None:
        super().__init__([result, q, k, v, bias, *([] if kv_rows is None else [kv_rows])])
        self.memory, self.result = memory, self.outputs[0]


def marked_attention(
    attend: Callable[..., Any],
    q: Any,
    k: Any,
    v: Any,
    memory_length_dim: Any,
    key_dim: Any,
    value_dim: Any,
    bias: Any = None,
    *others: Any,
    kv_rows: Any = None,
    **options: Any,
) -> Any:
    """Wraps attention, and marks it if nothing but a bias comes between its product and softmax."""
    known = len(q.graph.operations)
    result = attend(q, k, v, memory_length_dim, key_dim, value_dim, bias, *others, **options)
    product, after, *_ = q.graph.operations[known:]
    is_plain = product.inputs == [q, k] and after.inputs == [*product.outputs, bias]
    has_channels_last = [x.shape.dims[-1] for x in (q, k, v)] == [key_dim, key_dim, value_dim]
    if not is_plain or not has_channels_last or others or options.get("extra_logit") is not None:
        return result
    return Attended(result, q, k, v, bias, memory_length_dim, kv_rows).result


class Live(Marker):
    """Marks token ids with `is_live`, which is false for padding that affects no other position.

    Products of what comes from these ids may then skip the padding. Where marks meet, as an
    encoder's and a decoder's do, the later one holds.
    """

    def __init__(self, ids: Any, is_live: Any) -> None:
        super().__init__([ids, mtf.broadcast(is_live, ids.shape)])
        self.result = self.outputs[0]


def live_until_padding(ids: Any) -> Any:
    """Marks the ids of each row, [batch, length], as `Live` up to the last one that is not 0."""
    length = ids.shape.dims[-1]
    places = mtf.range(ids.mesh, length, tf.int32)
    last = mtf.reduce_max(mtf.to_int32(mtf.not_equal(ids, 0)) * places, reduced_dim=length)
    return Live(ids, mtf.less_equal(places, last)).result


class HasOutliers(Marker):
    """Marks rows in which a few channels are so large that 8 bits would lose the others."""


class CrossEntropy(Marker):
    """Marks `nats` as -log softmax(logits)[targets], so that one kernel can read the logits.

    If it `is_only_reader` of the logits, they need never be in memory all at once. Nothing may
    read the nats of a target of 0, which is padding.
    """

    def __init__(self, nats: Any, logits: Any, targets: Any, is_only_reader: bool) -> None:
        super().__init__([nats, logits, targets])
        self.result, self.is_only_reader = self.outputs[0], is_only_reader


class LayerStart(mtf.Operation):  # type: ignore[misc]
    """Marks the start of a layer. All operations up to the next mark belong to that layer."""

    def __init__(self, mesh: Any, layer: str, kind: str) -> None:
        super().__init__([], mesh, name="layer_start")
        self.layer, self.kind = layer, kind

    def lower(self, lowering: Any) -> None:
        pass


class Cuts:
    """Counts the layers of a forward pass. `boundaries` has each later stage's first layer."""

    def __init__(self, boundaries: Collection[int] = ()) -> None:
        self._boundaries = boundaries
        self._count = 0

    def begin_layer(self, mesh: Any, name: str, kind: str) -> None:
        LayerStart(mesh, name, kind)
        self._count += 1

    @property
    def is_last_of_its_stage(self) -> bool:
        return self._count in self._boundaries
