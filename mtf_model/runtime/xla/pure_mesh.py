"""A Mesh TensorFlow mesh with no state: variables are arguments, and assignments are results."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import mesh_tensorflow as mtf
import tensorflow.compat.v1 as tf

from mtf_model.errors import UsageError
from mtf_model.runtime.xla import cpu_products

_NEW_VALUE = {
    mtf.assign_slice: lambda old, value: value,
    mtf.assign_add_slice: lambda old, value: old + value,
    mtf.assign_sub_slice: lambda old, value: old - value,
}
# TensorFlow runs a compiler pipeline of its own, for 5 ms, to lower each one of these.
_QUICKER_TO_LOWER: tuple[tuple[Any, Callable[..., Any]], ...] = (
    (tf.math.reciprocal, lambda x: tf.raw_ops.Inv(x=x)),
    (tf.nn.relu, lambda x: tf.maximum(x, tf.zeros([], x.dtype))),
)


class PureMesh(mtf.placement_mesh_impl.PlacementMeshImpl):  # type: ignore[misc]
    """Lowers a graph for one device that holds every tensor whole. XLA splits it afterwards.

    Attributes:
        assigned: The new value of each variable that the graph assigns to.
    """

    def __init__(self, state: Mapping[str, Any], platform: str) -> None:
        super().__init__([], [], [""])
        self.einsum = cpu_products.einsum if platform == "cpu" else tf.einsum
        self.assigned: dict[str, Any] = {}
        self.LaidOutVariable = functools.partial(_Argument, state)

    def slicewise(self, fn: Callable[..., Any], *inputs: Any) -> Any:
        # With one slice there is no need for a device and a variable scope around each
        # operation, which take a large share of the time to trace.
        slices = [
            x.tensor_list[0] if isinstance(x, self.LaidOutTensor) else x
            for x in mtf.convert_args_to_laid_out_tensors(inputs)
        ]
        result = next((same for slow, same in _QUICKER_TO_LOWER if fn is slow), fn)(*slices)
        if isinstance(result, tuple):
            return tuple(self.LaidOutTensor([part]) for part in result)
        return self.LaidOutTensor([result])


class _Argument:
    """A variable that reads from the function's arguments."""

    def __init__(self, state: Mapping[str, Any], variable: Any, mesh: PureMesh) -> None:
        self._name = variable.name
        self._mesh = mesh
        self._value = state[variable.name]

    @property
    def laid_out_tensor(self) -> Any:
        return self._mesh.LaidOutTensor([self._mesh.assigned.get(self._name, self._value)])

    def assign_to_slices(self, assign_fn: Callable[..., Any], values: list[Any]) -> Any:
        if assign_fn not in _NEW_VALUE:
            raise UsageError(
                f"{self._name} is assigned with assign_fn={assign_fn.__name__}, which the xla "
                "runtime cannot trace. Use mtf.assign or mtf.assign_sub, or runtime='estimator'."
            )
        (old,), (value,) = self.laid_out_tensor.tensor_list, values
        self._mesh.assigned[self._name] = _NEW_VALUE[assign_fn](old, tf.cast(value, old.dtype))
        return []
