"""The rule for an einsum, which may be a broadcast product, a lookup or a matrix product.

`unrounded` and `sum_before_offset` save passes over memory on a CPU. There XLA calls a library for
products and sums, and cannot fuse elementwise work into them as it does on an accelerator. Without
these two, Adafactor's passes over each weight take a sixth of a small step.
"""

import math
import string
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax

from mtf_model.backends.xla.kernels import calls
from mtf_model.backends.xla.lowering import primitives
from mtf_model.backends.xla.lowering.jax_arrays import JaxArrays
from mtf_model.backends.xla.lowering.nodes import Call, Type, Value
from mtf_model.backends.xla.lowering.translation import Translation, type_of
from mtf_model.backends.xla.weight_forms import LARGEST_INT8
from mtf_model.models import lookups
from mtf_model.parallel.mesh import Mesh


class PackedKernel(NamedTuple):
    """The settings with which our CPU kernel multiplies by one packed weight.

    Attributes:
        target: The name under which XLA knows the kernel.
        outputs: The number of the weight's output channels.
        adds_residual: Whether each row's int8 rounding error is multiplied too, as a second row.
    """

    target: str
    dtype: str
    outputs: int
    adds_residual: bool

    def multiply(self, rows: Any, panels: Any, *live: Any) -> Any:
        def once(x: Any) -> Any:
            masks = (mask.repeat(1 + self.adds_residual, -1) for mask in live)
            return calls.product(self.target, x, panels, self.outputs, self.dtype, *masks)

        return multiply_with_residual(once, rows) if self.adds_residual else once(rows)


def einsum(translation: Translation, operation: Any) -> Sequence[Value]:
    inputs, output = operation.inputs, type_of(operation.outputs[0])
    shapes = [tuple(x.shape) for x in inputs]
    every = dict.fromkeys(dim for shape in shapes for dim in shape)
    kept = Type(tuple([dim for dim in output.dims if dim in every]), output.dtype)
    whole = next((dims for dims in (kept.dims, *shapes) if len(dims) == len(every)), None)
    target = translation.target

    if whole is None and (
        lookup := lookups.lookup_in(operation, target.mesh, on_tpu=target.platform == "tpu")
    ):
        function = _scatter if lookup.is_gradient else gather
        return _add(translation, function, (), [lookup.other, lookup.ids], output)
    if whole is None and operation.outputs[0].dtype.is_floating:
        (result,) = _matrix_product(translation, inputs, kept)
    else:
        product = Type(tuple(every) if whole is None else whole, output.dtype)
        (result,) = translation.add(primitives.elementwise, ("multiply",), inputs, [product])
        if product != kept:
            (result,) = translation.add(primitives.reduce, ("SUM",), [result], [kept])
    if kept != output:
        return translation.add(primitives.broadcast, (), [result], [output])
    return [result]


def _matrix_product(translation: Translation, inputs: list[Any], output: Type) -> Sequence[Value]:
    """Adds a matrix product, and chooses its precision.

    A float32 product gets the highest, which takes six passes on a TPU and rules out TF32 on a GPU.
    The exception is one whose operands were only widened from a 16-bit model's activations, as
    attention's queries and keys are, and the gradient of such a product.
    """
    target, narrow = translation.target, [_before_widening(translation, x) for x in inputs]
    is_narrow = output.dtype in _narrow_dtypes(translation) or (
        any if translation.is_backward else all
    )(narrow)
    # Merging the batch with a length that is split would have XLA gather that length.
    settings = (not is_narrow, target.platform == "cpu" and not target.mesh.splits_sequences)
    if target.is_one_cpu and output.dtype == "bfloat16" and "batch" not in dict(output.dims):
        # A weight's gradient is rounded in a separate node, so `unrounded` can skip it.
        wide = translation.add(dot, settings, inputs, [Type(output.dims, "float32")])
        return translation.add(primitives.cast, (), wide, [output])
    if is_narrow and any(narrow) and target.platform == "gpu":
        # A TPU rounds the other operand by itself. A GPU would take TF32, or on a T4 float32.
        narrow = [x or _narrowed(translation, wide) for x, wide in zip(narrow, inputs, strict=True)]
    return _add(translation, dot, settings, narrow if all(narrow) else inputs, output)


def _narrowed(translation: Translation, tensor: Any) -> Value:
    wanted = Type(tuple(tensor.shape), translation.target.activations)
    return translation.add(primitives.cast, (), [tensor], [wanted])[0]


def _add(
    translation: Translation,
    function: Callable[..., Any],
    settings: tuple[Any, ...],
    inputs: list[Any],
    output: Type,
) -> Sequence[Value]:
    if translation.target.gathers_weights:
        function, settings = _by_the_rules, (translation.target.mesh, function, settings)
    return translation.add(function, settings, inputs, [output])


def _by_the_rules(
    call: Call, mesh: Mesh, function: Callable[..., Any], settings: tuple[Any, ...], *arrays: Any
) -> Any:
    """Runs a product with its operands and its result split as the layout rules say.

    Under FSDP, XLA would otherwise often leave a weight in its shards and move the activations,
    which are far larger, and may then hold the whole batch's logits on each device.
    """

    def laid_out(of: Type, x: Any) -> Any:
        return primitives.resplit(
            call, (mesh.on_device_axes(mesh.split_of_activation(of.dims)),), x
        )

    return laid_out(call.outputs[0], function(call, *settings, *map(laid_out, call.inputs, arrays)))


def _narrow_dtypes(translation: Translation) -> tuple[str, ...]:
    """Returns the 16-bit dtypes that the platform multiplies in."""
    return ("bfloat16", "float16") if translation.target.platform == "gpu" else ("bfloat16",)


def _before_widening(translation: Translation, tensor: Any) -> Value | None:
    """Returns the 16-bit activation that a tensor was cast from, if it was."""
    node = translation.values[tensor].node
    if node is None or node.call.function is not primitives.cast:
        return None
    dtype = node.call.inputs[0].dtype
    if dtype != translation.target.activations or dtype not in _narrow_dtypes(translation):
        return None
    (source,) = node.inputs
    wanted = Type(tuple(tensor.shape), dtype)
    if source.type == wanted:
        return source
    return translation.add(primitives.reshape, (), [source], [wanted])[0]


def dot(call: Call, is_exact: bool, as_matrices: bool, *arrays: Any) -> Any:
    (wanted, dtype), sides = call.outputs[0], [t.dims for t in call.inputs]
    precision = lax.Precision.HIGHEST if is_exact else None
    if len(sides) != 2 or not set(sides[0]) ^ set(sides[1]) <= set(wanted):
        every = dict.fromkeys(dim for dims in sides for dim in dims)
        letters = dict(zip(every, string.ascii_letters, strict=False))
        *terms, result = ("".join(map(letters.__getitem__, dims)) for dims in (*sides, wanted))
        equation = f"{','.join(terms)}->{result}"
        return jnp.einsum(equation, *arrays, precision=precision, preferred_element_type=dtype)

    # The operand that gives the output its last dimension goes on the right.
    pairs = sorted(zip(sides, arrays, strict=True), key=lambda pair: set(wanted[-1:]) <= {*pair[0]})
    (left, a), (right, b) = pairs
    batch = [dim for dim in wanted if dim in left and dim in right]
    summed = [dim for dim in left if dim not in wanted]
    order = (*batch, *(dim for dim in left + right if dim not in batch + summed))
    if as_matrices and a.dtype != jnp.float16:
        (a, a_by_row), (b, b_by_row) = (_matrices(*pair, batch, summed) for pair in pairs)
        product = JaxArrays.matmul(a, b, a_by_row, not b_by_row).reshape(
            [size for _, size in order]
        )
        return lax.convert_element_type(_reordered(product, order, wanted), dtype)
    numbers = [[[*map(side.index, dims)] for side in (left, right)] for dims in (summed, batch)]
    return primitives.aligned(lax.dot_general(a, b, numbers, precision, dtype), order, wanted)


def packed_product(call: Call, kernel: PackedKernel, x: Any, panels: Any, *live: Any) -> Any:
    """Multiplies by a weight that was packed for our CPU kernel."""
    return kernel.multiply(x.astype(jnp.float32), panels, *live).astype(call.outputs[0].dtype)


def multiply_with_residual(multiply: Callable[[Any], Any], rows: Any) -> Any:
    """Returns an int8 product of float32 rows, plus that of their quantization error.

    The error, or residual, gets a scale of its own, so small channels survive beside outliers.
    """
    rounded, scales = quantize_per_token(rows)
    coarse = rounded * scales
    # A row and its residual lie side by side, so that a mesh still splits the rows by batch.
    products = multiply(jnp.stack([coarse, rows - coarse], -2))
    return products[..., 0, :] + products[..., 1, :]


def quantize_per_token(rows: Any) -> tuple[Any, Any]:
    """Returns the rows as whole numbers from -127 to 127, and the scale of each row."""
    largest = jnp.maximum(jnp.max(jnp.abs(rows), axis=-1, keepdims=True), 1e-30)
    return jnp.round(rows * (LARGEST_INT8 / largest)), largest / LARGEST_INT8


def _matrices(dims: Sequence[Any], x: Any, batch: list[Any], summed: list[Any]) -> tuple[Any, bool]:
    """Returns an operand as a batch of matrices, and whether it is their rows that are summed."""
    own = [dim for dim in dims if dim not in batch + summed]
    by_row = [dim for dim in dims if dim not in batch][-1:] == own[-1:]
    groups = [*([dim] for dim in batch), *((summed, own) if by_row else (own, summed))]
    x = _reordered(x, dims, [dim for group in groups for dim in group])
    return lax.reshape(x, [math.prod(size for _, size in group) for group in groups]), by_row


def transposed(x: Any, axes: Sequence[int]) -> Any:
    """Transposes in such a way that XLA on a CPU lays out the result in row-major order.

    After a plain transpose, everything downstream inherits the permuted layout. A product that
    reads it then gets neither a low-precision kernel nor one with a fused transpose.
    """
    if list(axes) == sorted(axes):
        return x
    return lax.squeeze(lax.transpose(lax.expand_dims(x, [x.ndim]), [len(axes), *axes]), [0])


def _reordered(x: Any, dims: Sequence[Any], wanted: Sequence[Any]) -> Any:
    return transposed(x, [dims.index(dim) for dim in wanted])


def gather(_: Call, table: Any, ids: Any) -> Any:
    # The one-hot vector of an id outside the table is all zeros.
    return jnp.asarray(table).at[ids].get(mode="fill", fill_value=0, wrap_negative_indices=False)


def _scatter(call: Call, values: Any, ids: Any) -> Any:
    (output,) = call.outputs
    # The sums are in float32, as a product's would be.
    dtype = "float32" if output.dtype in primitives.NARROW_FLOATS else output.dtype
    zeros = primitives.zeros(Type(output.dims, dtype))
    sums = zeros.at[ids].add(values.astype(dtype), mode="drop", wrap_negative_indices=False)
    return lax.convert_element_type(sums, output.dtype)


def unrounded(translation: Translation, operation: Any) -> Sequence[Value] | None:
    """Skips a float32 product's round trip through a narrower dtype, if this cast completes one."""
    narrowing = translation.values[operation.inputs[0]].node
    if narrowing and narrowing.call.function is primitives.cast:
        (source,) = narrowing.inputs
        is_product = source.node and source.node.call.function is dot
        if is_product and source.type == type_of(operation.outputs[0]):
            return [source]
    return None


def sum_before_offset(translation: Translation, operation: Any) -> Sequence[Value] | None:
    """Returns the sum of `x + c` as the sum of `x`, plus `c` times the number of terms."""
    (x,), (y,) = operation.inputs, operation.outputs
    node = translation.values[x].node
    if not node or node.call.function is not primitives.elementwise or node.call.has_batch:
        return None
    if node.call.settings != ("add",) or node.inputs[0].type != type_of(x):
        return None
    terms, offset = node.inputs
    if offset.constant is None or offset.type.dims or offset.type.dtype != "float32":
        return None
    (total,) = translation.add(primitives.reduce, ("SUM",), [terms], [y])
    offsets = translation.constant(offset.constant * (x.size // y.size), "float32")
    return translation.add(primitives.elementwise, ("add",), [total, offsets], [y])
