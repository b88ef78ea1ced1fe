"""Lowers inference's products of activations with weights: few rows on a CPU, and int8.

XLA's CPU kernel repacks its right operand on every call, and with few rows that costs more than the
arithmetic. So a weight is packed once, for our own kernel. Where that cannot be used, it is stored
as [outputs, inputs] and made the left operand.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import mesh_tensorflow as mtf
from jax import lax

from mtf_model.backends.xla.kernels.library import library
from mtf_model.backends.xla.lowering import live_attention, row_reductions, rules
from mtf_model.backends.xla.lowering.jax_arrays import JaxArrays
from mtf_model.backends.xla.lowering.nodes import Call, Type, Value
from mtf_model.backends.xla.lowering.products import (
    PackedKernel,
    gather,
    multiply_with_residual,
    packed_product,
    quantize_per_token,
    transposed,
)
from mtf_model.backends.xla.lowering.translation import Rule, Translation
from mtf_model.backends.xla.weight_forms import Form
from mtf_model.layers import mesh_internals
from mtf_model.layers.compiler_hints import Attended, HasOutliers, Live
from mtf_model.models.program import Variables

# A smaller weight would gain too little for our kernel to be worth compiling.
_FEWEST_PACKED = 2**16
_MAX_THIN_ROWS = 128
_MAX_NARROW_OUTPUTS = 2**14


class WeightProducts:
    """The layouts in which a program reads its weights, and the rule for its products with them."""

    def __init__(self, variables: Variables, on_one_cpu: bool, quantize: str | None) -> None:
        self._variables, self._on_one_cpu, self._quantize = variables, on_one_cpu, quantize
        self._values: dict[Form, Value] = {}
        # The masks of the `Live` operations in order, and the last that each tensor comes from.
        self._masks: list[Any] = []
        self._mask_numbers: dict[Any, int] = {}

    @property
    def values(self) -> Mapping[Form, Value]:
        return self._values

    def plain(self, variable: Any) -> Value:
        """Returns a weight in the activations' dtype if that is smaller, or else as stored."""
        read, kept = variable.activation_dtype, variable.slice_dtype
        dtype = read if variable.trainable and read.size < kept.size else kept
        return self._value(Form(variable.name, dtype.name))

    def rule_for(self, operation: Any) -> Rule:
        """Operations must come in their order."""
        self._follow_masks(operation)
        if self._on_one_cpu and isinstance(operation, Attended):
            return live_attention.attended
        if self._on_one_cpu and (own := row_reductions.rule_for(operation, bool(self._quantize))):
            return own
        rule = rules.rule_for(operation)
        if self._on_one_cpu and rule is rules.RULES[mtf.EinsumOperation] and _is_bias(operation):
            return _looked_up_bias
        is_special = (self._on_one_cpu or self._quantize) and rule is rules.RULES[
            mtf.EinsumOperation
        ]
        return self._product if is_special and _is_product(operation) else rule

    def _follow_masks(self, operation: Any) -> None:
        numbers = [self._mask_numbers[x] for x in operation.inputs if x in self._mask_numbers]
        if isinstance(operation, Live):
            numbers.append(len(self._masks))
            self._masks.append(operation.inputs[1])
        if numbers:
            self._mask_numbers.update(dict.fromkeys(operation.outputs, max(numbers)))

    def _mask_of(self, rows: Any) -> list[Any]:
        """Returns a list of whether each row is live, or an empty one if that is not known."""
        if rows not in self._mask_numbers:
            return []
        mask = self._masks[self._mask_numbers[rows]]
        # Attention's keys come from rows whose length has another name.
        dims = [(name.removeprefix("memory_"), size) for name, size in rows.shape.dims[:-1]]
        return [mask] if dims == mask.shape.dims else []

    def _product(self, translation: Translation, operation: Any) -> Sequence[Value]:
        rows, matrix = operation.inputs
        is_flipped = matrix.shape.dims[0] == rows.shape.dims[-1]
        form = Form(matrix.operation.name, self._quantize or matrix.dtype.name, is_flipped)
        adds_residual = bool(self._quantize) and isinstance(rows.operation, HasOutliers)
        is_worth_it = self._on_one_cpu and matrix.size >= _FEWEST_PACKED
        if is_worth_it and form.dtype in ("float32", "int8"):
            kernels = library()
            inputs = [rows, self._value(dataclasses.replace(form, panel=kernels.panel))]
            outputs = operation.outputs[0].shape.dims[-1].size
            kernel = PackedKernel(kernels.targets["product"], form.dtype, outputs, adds_residual)
            inputs += self._mask_of(rows)
            return translation.add(packed_product, (kernel,), inputs, operation.outputs)
        forms = [form, form.scales] if self._quantize else [form]
        inputs = [rows, *map(self._value, forms)]
        return translation.add(
            _product, (self._on_one_cpu, adds_residual), inputs, operation.outputs
        )

    def _value(self, form: Form) -> Value:
        dimensions = form.dimensions(self._variables[form.variable].dimensions)
        dtype = "int32" if form.panel else form.dtype
        return self._values.setdefault(form, Value(Type(dimensions, dtype), is_state=True))


def _is_product(operation: Any) -> bool:
    """Whether an einsum is [..., k] times a weight, [k, n] or [n, k]."""
    if len(operation.inputs) != 2:
        return False
    rows, matrix = operation.inputs
    if not isinstance(matrix.operation, mtf.Variable) or matrix.shape.ndims != 2:
        return False
    if mesh_internals.is_lookup(operation) or not rows.shape.dims or not matrix.operation.trainable:
        return False
    *leading, inner = rows.shape.dims
    outer = [dimension for dimension in matrix.shape.dims if dimension != inner]
    return len(outer) == 1 and operation.outputs[0].shape.dims == leading + outer


def _is_bias(operation: Any) -> bool:
    """Whether an einsum looks up ids in a table [heads, buckets], as T5's position bias does."""
    if len(operation.inputs) != 2:
        return False
    one_hot, table = operation.inputs
    if not mesh_internals.is_plain_one_hot(one_hot.operation) or table.shape.ndims != 2:
        return False
    (*ids, buckets), (heads, last) = one_hot.shape.dims, table.shape.dims
    return bool(last == buckets and operation.outputs[0].shape.dims == [*ids, heads])


def _looked_up_bias(translation: Translation, operation: Any) -> Sequence[Value]:
    one_hot, table = operation.inputs
    return translation.add(_columns, (), [table, *one_hot.operation.inputs], operation.outputs)


def _columns(call: Call, table: Any, ids: Any) -> Any:
    return gather(call, table.T, ids)


def _product(
    call: Call, on_one_cpu: bool, adds_residual: bool, x: Any, matrix: Any, scales: Any = None
) -> Any:
    def multiply(rows: Any) -> Any:
        product = _multiply(on_one_cpu, matrix, rows.reshape(-1, rows.shape[-1]))
        return product.reshape(*rows.shape[:-1], -1)

    def in_int8(rows: Any) -> Any:
        rounded, row_scales = quantize_per_token(rows)
        return multiply(rounded.astype(jnp.int8)).astype(jnp.float32) * row_scales * scales

    if scales is None:
        return multiply(x).astype(call.outputs[0].dtype)
    x = x.astype(jnp.float32)
    product = multiply_with_residual(in_int8, x) if adds_residual else in_int8(x)
    return product.astype(call.outputs[0].dtype)


def _multiply(on_one_cpu: bool, matrix: Any, rows: Any) -> Any:
    """Returns [rows, outputs] in 32 bits."""
    is_thin = on_one_cpu and rows.shape[0] <= _MAX_THIN_ROWS
    if matrix.dtype != jnp.float32:
        # The low-precision kernels need more than one column. For a matrix as large as the logits',
        # repacking it is faster than transposing the result.
        is_thin &= rows.shape[0] > 1 and matrix.shape[0] <= _MAX_NARROW_OUTPUTS
    if not is_thin:
        return JaxArrays.matmul(rows, matrix, transpose_b=True)
    # Without the barrier, XLA undoes the transposition by swapping the operands back.
    return transposed(
        lax.optimization_barrier(JaxArrays.matmul(matrix, rows, transpose_b=True)), [1, 0]
    )
