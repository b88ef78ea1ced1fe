"""Lowers marked attention to our CPU kernel, which stops at the last key that is visible."""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import mesh_tensorflow as mtf
import numpy as np

from mtf_model.backends.xla.kernels import calls
from mtf_model.backends.xla.kernels.library import library
from mtf_model.backends.xla.lowering import primitives
from mtf_model.backends.xla.lowering.nodes import Call, Value
from mtf_model.backends.xla.lowering.translation import Translation
from mtf_model.layers import mesh_internals
from mtf_model.layers.compiler_hints import Attended
from mtf_model.models.program import TracedGraph

# The kernel's strides have 32 bits.
_MAX_VALUES = 2**31 - 1


def attended(translation: Translation, operation: Any) -> Sequence[Value]:
    values = [translation.values[x] for x in operation.inputs]
    if not _suits(operation):
        return values
    settings = (library().targets["attention"], operation.memory)
    result = translation.add(_attention, settings, _inputs(operation), operation.outputs[:1])
    return [*result, *values[1:]]


def count_in(traced: TracedGraph) -> int:
    """Returns how many of a program's attentions will use the kernel, if it runs on one CPU."""
    marked = [operation for operation, _ in traced.operations if isinstance(operation, Attended)]
    return sum(map(_suits, marked))


def _inputs(operation: Any) -> list[Any]:
    _, q, k, v, *others = operation.inputs
    return [q, _before_widening(k), _before_widening(v), *others]


def _before_widening(x: Any) -> Any:
    """Returns the bfloat16 tensor that this one was cast from, which the kernel can read."""
    made = x.operation
    if not isinstance(made, mtf.SlicewiseOperation) or made.inputs[0].dtype.name != "bfloat16":
        return x
    function = mesh_internals.local_function(*mesh_internals.settings(made))
    return made.inputs[0] if function and function[0] == "cast" else x


def _suits(operation: Any) -> bool:
    q, k, v, bias, *_ = tensors = _inputs(operation)
    queries, keys, memory = set(q.shape.dims[:-1]), set(k.shape.dims[:-1]), {operation.memory}
    return (
        all(x.size <= _MAX_VALUES for x in tensors)
        and q.dtype.name == bias.dtype.name == "float32"
        and k.dtype.name == v.dtype.name in ("float32", "bfloat16")
        and all(x.shape.dims[-1].size % calls.LANES == 0 for x in (k, v))
        and keys == set(v.shape.dims[:-1])
        and keys - queries == memory == set(bias.shape.dims) - queries
        and max(len(queries & keys), len(queries - keys)) <= 2
    )


def _attention(
    call: Call, target: str, memory: Any, q: Any, k: Any, v: Any, bias: Any, kv_rows: Any = None
) -> Any:
    *dims, given = (each.dims for each in call.inputs[:4])
    by_key = (*(dim for dim in given if dim != memory), memory)
    outer = [dim for dim in dims[0][:-1] if dim in dims[1]]
    own = [dim for dim in dims[0][:-1] if dim not in outer]
    axes = [*[None, None, *outer][-2:], *[None, None, *own][-2:], memory]
    sizes = [dim.size if dim else 1 for dim in axes]
    (output,), bias = call.outputs, primitives.aligned(bias, given, by_key)
    strides = [[_stride(each, dim) for dim in axes] for each in (*dims, by_key, output.dims)]
    items: Any = np.arange(math.prod(sizes[:2]), dtype=np.int32).reshape(
        [dim.size for dim in outer]
    )
    if kv_rows is not None:
        items = jnp.take(items, kv_rows, outer.index(*call.inputs[4].dims), mode="clip")
    return calls.attention(target, [sizes, *strides], output.shape, q, k, v, bias, items.ravel())


def _stride(dims: Sequence[Any], dim: Any) -> int:
    return math.prod(size for _, size in dims[dims.index(dim) + 1 :]) if dim in dims else 0
