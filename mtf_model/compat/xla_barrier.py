"""XLA's optimization barrier, which TensorFlow can emit but does not export."""

from typing import Any

from tensorflow.compiler.tf2xla.python import xla


def barrier(*tensors: Any) -> list[Any]:
    """Returns the tensors, and keeps XLA from rewriting or scheduling across this point."""
    results = xla.optimization_barrier(*tensors)
    for result, tensor in zip(results, tensors, strict=True):
        result.set_shape(tensor.shape)
    return list(results)
