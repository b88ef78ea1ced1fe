"""Predicts which activations stay in memory for the backward pass, and which are recomputed."""

from typing import Any

import mesh_tensorflow as mtf

from mtf_model.layers.compiler_hints import Marker, ToHost
from mtf_model.layers.mesh_internals import FixedLoop, FusedProducts, is_matrix_product

# An activation function, such as GELU, is a chain of at most this many operations.
_MAX_ACTIVATION_DEPTH = 8


def is_saved_for_backward(operation: Any) -> bool:
    """Returns whether an operation's output is stored. Cheap elementwise results are not."""
    if isinstance(operation, mtf.AddOperation):
        first, second = operation.inputs
        # A residual connection is stored, and a sum within a function such as GELU is not.
        return bool(first.shape == second.shape) and not _is_a_function_of(second, first)
    return _is_costly(operation) or not operation.inputs


def is_offloaded(tensor: Any) -> bool:
    """Returns whether a tensor waits for the backward pass in host memory."""
    return isinstance(tensor.operation, ToHost)


def _is_costly(operation: Any) -> bool:
    kinds = mtf.ReduceOperation | mtf.Conv2dOperation | Marker | FusedProducts | FixedLoop
    return isinstance(operation, kinds) or is_matrix_product(operation)


def _is_a_function_of(tensor: Any, source: Any, depth: int = _MAX_ACTIVATION_DEPTH) -> bool:
    """Returns whether a few cheap operations make a tensor from one other alone."""
    operation = tensor.operation
    if tensor is source or not depth or not operation.inputs or _is_costly(operation):
        return tensor is source
    return all(_is_a_function_of(each, source, depth - 1) for each in operation.inputs)
