"""Reorders a function's nodes so that each transformer block is contiguous, and like the others.

Nodes that depend on the batch keep the order in which they were built, and the rest are placed
around them. What all blocks share goes first, a weight is cast just before its use, and its update
follows its gradient. `repeats` can then find the equal blocks.
"""

import collections
import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

import jax.numpy as jnp
import numpy as np

from mtf_model.backends.xla.lowering import primitives
from mtf_model.backends.xla.lowering.nodes import Call, Function, Node, Type, Value, While, needed

_Item = TypeVar("_Item")

# A node's turn is its sort key. It is the index of the node that it follows among those that read
# the batch, or else one of these.
_FIRST, _WHEN_NEEDED = -2, -1
# A node that the graph asks for this many times is taken to be shared by all blocks.
_SHARED = 3
_FEWEST_TERMS = 4
_DEEPEST_RECOMPUTATION = 32
_UNARY = (primitives.cast, primitives.unary)
_CHEAP = (*_UNARY, primitives.elementwise, primitives.broadcast, primitives.reshape)


def ordered(function: Function, for_a_scan: bool) -> Function:
    """Returns the same function with its nodes in that order.

    A scan stores every value that a later loop reads from it. So with `for_a_scan`, cheap values
    are recomputed where they are needed, as the compiler does by itself for unrolled layers.
    """
    rewrite = functools.partial(ordered, for_a_scan=for_a_scan)
    nodes = [n.rewritten(rewrite) if isinstance(n, While) else n for n in function.nodes]
    nodes = _in_turns(nodes, function.results)
    if for_a_scan:
        nodes = _with_recomputation(nodes)
    return dataclasses.replace(function, nodes=needed(nodes, function.results))


def _in_turns(nodes: Sequence[Node], results: Sequence[Value]) -> list[Node]:
    """Gives each node a turn, and returns the nodes in the order of their turns."""
    turns: dict[Node, int] = {}
    sums, partial_sums = _long_sums(nodes, results)
    totals = {node.outputs[0] for node in sums}
    # A sum may lie within one block. If each had its own zero, a scan would have to stack them.
    zero_of = functools.cache(_zero)

    def turn_of(value: Value) -> int:
        # What depends on a total goes last, so as not to make the last block differ.
        if value in totals:
            return len(nodes)
        if value.node in turns:
            return turns[value.node]
        is_weight = value.is_state or (value.node and not value.node.call.has_batch)
        return _WHEN_NEEDED if is_weight else _FIRST

    for place, node in enumerate(nodes):
        if node in sums:
            terms = _rare_ones_last(sums[node], lambda term: term.node and term.node.call)
            zero = zero_of(node.call.outputs[0])
            for part in _running_sum(node, zero, sorted(terms, key=turn_of)):
                turns[part] = max(map(turn_of, part.inputs))
        elif node in partial_sums:
            continue
        elif isinstance(node, While) or (node.call.has_batch and node.copies < _SHARED):
            turns[node] = place
        else:
            turn = max(map(turn_of, node.inputs), default=_FIRST)
            turns[node] = _FIRST if turn == _WHEN_NEEDED and node.copies >= _SHARED else turn

    groups = collections.defaultdict(list)
    for node, turn in turns.items():
        groups[turn].append(node)
    last_ones = []
    for turn in sorted(groups.keys() - {_WHEN_NEEDED}):
        read = {value.node for node in groups[turn] for value in node.inputs}
        last_ones += _rare_ones_last([n for n in groups[turn] if n not in read], lambda n: n.call)
    return _depth_first([*last_ones, *(value.node for value in results)], set(turns))


def _rare_ones_last(items: list[_Item], kind_of: Callable[[_Item], object]) -> list[_Item]:
    """Moves items that few blocks have, such as T5's bias table, after those that all have."""
    counts = collections.Counter(map(kind_of, items))
    return sorted(items, key=lambda item: counts[kind_of(item)] < _SHARED)


def _depth_first(roots: Iterable[Node | None], waiting: set[Node]) -> list[Node]:
    """Returns the roots in order, each just after those of its dependencies that are `waiting`."""
    order = []
    for root in roots:
        pending = [(root, False)]
        while pending:
            node, is_ready = pending.pop()
            if node is not None and is_ready:
                order.append(node)
            elif node in waiting:
                waiting.remove(node)
                pending.append((node, True))
                pending += [(v.node, False) for v in reversed(node.inputs) if v.node in waiting]
    return order


def _long_sums(
    nodes: Sequence[Node], results: Sequence[Value]
) -> tuple[dict[Node, list[Value]], set[Node]]:
    """Finds the sums with a term from each block, such as a shared tensor's gradient.

    Returns:
        The terms of each, by its last addition; and all of the earlier additions.
    """
    uses = collections.Counter([*results, *(value for node in nodes for value in node.inputs)])
    chains: dict[Node, list[Node]] = {}
    for node in nodes:
        if _is_sum_of_equals(node.call) and not node.inputs[1].is_state:
            before = node.inputs[0]
            goes_on = before.node in chains and before.node.call is node.call and uses[before] == 1
            chains[node] = chains.pop(before.node) if before.node and goes_on else []
            chains[node].append(node)
    long_ones = [chain for chain in chains.values() if len(chain) + 1 >= _FEWEST_TERMS]
    sums = {c[-1]: [c[0].inputs[0], *(node.inputs[1] for node in c)] for c in long_ones}
    return sums, {node for chain in long_ones for node in chain[:-1]}


def _is_sum_of_equals(call: Call) -> bool:
    is_sum = call.function is primitives.elementwise and call.settings == ("add",)
    return is_sum and call.inputs == call.outputs * 2


def _zero(of: Type) -> Node:
    number = Value(Type((), of.dtype), np.zeros((), jnp.dtype(of.dtype)))
    return Node(Call(primitives.broadcast, (), (number.type,), (of,)), [number], is_backward=True)


def _running_sum(last: Node, zero: Node, terms: Sequence[Value]) -> list[Node]:
    """Returns a sum that begins at zero, so that the first block has an addition like the rest."""
    parts = [zero]
    for number, term in enumerate(terms, 1):
        outputs = last.outputs if number == len(terms) else None
        parts.append(Node(last.call, [*parts[-1].outputs, term], last.is_backward, outputs))
    return parts


def _with_recomputation(nodes: Sequence[Node]) -> list[Node]:
    """Recomputes cheap values in the backward pass, and a weight's cast for each of its readers."""
    kept = _worth_keeping(nodes)
    result: list[Node] = []
    again: dict[Value, Value] = {}

    def for_reader(value: Value, is_backward: bool, depth: int) -> Value:
        node = value.node
        if node is None or node.call.function not in _CHEAP or node.copies >= _SHARED:
            return value
        if is_backward and value in again:
            return again[value]
        is_own = node.call.function in _UNARY and not node.call.has_batch
        is_earlier = is_backward and not node.is_backward and value not in kept
        if depth == _DEEPEST_RECOMPUTATION or not (is_own or is_earlier):
            return value
        inputs = [for_reader(source, is_backward, depth + 1) for source in node.inputs]
        result.append(Node(node.call, inputs, is_backward))
        if not is_own:
            again[value] = result[-1].outputs[0]
        return result[-1].outputs[0]

    for node in nodes:
        # A barrier is there to hold exactly the values that the graph gave it.
        if not isinstance(node, While) and node.call.function is not primitives.barrier:
            node.inputs = [for_reader(value, node.is_backward, 0) for value in node.inputs]
        result.append(node)
    return result


def _worth_keeping(nodes: Sequence[Node]) -> set[Value]:
    """Returns the residual stream, and what the backward passes of several blocks read."""
    forward = [node for node in nodes if not node.is_backward]
    uses = collections.Counter(value for node in forward for value in node.inputs)
    sums, sources = [], dict[Value, frozenset[Value]]()
    for node in (node for node in forward if node.call.function in _CHEAP and node.call.has_batch):
        made = (value for value in node.inputs if value.node and value.node.call.has_batch)
        theirs = {sources.get(value, frozenset([value])) for value in made}
        # The two terms of a sum within an activation function, such as GELU, have one source.
        if _is_sum_of_equals(node.call) and len(theirs) > 1:
            sums.append(node)
        elif len(together := frozenset[Value]().union(*theirs)) <= _DEEPEST_RECOMPUTATION:
            sources[node.outputs[0]] = together
    readers = collections.Counter((v, n.call) for n in nodes if n.is_backward for v in n.inputs)
    return {
        *(value for node in sums for value in node.outputs),
        *(value for node in sums for value in node.inputs if uses[value] > 1),
        *(value for (value, _), count in readers.items() if count >= _SHARED),
    }
