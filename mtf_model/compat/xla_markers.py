"""XLA's own operations, which TensorFlow can emit but does not export."""

from typing import Any

from tensorflow.compiler.tf2xla.python import xla


def barrier(tensor: Any) -> Any:
    """Returns the tensor, and keeps XLA from rewriting across this point."""
    (result,) = xla.optimization_barrier(tensor)
    result.set_shape(tensor.shape)
    return result
