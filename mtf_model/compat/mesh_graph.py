"""Reads and edits a Mesh TensorFlow graph, which offers no public way to do either."""

from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from typing import Any

import mesh_tensorflow as mtf
import tensorflow.compat.v1 as tf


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
