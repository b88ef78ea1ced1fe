"""The arithmetic in a training step, counted from its graph."""

import math
from typing import Any

import mesh_tensorflow as mtf

from mtf_model.graph.outline import Outline
from mtf_model.graph.train import TrainStep


def training_flops(outline: Outline) -> int:
    """Counts the multiplications and additions in matrix products. Lookups cost nothing."""
    assert isinstance(outline.program, TrainStep)
    microbatches = outline.program.microbatches
    return sum(_flops(op) * (microbatches if loops else 1) for op, loops in outline.operations)


def is_matrix_product(operation: Any) -> bool:
    """Whether an operation is an einsum that is more than elementwise."""
    if not isinstance(operation, mtf.EinsumOperation):
        return False
    tensors = [*operation.inputs, *operation.outputs]
    return not any(_dimensions(operation) <= set(tensor.shape.dims) for tensor in tensors)


def _flops(operation: Any) -> int:
    is_lookup = any(isinstance(t.operation, mtf.OneHotOperation) for t in operation.inputs)
    if is_lookup or not is_matrix_product(operation):
        return 0
    return 2 * math.prod(dimension.size for dimension in _dimensions(operation))


def _dimensions(operation: Any) -> set[Any]:
    return {dimension for tensor in operation.inputs for dimension in tensor.shape.dims}
