"""Lowers inference's sums, top-k and cross-entropy along a last dimension to our CPU kernels."""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import mesh_tensorflow as mtf
from jax import lax

from mtf_model.backends.xla.kernels import calls
from mtf_model.backends.xla.kernels.library import library
from mtf_model.backends.xla.lowering.nodes import Call, Value
from mtf_model.backends.xla.lowering.products import PackedKernel, packed_product
from mtf_model.backends.xla.lowering.translation import Rule, Translation
from mtf_model.layers.compiler_hints import CrossEntropy
from mtf_model.layers.mesh_internals import settings

# glibc reuses the pages of a buffer under 32 MiB. A larger one is faulted in anew at every call.
_LOGITS_OF_A_BLOCK = 5 * 2**20
# With fewer rows, a product would wait for its weight to come from memory.
_FEWEST_ROWS_OF_A_BLOCK = 96


def rule_for(operation: Any, is_quantized: bool) -> Rule | None:
    """Returns the rule that gives an operation to one of these kernels, or None if none suits it.

    A sum takes the kernel only in int8, where rounding would magnify the last bits by which XLA's
    own sum depends on the batch.
    """
    if isinstance(operation, CrossEntropy):
        nats, logits, targets = operation.inputs
        *rows, vocab = logits.shape.dims
        is_plain = logits.dtype.name == "float32" and nats.shape.dims == targets.shape.dims == rows
        return _cross_entropy if is_plain and vocab.size >= calls.SHORTEST_ROW else None
    if type(operation) not in (mtf.ReduceOperation, mtf.TopKOperation):
        return None
    (x,), y = operation.inputs, operation.outputs[0]
    if x.dtype.name != "float32" or not x.shape.dims:
        return None
    *rows, last = x.shape.dims
    if isinstance(operation, mtf.TopKOperation):
        return _top_k if y.shape.dims[:-1] == rows and last.size >= calls.SHORTEST_ROW else None
    is_row_sum = settings(operation) == ("SUM",) and y.shape.dims == rows
    return _row_sums if is_row_sum and is_quantized else None


def _row_sums(translation: Translation, operation: Any) -> Sequence[Value]:
    target = library().targets["row_sums"]
    return translation.add(_summed, (target,), operation.inputs, operation.outputs)


def _summed(_: Call, target: str, x: Any) -> Any:
    return calls.reduced(target, x)


def _cross_entropy(translation: Translation, operation: Any) -> Sequence[Value]:
    target, (_, *given) = library().targets["log_sum_exp"], operation.inputs
    node = translation.values[given[0]].node
    if operation.is_only_reader and node and node.call.function is packed_product:
        options = (target, *node.call.settings)
        inputs = [*node.inputs[:2], given[1]]
        nats = translation.add(_nats_by_blocks, options, inputs, operation.outputs[:1])
    else:
        nats = translation.add(_nats, (target,), given, operation.outputs[:1])
    return [*nats, *(translation.values[x] for x in given)]


def _nats(_: Call, target: str, logits: Any, ids: Any) -> Any:
    chosen = jnp.take_along_axis(logits, ids[..., None], -1, mode="clip")[..., 0]
    return calls.reduced(target, logits) - chosen


def _nats_by_blocks(
    call: Call, target: str, kernel: PackedKernel, x: Any, panels: Any, ids: Any
) -> Any:
    """Projects a block of rows at a time, and reduces its logits before the next is made."""
    most = max(_FEWEST_ROWS_OF_A_BLOCK, _LOGITS_OF_A_BLOCK // kernel.outputs)
    count = math.ceil(ids.size * (1 + kernel.adds_residual) / most)
    rows, spare = math.ceil(ids.size / count), -ids.size % count

    def in_blocks(array: Any, *channels: int) -> Any:
        padding = [(0, spare), *[(0, 0)] * len(channels)]
        return jnp.pad(array.reshape(-1, *channels), padding).reshape(count, rows, *channels)

    def of_a_block(block: tuple[Any, Any]) -> Any:
        hidden, wanted = block
        return _nats(call, target, kernel.multiply(hidden, panels, wanted > 0), wanted)

    nats = lax.map(of_a_block, (in_blocks(x.astype(jnp.float32), x.shape[-1]), in_blocks(ids)))
    return nats.ravel()[: ids.size].reshape(ids.shape)


def _top_k(translation: Translation, operation: Any) -> Sequence[Value]:
    target = library().targets["top_k"]
    return translation.add(_largest, (target,), operation.inputs, operation.outputs)


def _largest(call: Call, target: str, x: Any) -> Any:
    return calls.top_k(target, x, call.outputs[0].shape[-1])
