"""Follows which activations are in memory through a training step, as a compiler would keep them.

Products, sums, loops and the residual stream leave their results in memory. Elementwise work is
fused into whatever reads it, so its own sources stay alive until then.
"""

import collections
import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import mesh_tensorflow as mtf
import numpy as np

from mtf_model.compat import mesh_graph
from mtf_model.graph.cost import is_gradient
from mtf_model.graph.keeping import is_worth_keeping
from mtf_model.graph.program import Dimensions, dimensions_of
from mtf_model.layers.compiler_hints import Barrier, Marker, Resplit, ToDevice, ToHost

# XLA on a CPU holds the logits, the one-hot targets, the softmax, and the gradient in two layouts.
_LOGITS_ON_A_CPU = 5


@dataclasses.dataclass(frozen=True)
class Array:
    dimensions: Dimensions
    item_bytes: int

    @classmethod
    def of(cls, tensor: Any) -> "Array":
        return cls(dimensions_of(tensor), tensor.dtype.size)

    @property
    def size(self) -> int:
        return math.prod(size for _, size in self.dimensions) * self.item_bytes


class _Life(NamedTuple):
    array: Array
    first: int
    last: int


class Liveness:
    """When each activation is made, and when it is last read.

    Args:
        operations: A step's, in order, with each loop's body after the loop.
        on_cpu: XLA on a CPU fuses nothing into a matrix product, and offloads nothing.
    """

    def __init__(self, operations: Sequence[Any], on_cpu: bool) -> None:
        self._on_cpu, self._is_backward = on_cpu, False
        # The stored tensors that each tensor is computed from, and their first and last times.
        self._sources: dict[Any, frozenset[Any]] = collections.defaultdict(frozenset)
        self._lives: dict[Any, list[int]] = {}
        self._residual_shapes: set[frozenset[Any]] = set()
        # A CPU's copies of operands: those that live as long as the operand, and for one product.
        self._doubled: set[Any] = set()
        self._passing: list[_Life] = []
        for time, operation in enumerate(operations):
            self._is_backward = self._is_backward or is_gradient(operation)
            self._follow(operation, time)
        stored = [*self._lives, *self._doubled, *filter(_is_a_matrix, self._doubled)]
        lives = [_Life(Array.of(tensor), *self._lives[tensor]) for tensor in stored]
        self._arrays, self._counts = _census(lives + self._passing, len(operations))

    def peaks(self, bytes_of: Callable[[Array], int]) -> tuple[int, int]:
        """Returns the most bytes in memory at once: while there are logits, and at other times."""
        sizes = np.array([*map(bytes_of, self._arrays)], np.int64)
        logits = np.where(["vocab" in dict(array.dimensions) for array in self._arrays], sizes, 0)
        totals, of_logits = self._counts @ sizes, self._counts @ logits
        least = _LOGITS_ON_A_CPU * logits.max(initial=0) if self._on_cpu else 0
        in_the_loss = (totals - of_logits + np.maximum(of_logits, least))[of_logits > 0]
        return int(in_the_loss.max(initial=0)), int(totals[of_logits == 0].max())

    def _follow(self, operation: Any, time: int) -> None:
        sources, inputs = self._sources, list(filter(_is_an_activation, operation.inputs))
        moves = isinstance(operation, Resplit) or (
            isinstance(operation, ToHost | ToDevice) and not self._on_cpu
        )
        if isinstance(operation, Marker) and not moves:
            pairs = dict(zip(operation.outputs, operation.inputs, strict=False))
            if isinstance(operation, Barrier):
                self._materialize(inputs, time)
            sources.update({output: sources[given] for output, given in pairs.items()})
            return
        if not moves and not self._is_stored(operation):
            together = frozenset[Any]().union(*(sources[tensor] for tensor in inputs))
            sources.update(dict.fromkeys(operation.outputs, together))
            return

        last = time + sum(1 for _ in mesh_graph.walk([operation])) - 1
        if isinstance(operation, mesh_graph.FusedProducts | mesh_graph.FixedLoop):
            self._materialize(inputs, time)
        self._read(inputs, last)
        if self._on_cpu and mesh_graph.is_matrix_product(operation):
            # An operand is written out, and often again in another layout. A recomputed one is
            # not made a third time, so both wait for the gradient.
            made = [tensor for tensor in inputs if sources[tensor] != {tensor}]
            if self._is_backward and not is_gradient(operation):
                self._doubled.update(made)
                for tensor in made:
                    self._store(tensor, time)
            elif not mesh_graph.is_lookup(operation):
                self._passing += [_Life(Array.of(tensor), time, time) for tensor in made] * 2
        if operation.inputs and not isinstance(operation, ToHost):
            for output in filter(_is_an_activation, operation.outputs):
                self._store(output, time)

    def _is_stored(self, operation: Any) -> bool:
        """Of the backward pass's sums, only the residual stream's gradient is."""
        is_kept = is_worth_keeping(operation) or isinstance(operation, mtf.ConcatOperation)
        if not is_kept or not isinstance(operation, mtf.AddOperation) or self._on_cpu:
            return is_kept
        dimensions = frozenset(operation.outputs[0].shape.dims)
        if not is_gradient(operation):
            self._residual_shapes.add(dimensions)
        return dimensions in self._residual_shapes

    def _materialize(self, tensors: Sequence[Any], time: int) -> None:
        """Stores the inputs of a barrier or a loop, into which nothing can be fused."""
        for tensor in tensors:
            sources = self._sources[tensor]
            if len(sources) != 1 or Array.of(*sources).size != Array.of(tensor).size:
                self._read([tensor], time)
                self._store(tensor, time)

    def _read(self, tensors: Sequence[Any], time: int) -> None:
        for source in (source for tensor in tensors for source in self._sources[tensor]):
            self._lives[source][1] = max(self._lives[source][1], time)

    def _store(self, tensor: Any, time: int) -> None:
        self._sources[tensor] = frozenset([tensor])
        self._lives.setdefault(tensor, [time, time])


def _census(lives: Sequence[_Life], end: int) -> tuple[list[Array], np.ndarray]:
    """Returns the kinds of array, and a row for each different count of them that is ever alive."""
    kinds = dict.fromkeys(life.array for life in lives)
    numbers = {array: number for number, array in enumerate(kinds)}
    changes = np.zeros((end + 1, len(kinds)), np.int64)
    for array, first, last in lives:
        changes[first, numbers[array]] += 1
        changes[last + 1, numbers[array]] -= 1
    return list(kinds), np.unique(changes.cumsum(axis=0), axis=0)


def _is_a_matrix(tensor: Any) -> bool:
    """Whether a tensor is attention's weights, of which a CPU also keeps the exponentials."""
    return {"length", "memory_length"} <= {*tensor.shape.dimension_names}


def _is_an_activation(tensor: Any) -> bool:
    return not {"batch", "length", "memory_length"}.isdisjoint(tensor.shape.dimension_names)
