"""Lowers embedding lookups as gathers, and their gradients as scatters.

`mtf.gather` multiplies by a one-hot matrix, which costs as much as computing the logits.
"""

import functools
from typing import Any, NamedTuple

import mesh_tensorflow as mtf
import tensorflow.compat.v1 as tf

from mtf_model.layers import mesh_internals
from mtf_model.parallel.mesh import Mesh

# Below this many rows, the product is as quick as the lookup.
_SMALLEST_TABLE = 256


class Lookup(NamedTuple):
    """A one-hot product that equals `other[ids]`, or if `is_gradient`, a scatter-add of `other`."""

    ids: Any
    other: Any
    is_gradient: bool


def lookup_in(operation: Any, mesh: Mesh, on_tpu: bool = False) -> Lookup | None:
    """Returns the lookup that an operation amounts to, if it is better lowered as one.

    On a CPU or a GPU, no mesh axis may split the table's rows. On a TPU, XLA can partition the
    gather itself. Gradients stay products there: by the compiler's figures a scatter is hardly
    faster, and it needs a float32 all-reduce of its own.
    """
    inputs = operation.inputs
    if not isinstance(operation, mtf.EinsumOperation) or len(inputs) != 2:
        return None
    for one_hot, other in (inputs, inputs[::-1]):
        if not mesh_internals.is_plain_one_hot(one_hot.operation):
            continue
        (ids,), rows = one_hot.operation.inputs, one_hot.shape.dims[-1]
        if rows.size < _SMALLEST_TABLE or (mesh.ways(rows.name) > 1 and not on_tpu):
            continue
        (output,) = operation.outputs
        if _is_lookup(ids, rows, table=other, result=output):
            return Lookup(ids, other, is_gradient=False)
        if not on_tpu and _is_lookup(ids, rows, table=output, result=other):
            return Lookup(ids, other, is_gradient=True)
    return None


def use_lookups(graph: Any, mesh: Mesh) -> None:
    """Has TensorFlow lower the lookups in an `mtf.Graph` as gathers and scatters."""
    for operation, _ in mesh_internals.walk(graph.operations):
        if lookup := lookup_in(operation, mesh):
            lower = _scatter if lookup.is_gradient else _gather
            arguments = (lookup.ids, lookup.other, *operation.outputs)
            mesh_internals.lower_with(operation, functools.partial(lower, *arguments))


def _is_lookup(ids: Any, rows: Any, table: Any, result: Any) -> bool:
    """Whether `result` has the shape of `table[ids]`."""
    first, rest = table.shape.dims[:1], table.shape.dims[1:]
    return bool(first == [rows] and result.shape.dims == ids.shape.dims + rest)


def _gather(ids: Any, table: Any, output: Any, lowering: Any) -> None:
    def gather(table_slice: Any, id_slice: Any) -> Any:
        clipped = tf.clip_by_value(id_slice, 0, table.shape.dims[0].size - 1)
        # A one-hot vector of an id outside the table is all zeros.
        is_inside = tf.equal(clipped, id_slice)[(..., *[tf.newaxis] * (table.shape.ndims - 1))]
        zero = tf.zeros([], table_slice.dtype)
        return tf.where_v2(is_inside, tf.gather(table_slice, clipped), zero)

    mesh_impl = lowering.mesh_impl(output)
    values = mesh_impl.slicewise(gather, lowering.tensors[table], lowering.tensors[ids])
    lowering.set_tensor_lowering(output, values)


def _scatter(ids: Any, values: Any, output: Any, lowering: Any) -> None:
    rows = output.shape.dims[0].size

    def scatter(value_slice: Any, id_slice: Any) -> Any:
        # A negative id is dropped. The sum is in float32, as a product's would be.
        kept = tf.where_v2(id_slice < rows, id_slice, -1)
        sums = tf.unsorted_segment_sum(tf.cast(value_slice, tf.float32), kept, rows)
        return tf.cast(sums, value_slice.dtype)

    mesh_impl = lowering.mesh_impl(output)
    sums = mesh_impl.slicewise(scatter, lowering.tensors[values], lowering.tensors[ids])
    split_over = [axis for axis in mesh_impl.tensor_layout(ids) if axis is not None]
    if split_over:
        sums = mtf.LazyAllreduceSum(mesh_impl, sums, split_over)
    lowering.set_tensor_lowering(output, sums)
