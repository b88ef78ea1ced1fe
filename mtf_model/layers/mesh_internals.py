"""Reads, edits and hooks into Mesh TensorFlow's graphs, which offer no public way to do so."""

import bisect
import contextlib
import functools
import operator
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import mesh_tensorflow as mtf
import tensorflow.compat.v1 as tf
from tensorflow.python.ops import variable_scope

from mtf_model.compat.patching import replaced

# The private attributes that decide what each class of operation computes.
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
_NO_SCOPE = contextlib.nullcontext()


class Operation(mtf.Operation):  # type: ignore[misc]
    """The base class of our operations. It sets the private fields that `mtf.Operation` needs."""

    def __init__(
        self, inputs: Sequence[Any], output_types: Iterable[tuple[Any, Any]], name: str
    ) -> None:
        """`output_types` has the shape and the dtype of each output."""
        super().__init__(list(inputs), name=name)
        self._outputs = [
            mtf.Tensor(self, shape, dtype, index=index)
            for index, (shape, dtype) in enumerate(output_types)
        ]

    def add_inputs(self, tensors: Iterable[Any]) -> None:
        self._inputs.extend(tensors)


class FixedLoop(Operation):
    """A loop that runs the operations in `body` once for each index of the dimension `chunks`.

    Each input has a placeholder that the body reads. If the input has the dimension `chunks`, the
    placeholder holds one chunk of it, and otherwise all of it. The first of the body's `results`
    is stacked along `chunks`, and the others are summed over the iterations.
    """

    chunks: Any
    placeholders: Sequence[Any]
    body: Sequence[Any]
    results: Sequence[Any]
    repeats: int


class FusedProducts(mtf.SlicewiseOperation):  # type: ignore[misc]
    """An operation with matrix products hidden inside it. `flops` is their cost."""

    def __init__(self, *arguments: Any, name: str, flops: int) -> None:
        super().__init__(*arguments, name=name)
        self.flops = flops


def walk(
    operations: Sequence[Any], loops: tuple[Any, ...] = ()
) -> Iterator[tuple[Any, tuple[Any, ...]]]:
    """Yields every operation, those in loops too, with its enclosing loops, outermost first."""
    for operation in list(operations):
        yield operation, loops
        if isinstance(operation, mtf.WhileLoopOperation):
            yield from walk(operation._cond_ops + operation._body_ops, (*loops, operation))
        elif isinstance(operation, FixedLoop):
            yield from walk(operation.body, (*loops, operation))


def needed_for(roots: list[Any], given: Container[Any] = ()) -> set[Any]:
    """Returns these operations and all that they depend on, stopping at the tensors `given`."""
    needed: set[Any] = set()
    pending = list(roots)
    while pending:
        operation = pending.pop()
        if operation in needed:
            continue
        needed.add(operation)
        if isinstance(operation, mtf.Depend):
            pending.extend(getattr(d, "operation", d) for d in operation._dependencies)
        pending.extend(tensor.operation for tensor in inputs_of(operation) if tensor not in given)
    return needed


def inputs_of(operation: Any) -> list[Any]:
    """Returns an operation's inputs. For a loop, it adds the results of its body and condition."""
    if isinstance(operation, mtf.WhileLoopOperation):
        return [*operation.inputs, operation._cond_output, *operation._body_outputs]
    return [*operation.inputs, *(operation.results if isinstance(operation, FixedLoop) else ())]


def downstream(operations: Iterable[Any], tensors: Iterable[Any]) -> list[Any]:
    """Returns the operations that depend on any of the tensors, in their given order."""
    reached, found = set(tensors), []
    for operation in operations:
        if not reached.isdisjoint(operation.inputs):
            reached.update(operation.outputs)
            found.append(operation)
    return found


def read_from_outside(operations: Sequence[Any], also: Iterable[Any] = ()) -> list[Any]:
    """Returns the operations' inputs and the tensors in `also`, less those that they produce."""
    made = {tensor for operation in operations for tensor in operation.outputs}
    read = [*(tensor for operation in operations for tensor in operation.inputs), *also]
    return [tensor for tensor in dict.fromkeys(read) if tensor not in made]


def apart(graph: Any, build: Callable[[], Any]) -> tuple[Any, list[Any]]:
    """Calls `build`, and returns its result and its new operations, taken out of the graph."""
    result, operations = graph.capture_operations(build)
    del graph.operations[len(graph.operations) - len(operations) :]
    return result, operations


def rewire(operations: Iterable[Any], replacements: Mapping[Any, Any]) -> None:
    """Makes operations read other tensors, of the same shapes."""
    for operation in operations:
        operation._inputs = [replacements.get(tensor, tensor) for tensor in operation._inputs]


def is_matrix_product(operation: Any) -> bool:
    """Whether an operation is an einsum that is more than elementwise."""
    if not isinstance(operation, mtf.EinsumOperation):
        return False
    dimensions = {dimension for tensor in operation.inputs for dimension in tensor.shape.dims}
    return not any(dimensions <= set(t.shape.dims) for t in operation.inputs + operation.outputs)


def is_lookup(operation: Any) -> bool:
    """Whether an operation is a product with one-hot vectors, as `mtf.gather` makes."""
    return any(isinstance(tensor.operation, mtf.OneHotOperation) for tensor in operation.inputs)


def lower_with(operation: Any, lower: Callable[[Any], None]) -> None:
    """Replaces how one operation becomes TensorFlow operations. `lower` gets the Lowering."""
    operation.lower = lower


def count_iterations(loop: Any) -> Any:
    """Adds an iteration counter to a while loop, and returns it as the body sees it, from 0."""
    graph = loop.graph
    start = len(graph.operations)
    in_cond, in_body, after = (mtf.Tensor(loop, mtf.Shape([]), tf.int32) for _ in range(3))
    zero = mtf.constant(loop.mesh, 0, dtype=tf.int32)
    following = in_body + 1
    zero_operation, *increment = graph.operations[start:]
    del graph.operations[start:]

    graph.operations.insert(0, zero_operation)
    loop._body_ops.extend(increment)
    loop._inputs.insert(0, zero)
    loop._cond_inputs.insert(0, in_cond)
    loop._body_inputs.insert(0, in_body)
    loop._body_outputs = [following, *loop._body_outputs]
    loop._outputs.insert(0, after)
    return in_body


def distribution(random_operation: Any) -> tuple[Callable[..., Any], dict[str, Any]]:
    """Returns the `tf.random` function of a RandomOperation, and its keyword arguments."""
    return random_operation._tf_fn, random_operation._kwargs


def is_plain_one_hot(operation: Any) -> bool:
    """Whether an operation makes one-hot vectors of exactly zeros and ones."""
    if not isinstance(operation, mtf.OneHotOperation):
        return False
    values = (operation._off_value, operation._on_value)
    return all(isinstance(value, int | float) for value in values) and values == (0, 1)


def rule_pairs(layout_rules: Any) -> Any:
    """Returns an `mtf.LayoutRules` as a list of pairs, and anything else as it is."""
    return (
        sorted(layout_rules._pairs) if isinstance(layout_rules, mtf.LayoutRules) else layout_rules
    )


def variables_of(operation: Any) -> list[Any]:
    """Returns the variables that a ReadVariable reads, or that an Assign writes."""
    return list(operation._variables) if isinstance(operation, mtf.Assign) else [operation._var]


def alias_variables(graph: Any, variables: Mapping[str, Any]) -> None:
    """Makes `mtf.get_variable` return existing variables when it is asked for these new names."""
    graph.name_to_variable.update(variables)


def drop_variables(graph: Any, variables: Container[Any]) -> None:
    """Removes variables that no operation reads."""
    for each in (graph.operations, graph.all_variables, graph.trainable_variables):
        each[:] = [item for item in each if item not in variables]


def settings(operation: Any) -> tuple[Any, ...]:
    """Returns the attributes that `_ATTRIBUTES` lists for an operation. Lists become tuples."""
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


def stop_loop_at(loop: Any, count: Any) -> None:
    """Ends a loop once its first value reaches `count`, a scalar that is computed before it."""
    operations = loop.graph.operations
    before = len(operations)
    loop._cond_output = mtf.logical_and(loop._cond_output, mtf.less(loop._cond_inputs[0], count))
    loop._cond_ops.extend(operations[before:])
    del operations[before:]


@contextlib.contextmanager
def building_quickly() -> Iterator[None]:
    """Speeds up this thread's building in the default `tf.Graph`, which must be new.

    The graph is the same, names included. It is built in half the time, and that time grows
    linearly with the depth, not quadratically.
    """
    scopes = variable_scope.get_variable_scope_store()
    _index_by_name(scopes)
    # Each operation computes its splittable dimensions twice, and only auto_mtf reads this default.
    unknown = (frozenset[str](), frozenset[str]())
    with (
        replaced(mtf.ops, "tf", _TensorFlow(scopes)),
        replaced(mtf.Operation, "_initialize_all_dimensions_as_splittable", lambda _: unknown),
    ):
        yield


class _TensorFlow:
    """Replaces the module `tf` in `mtf.ops`, with no name scopes and with cached constants."""

    def __init__(self, scopes: Any) -> None:
        self._graph, self._scopes = tf.get_default_graph(), scopes
        self._constant = functools.lru_cache(None, typed=True)(tf.convert_to_tensor)

    def __getattr__(self, name: str) -> Any:
        return vars(self).setdefault(name, getattr(tf, name))

    def name_scope(self, *_: Any, **__: Any) -> Any:
        return _NO_SCOPE

    def get_variable_scope(self) -> Any:
        return self._scopes.current_scope

    def convert_to_tensor(self, value: Any, dtype: Any = None) -> Any:
        if tf.is_symbolic_tensor(value) and dtype is None:
            return value
        is_number = isinstance(value, int | float) and tf.get_default_graph() is self._graph
        return (self._constant if is_number else tf.convert_to_tensor)(value, dtype)


def _index_by_name(scopes: Any) -> None:
    """Keeps variable scopes sorted by name, so that leaving one need not search all the others."""
    names: list[str] = []
    open_scope = scopes.open_variable_scope

    def open_and_note(name: str) -> None:
        place = bisect.bisect_left(names, name)
        if names[place : place + 1] != [name]:
            names.insert(place, name)
        open_scope(name)

    def close_those_within(name: str) -> None:
        # "0" is the character after "/".
        low, high = (bisect.bisect_left(names, name + end) for end in "/0")
        scopes.variable_scopes_count.update(dict.fromkeys(names[low:high], 0))

    scopes.open_variable_scope, scopes.close_variable_subscopes = open_and_note, close_those_within


@contextlib.contextmanager
def wrapping(name: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Sends layers' calls of `mtf.<name>` through `wrapper(function, *its_arguments)`.

    Layers find the function in `mtf` or in `mtf.layers.mtf`, so both are patched. Calls within
    `mtf.ops`, as from `mtf.gather` and from gradients, are left alone.
    """
    wrapped = functools.partial(wrapper, getattr(mtf, name))
    with replaced(mtf, name, wrapped), replaced(mtf.layers.mtf, name, wrapped):
        yield
