"""Products of activations with weights, in inference: thin ones on a CPU, and those in int8.

XLA's CPU kernel repacks its right operand on every call, and with few rows that costs more than
the arithmetic. So matrices are kept as [outputs, inputs] and made the left operand.
"""

import dataclasses
import functools
import math
from collections.abc import Iterable, Mapping
from typing import Any

import mesh_tensorflow as mtf
import tensorflow.compat.v1 as tf

from mtf_model.compat import mesh_graph, xla_markers
from mtf_model.errors import UsageError
from mtf_model.graph.outline import Outline
from mtf_model.runtime.xla.cpu_products import transposed, wide_product
from mtf_model.runtime.xla.weight_forms import LARGEST_INT8, Form, Forms

_MOST_THIN_ROWS = 128
_MOST_NARROW_OUTPUTS = 2**14


@dataclasses.dataclass(frozen=True)
class WeightProducts:
    """How a program multiplies by its weights.

    Attributes:
        on_one_cpu: Whether to reorder the thin products.
        quantize: "int8", or None.
    """

    on_one_cpu: bool
    quantize: str | None

    def forms(self, outline: Outline) -> Forms:
        """Returns the arrays that the program needs, by their keys."""
        operations = [operation for operation, _ in outline.operations]
        of_products = self._forms_of_products(operations)
        if self.quantize and not of_products:
            raise UsageError(
                f"quantize={self.quantize!r} applies to weights of two dimensions, and this model "
                "multiplies by none, as an ensemble does not. Leave it out."
            )
        forms = set(of_products.values())
        forms |= {form.scales for form in forms if form.dtype == "int8"}
        for operation in operations:
            read = [] if operation in of_products else mesh_graph.inputs_of(operation)
            variables = [x.operation for x in read if isinstance(x.operation, mtf.Variable)]
            if isinstance(operation, mtf.ReadVariable | mtf.Assign):
                variables += mesh_graph.variables_of(operation)
            forms.update(map(plain_form, variables))
        # A product's rows, or an output, may be a variable too.
        others = [*(op.inputs[0] for op in of_products), *outline.built.outputs.values()]
        forms |= {plain_form(x.operation) for x in others if isinstance(x.operation, mtf.Variable)}
        return {form.key: form for form in sorted(forms)}

    def use(self, graph: Any, state: Mapping[str, Any]) -> None:
        """Has the products in an `mtf.Graph` read the tensors of `state`, which has `forms`."""
        operations = (operation for operation, _ in mesh_graph.walk(graph.operations))
        for operation, form in self._forms_of_products(operations).items():
            multiply = functools.partial(self._multiply, state[form.key])
            if form.dtype == "int8":
                multiply = functools.partial(_quantized, multiply, state[form.scales.key])
            mesh_graph.lower_with(operation, functools.partial(_lower, operation, multiply))

    def _forms_of_products(self, operations: Iterable[Any]) -> dict[Any, Form]:
        if not (self.on_one_cpu or self.quantize):
            return {}
        forms = {}
        for operation in filter(_is_product, operations):
            rows, matrix = operation.inputs
            is_flipped = matrix.shape.dims[0] == rows.shape.dims[-1]
            dtype = self.quantize or matrix.dtype.name
            forms[operation] = Form(matrix.operation.name, dtype, is_flipped)
        return forms

    def _multiply(self, matrix: Any, rows: Any) -> Any:
        """Returns [rows, outputs] in 32 bits."""
        product = functools.partial(wide_product, flip_right=True)
        if not self.on_one_cpu:
            return product(rows, matrix)
        is_thin = rows.shape[0] <= _MOST_THIN_ROWS
        if matrix.dtype != tf.float32:
            # The narrow kernels take no single column, and repack sooner than logits transpose.
            is_thin &= rows.shape[0] > 1 and matrix.shape[0] <= _MOST_NARROW_OUTPUTS
        if not is_thin:
            return product(rows, matrix)
        # Without the barrier, XLA undoes the transposition by swapping the operands back.
        return transposed(xla_markers.barrier(product(matrix, rows))[0], [1, 0])


def plain_form(variable: Any) -> Form:
    """Returns a weight as the model reads it, unless that would take more memory."""
    read, kept = variable.activation_dtype, variable.slice_dtype
    return Form(
        variable.name, (read if variable.trainable and read.size < kept.size else kept).name
    )


def _is_product(operation: Any) -> bool:
    """Whether an operation is [..., k] times a weight, [k, n] or [n, k]."""
    if not isinstance(operation, mtf.EinsumOperation) or len(operation.inputs) != 2:
        return False
    rows, matrix = operation.inputs
    if not isinstance(matrix.operation, mtf.Variable) or matrix.shape.ndims != 2:
        return False
    if mesh_graph.is_lookup(operation) or not rows.shape.dims or not matrix.operation.trainable:
        return False
    *leading, inner = rows.shape.dims
    outer = [dimension for dimension in matrix.shape.dims if dimension != inner]
    return len(outer) == 1 and operation.outputs[0].shape.dims == leading + outer


def _quantized(multiply: Any, weight_scales: Any, rows: Any) -> Any:
    """Gives each row a scale of its own, so that its result does not depend on the others."""
    rows = tf.cast(rows, tf.float32)
    largest = tf.maximum(tf.reduce_max(tf.abs(rows), axis=1, keepdims=True), 1e-30)
    product = multiply(tf.cast(tf.round(rows * (LARGEST_INT8 / largest)), tf.int8))
    return tf.cast(product, tf.float32) * (largest / LARGEST_INT8) * weight_scales


def _lower(operation: Any, multiply: Any, lowering: Any) -> None:
    rows, (output,) = operation.inputs[0], operation.outputs
    *leading, inner = rows.shape.to_integer_list

    def reshaped(values: Any) -> Any:
        product = multiply(tf.reshape(values, [math.prod(leading), inner]))
        return tf.reshape(tf.cast(product, output.dtype), output.shape.to_integer_list)

    values = lowering.mesh_impl(output).slicewise(reshaped, lowering.tensors[rows])
    lowering.set_tensor_lowering(output, values)
