"""Reads and edits a Mesh TensorFlow graph, which offers no public way to do either."""

from collections.abc import Callable, Iterator
from typing import Any

import mesh_tensorflow as mtf
import tensorflow.compat.v1 as tf


def walk(
    operations: list[Any], loops: tuple[Any, ...] = ()
) -> Iterator[tuple[Any, tuple[Any, ...]]]:
    """Yields every operation, those in loops too, with its enclosing loops, outermost first."""
    for operation in list(operations):
        yield operation, loops
        if isinstance(operation, mtf.WhileLoopOperation):
            yield from walk(operation._cond_ops + operation._body_ops, (*loops, operation))


def needed_for(roots: list[Any]) -> set[Any]:
    """Returns these operations and all that they depend on."""
    needed: set[Any] = set()
    pending = list(roots)
    while pending:
        operation = pending.pop()
        if operation in needed:
            continue
        needed.add(operation)
        tensors = operation.inputs
        if isinstance(operation, mtf.WhileLoopOperation):
            tensors += [operation._cond_output, *operation._body_outputs]
        pending.extend(tensor.operation for tensor in tensors)
    return needed


def lower_with(operation: Any, lower: Callable[[Any], None]) -> None:
    """Replaces how one operation becomes TensorFlow operations. `lower` gets the Lowering."""
    operation.lower = lower


def count_iterations(loop: Any) -> Any:
    """Gives a while loop one more variable, and returns it: the iteration, from 0."""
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
