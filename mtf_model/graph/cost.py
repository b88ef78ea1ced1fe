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


def _flops(operation: Any) -> int:
    if not isinstance(operation, mtf.EinsumOperation) or len(operation.inputs) < 2:
        return 0
    if any(isinstance(tensor.operation, mtf.OneHotOperation) for tensor in operation.inputs):
        return 0
    dimensions = {dimension for tensor in operation.inputs for dimension in tensor.shape.dims}
    if any(dimensions <= set(t.shape.dims) for t in [*operation.inputs, *operation.outputs]):
        return 0  # An elementwise product.
    return 2 * math.prod(dimension.size for dimension in dimensions)
