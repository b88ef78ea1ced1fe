"""Reads the private attributes of Mesh TensorFlow's operations, so that they can lower to JAX."""

import operator
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import mesh_tensorflow as mtf

_CONVOLUTION = ("strides", "padding")
_POOL = ("ksize", "pool_fn_string")
_ATTRIBUTES = {
    mtf.BinaryOpWithBroadcasting: ("tf_fn",),
    mtf.ConcatOperation: ("axis",),
    mtf.Constant: ("value",),
    mtf.Conv2dOperation: _CONVOLUTION,
    mtf.Conv2dTransposeOperation: _CONVOLUTION,
    mtf.Conv2or3dBackpropFilterOperation: (*_CONVOLUTION, "is_transpose"),
    mtf.Conv2or3dBackpropInputOperation: (*_CONVOLUTION, "is_transpose"),
    mtf.Conv3dOperation: _CONVOLUTION,
    mtf.Conv3dTransposeOperation: _CONVOLUTION,
    mtf.GenericGradOperation: ("forward_op", "grad_ys"),
    mtf.ImportOperation: ("tf_tensor",),
    mtf.OneHotOperation: ("on_value", "off_value"),
    mtf.PadOperation: ("axis", "paddings"),
    mtf.PoolBackPropOperation: _POOL,
    mtf.PoolOperation: _POOL,
    mtf.ReduceOperation: ("reduction_fn_string",),
    mtf.ScalarAddOperation: ("scalar",),
    mtf.ScalarMultiplyOperation: ("scalar",),
    mtf.ShiftOperation: ("axis", "offset", "wrap"),
    mtf.SliceOperation: ("axis", "begin"),
    mtf.SlicewiseOperation: ("tf_fn",),
    mtf.SplitOperation: ("axis",),
    mtf.StackOperation: ("axis",),
    mtf.TopKOperation: ("reduced_dim",),
    mtf.UnstackOperation: ("axis",),
}
_READERS: dict[type, list[Callable[[Any], Any]]] = {}


def settings(operation: Any) -> tuple[Any, ...]:
    """Returns the attributes that the table above lists for an operation. Lists become tuples."""
    kind = type(operation)
    if kind not in _READERS:
        names = next((_ATTRIBUTES[base] for base in kind.__mro__ if base in _ATTRIBUTES), ())
        _READERS[kind] = [operator.attrgetter(f"_{name}") for name in names]
    values = [read(operation) for read in _READERS[kind]]
    return tuple([tuple(value) if isinstance(value, list) else value for value in values])


def local_function(function: Any) -> tuple[str, Mapping[str, Any]] | None:
    """Returns the name of the Mesh TensorFlow function that made a closure, and its variables."""
    outer, is_local, _ = getattr(function, "__qualname__", "").partition(".<locals>.")
    if not is_local or function.__module__ not in ("mesh_tensorflow.ops", "mesh_tensorflow.layers"):
        return None
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return outer, {name: cell.cell_contents for name, cell in cells}


class Block(NamedTuple):
    """The condition or the body of a while loop."""

    inputs: list[Any]
    operations: list[Any]
    outputs: list[Any]


def while_loop_parts(loop: Any) -> tuple[Block, Block, Any]:
    """Returns a loop's condition, its body, and its `maximum_iterations` or None.

    The body's outputs beyond its inputs are summed over the iterations.
    """
    return (
        Block(loop._cond_inputs, loop._cond_ops, [loop._cond_output]),
        Block(loop._body_inputs, loop._body_ops, list(loop._body_outputs)),
        loop._tf_kwargs.get("maximum_iterations"),
    )
