"""Predicts which activations stay in memory for the backward pass, and which are recomputed."""

from typing import Any

import mesh_tensorflow as mtf

from mtf_model.compat.mesh_graph import FixedLoop, FusedProducts, is_matrix_product
from mtf_model.layers.compiler_hints import Marker, ToHost


def is_worth_keeping(operation: Any) -> bool:
    """Returns whether an operation's output is stored. Cheap elementwise results are not."""
    if isinstance(operation, mtf.AddOperation):
        return bool(operation.inputs[0].shape == operation.inputs[1].shape)
    is_costly = isinstance(operation, mtf.ReduceOperation | mtf.Conv2dOperation | Marker)
    is_a_loop = isinstance(operation, FusedProducts | FixedLoop)
    return is_costly or is_a_loop or not operation.inputs or is_matrix_product(operation)


def is_offloaded(tensor: Any) -> bool:
    """Returns whether a tensor waits for the backward pass in host memory."""
    return isinstance(tensor.operation, ToHost)
