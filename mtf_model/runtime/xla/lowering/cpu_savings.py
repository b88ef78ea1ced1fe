"""Rules that save passes over a weight's gradient on a CPU.

There XLA calls a library for products and sums, and cannot fuse elementwise work into them as it
does on an accelerator. Adafactor's passes over each weight then take a sixth of a small step.
"""

from collections.abc import Sequence
from typing import Any

from mtf_model.runtime.xla.lowering import primitives, products
from mtf_model.runtime.xla.lowering.nodes import Value
from mtf_model.runtime.xla.lowering.translation import Translation, type_of


def unrounded(translation: Translation, operation: Any) -> Sequence[Value] | None:
    """Skips a float32 product's round trip through a narrower dtype, if this cast completes one."""
    narrowing = translation.values[operation.inputs[0]].node
    if narrowing and narrowing.call.function is primitives.cast:
        (source,) = narrowing.inputs
        is_product = source.node and source.node.call.function is products.dot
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
