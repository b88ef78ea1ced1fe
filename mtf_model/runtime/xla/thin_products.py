"""Quicker products of a few rows with a large matrix, which is most of decoding on a CPU.

XLA's CPU kernel repacks its right operand on every call, and with few rows that costs more than
the arithmetic. So matrices are kept transposed and made the left operand.
"""

import functools
import math
from collections.abc import Mapping
from typing import Any

import mesh_tensorflow as mtf
import tensorflow.compat.v1 as tf

from mtf_model.compat import mesh_graph, xla_markers
from mtf_model.graph.outline import Outline
from mtf_model.runtime.xla import cpu_products

_MOST_ROWS = 128


def matrices_to_transpose(outline: Outline) -> frozenset[str]:
    """Returns the variables that activations are multiplied with along their first dimension."""
    products = filter(None, (_as_product(operation) for operation, _ in outline.operations))
    return frozenset(
        matrix.operation.name for rows, matrix in products if _is_transposed_by(rows, matrix)
    )


def use_thin_products(graph: Any, transposed: Mapping[str, Any]) -> None:
    """Reorders the thin products in an `mtf.Graph`, given the transposed variables by name."""
    for operation, _ in mesh_graph.walk(graph.operations):
        if not (product := _as_product(operation)):
            continue
        rows, matrix = product
        stored = transposed.get(matrix.operation.name) if _is_transposed_by(rows, matrix) else None
        if math.prod(rows.shape.to_integer_list[:-1]) <= _MOST_ROWS:
            if stored is not None:
                stored = tf.cast(stored, matrix.dtype)
            lower = functools.partial(_lower, rows, matrix, stored, operation.outputs[0])
            mesh_graph.lower_with(operation, lower)


def _as_product(operation: Any) -> tuple[Any, Any] | None:
    """Returns (rows, matrix) if an operation is [..., k] times a variable, [k, n] or [n, k]."""
    if not isinstance(operation, mtf.EinsumOperation) or len(operation.inputs) != 2:
        return None
    rows, matrix = operation.inputs
    if not isinstance(matrix.operation, mtf.Variable) or matrix.shape.ndims != 2:
        return None
    if mesh_graph.is_lookup(operation) or not rows.shape.dims:
        return None
    *leading, inner = rows.shape.dims
    outer = [dimension for dimension in matrix.shape.dims if dimension != inner]
    fits = len(outer) == 1 and operation.outputs[0].shape.dims == leading + outer
    return (rows, matrix) if fits else None


def _is_transposed_by(rows: Any, matrix: Any) -> bool:
    return bool(matrix.shape.dims[0] == rows.shape.dims[-1])


def _lower(rows: Any, matrix: Any, stored: Any, output: Any, lowering: Any) -> None:
    def multiply(row_values: Any, matrix_values: Any) -> Any:
        flat = tf.reshape(row_values, [-1, rows.shape.dims[-1].size])
        left = matrix_values if stored is None else stored
        # Without the barrier, XLA undoes the transposition by swapping the operands back.
        (product,) = xla_markers.barrier(cpu_products.einsum("nk,mk->nm", left, flat))
        return tf.reshape(tf.transpose(product), output.shape.to_integer_list)

    operands = (lowering.tensors[rows], lowering.tensors[matrix])
    lowering.set_tensor_lowering(output, lowering.mesh_impl(output).slicewise(multiply, *operands))
