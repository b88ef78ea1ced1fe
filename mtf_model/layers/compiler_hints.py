"""Operations that change no value, and tell a compiler when and where tensors should exist.

TensorFlow passes their inputs through. The xla runtime has a rule for each.
"""

from collections.abc import Sequence
from typing import Any

import mesh_tensorflow as mtf
import tensorflow.compat.v1 as tf

from mtf_model.compat import mesh_graph


class Marker(mesh_graph.Operation):
    """Has an output for each input, with the same value."""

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
    """No output is used before all inputs exist, and none is known to equal its input."""


class ToHost(Marker):
    """Its output is in pinned host memory, and must come back through `ToDevice` to be used."""


class ToDevice(Marker):
    pass


class Resplit(mtf.ReshapeOperation):  # type: ignore[misc]
    """Renames a dimension, and insists that the tensor is then split as the new name says."""

    def __init__(self, x: Any, old: Any, name: str) -> None:
        new = mtf.Dimension(name, old.size)
        super().__init__(x, mtf.replace_dimensions(x.shape, old, new), name="resplit")


class Written(Marker):
    """Passes on a cache, and notes that it is `old` but for `new` at one scalar position."""

    def __init__(self, cache: Any, old: Any, new: Any, position: Any) -> None:
        (length,) = (cache.shape - new.shape).dims
        self.axis = cache.shape.dims.index(length)
        super().__init__([cache, old, mtf.transpose(new, cache.shape - length), position])
