"""XLA's own operations, which TensorFlow can emit but does not export."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.compiler.tf2xla.python import xla
from tensorflow.python.compiler.xla.experimental import xla_sharding


def barrier(*tensors: Any) -> list[Any]:
    """Returns the tensors, and keeps XLA from rewriting or scheduling across this point."""
    results = xla.optimization_barrier(*tensors)
    for result, tensor in zip(results, tensors, strict=True):
        result.set_shape(tensor.shape)
    return list(results)


def move(target: str, tensor: Any) -> list[Any]:
    """Copies a tensor between memories. `target` is "MoveToHost" or "MoveToDevice"."""
    return [xla.custom_call([tensor], target, "", tensor.dtype, tensor.shape)]


def split(tensor: Any, mesh_shape: Sequence[int], axes: Sequence[int]) -> Any:
    """Has each dimension of a tensor split over the mesh axis at that index, or -1 for none."""
    devices = np.arange(np.prod(mesh_shape)).reshape(mesh_shape)
    if max(axes, default=-1) < 0:
        return xla_sharding.replicate(tensor, use_sharding_op=True)
    return xla_sharding.mesh_split(tensor, devices, list(axes), use_sharding_op=True)


def overwritten(old: Any, new: Any, axis: int, index: Any) -> Any:
    """Returns `old` with `new` at one index of an axis, in the same memory where it can."""
    start = [index if n == axis else 0 for n in range(old.shape.ndims)]
    return xla.dynamic_update_slice(old, tf.expand_dims(new, axis), tf.stack(start))
