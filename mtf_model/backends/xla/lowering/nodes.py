"""An intermediate representation: JAX calls that can be compared, reordered and hashed."""

import dataclasses
import hashlib
import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np


class Type(NamedTuple):
    """The `mtf.Dimension`s of an array, and the name of its dtype."""

    dims: tuple[Any, ...]
    dtype: str

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple([size for _, size in self.dims])

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class Call:
    """A node's computation, `function(call, *settings, *arrays)`, with its input and output types.

    A translation interns its calls, so two nodes compute the same function if they hold the same
    one.
    """

    __slots__ = ("function", "has_batch", "inputs", "outputs", "settings")

    def __init__(
        self,
        function: Callable[..., Any],
        settings: tuple[Hashable, ...],
        inputs: tuple[Type, ...],
        outputs: tuple[Type, ...],
    ) -> None:
        self.function, self.settings = function, settings
        self.inputs, self.outputs = inputs, outputs
        self.has_batch = any(name == "batch" for t in inputs + outputs for name, _ in t.dims)

    def __repr__(self) -> str:
        name = f"{self.function.__module__}.{self.function.__qualname__}"
        return f"{name}{self.settings}{self.inputs}{self.outputs}"


class Value:
    """An array: the output of a node, a constant, or else an argument.

    Attributes:
        is_state: Whether it is an argument that holds a variable.
    """

    __slots__ = ("constant", "is_state", "node", "type")

    def __init__(
        self, type: Type, constant: np.ndarray | None = None, is_state: bool = False
    ) -> None:
        self.type, self.constant, self.is_state = type, constant, is_state
        self.node: Node | None = None


class Node:
    """One application of a `Call` to input values.

    Attributes:
        is_backward: Whether it was built with the gradients or after them.
        copies: How many times the graph asked for this call of these inputs.
    """

    __slots__ = ("call", "copies", "inputs", "is_backward", "outputs")

    def __init__(
        self,
        call: Call,
        inputs: Sequence[Value],
        is_backward: bool = False,
        outputs: Sequence[Value] | None = None,
    ) -> None:
        self.call, self.inputs, self.is_backward, self.copies = call, inputs, is_backward, 1
        self.outputs = [Value(t) for t in call.outputs] if outputs is None else outputs
        for value in self.outputs:
            value.node = self


@dataclasses.dataclass
class Function:
    """Nodes in an order in which they can run. They may also read values of an outer function.

    Attributes:
        updates: For each result that is the next value of an argument, that argument.
    """

    arguments: Sequence[Value]
    nodes: Sequence[Node]
    results: Sequence[Value]
    updates: Mapping[Value, Value] = dataclasses.field(default_factory=dict)

    def free_values(self) -> list[Value]:
        """Returns the values of outer functions that it reads, constants aside."""
        own = {*self.arguments, *(value for node in self.nodes for value in node.outputs)}
        read = [*(value for node in self.nodes for value in node.inputs), *self.results]
        return [v for v in dict.fromkeys(read) if v not in own and v.constant is None]


class While(Node):
    """A loop. `condition` and `body` take its state, and `body` returns the next state."""

    __slots__ = ("body", "condition", "first")

    def __init__(
        self,
        first: Sequence[Value],
        condition: Function,
        body: Function,
        is_backward: bool,
        outputs: Sequence[Value] | None = None,
    ) -> None:
        self.first, self.condition, self.body = first, condition, body
        inputs = [*first, *condition.free_values(), *body.free_values()]
        types = tuple(value.type for value in body.arguments)
        super().__init__(Call(While, (), types, types), inputs, is_backward, outputs)

    def rewritten(self, rewrite: Callable[[Function], Function]) -> "While":
        """Returns the loop that takes this one's place, with both of its functions rewritten."""
        condition, body = rewrite(self.condition), rewrite(self.body)
        return While(self.first, condition, body, self.is_backward, self.outputs)


def needed(nodes: Sequence[Node], results: Iterable[Value]) -> list[Node]:
    """Returns, in their order, the nodes that the results depend on."""
    wanted, kept = set(results), []
    for node in reversed(nodes):
        if not wanted.isdisjoint(node.outputs):
            wanted.update(node.inputs)
            kept.append(node)
    return kept[::-1]


def all_nodes(function: Function) -> Iterator[Node]:
    """Yields a function's nodes, and those in its while loops."""
    for node in function.nodes:
        yield node
        if isinstance(node, While):
            yield from all_nodes(node.condition)
            yield from all_nodes(node.body)


def digest(function: Function) -> str:
    """Returns a hash that is equal, in any process, only for functions that compute the same."""
    numbers: dict[Any, int] = {}
    lines: list[Any] = []

    def number(item: Call | Value) -> int:
        if item not in numbers:
            numbers[item] = len(numbers)
            if isinstance(item, Call):
                lines.append(item)
            elif item.node is None:
                data = None if item.constant is None else item.constant.tobytes()
                lines.append((item.type, data and hashlib.sha256(data).digest()))
        return numbers[item]

    def describe(function: Function) -> None:
        lines.append(["arguments", *map(number, function.arguments)])
        for node in function.nodes:
            lines.append([number(node.call), *map(number, (*node.inputs, *node.outputs))])
            if isinstance(node, While):
                describe(node.condition)
                describe(node.body)
        lines.append(["results", *map(number, function.results)])

    describe(function)
    return hashlib.sha256(repr(lines).encode()).hexdigest()
