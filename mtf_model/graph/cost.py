"""Counts the floating-point operations (FLOPs) of a training step from its graph."""

import math
from typing import Any

from mtf_model.compat import mesh_graph
from mtf_model.graph.outline import Outline
from mtf_model.graph.train import TrainStep


def training_flops(outline: Outline) -> int:
    """Counts the multiplications and additions in matrix products. Lookups cost nothing."""
    assert isinstance(outline.program, TrainStep)
    microbatches = outline.program.microbatches

    def repeats(loop: Any) -> int:
        return loop.repeats if isinstance(loop, mesh_graph.FixedLoop) else microbatches

    return (microbatches if outline.built.staging else 1) * sum(
        _flops(operation) * math.prod(map(repeats, loops))
        for operation, loops in outline.operations
    )


def _flops(operation: Any) -> int:
    if isinstance(operation, mesh_graph.FusedProducts):
        return operation.flops
    if not mesh_graph.is_matrix_product(operation) or mesh_graph.is_lookup(operation):
        return 0
    dimensions = {dimension for tensor in operation.inputs for dimension in tensor.shape.dims}
    return 2 * math.prod(dimension.size for dimension in dimensions)
