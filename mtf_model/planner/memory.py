"""Estimates a training step's memory and communication on any mesh, from one small graph.

Products, sums, loops and the residual stream leave their results in memory. Elementwise work is
fused into whatever reads it, so its own sources stay alive until then.

The graph is built once, for one row on one device. Its tensors keep their dimensions' names, so
their slices on any mesh, at any microbatch size, are a matter of arithmetic.
"""

import collections
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import mesh_tensorflow as mtf
import numpy as np

from mtf_model.layers import mesh_internals
from mtf_model.layers.compiler_hints import Barrier, Marker, Resplit, ToDevice, ToHost
from mtf_model.layers.flash import FlashAttention, FlashGradient
from mtf_model.loader.spec import ModelSpec
from mtf_model.models.flops import is_gradient, training_flops
from mtf_model.models.program import (
    Dimensions,
    TracedGraph,
    Variables,
    VariableSpec,
    dimensions_of,
    shapes_of,
    trace,
)
from mtf_model.models.saved_activations import is_worth_keeping
from mtf_model.parallel.mesh import Mesh
from mtf_model.parallel.precision import BYTES, Precision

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

        last = time + sum(1 for _ in mesh_internals.walk([operation])) - 1
        if isinstance(operation, mesh_internals.FusedProducts | mesh_internals.FixedLoop):
            self._materialize(inputs, time)
        self._read(inputs, last)
        if self._on_cpu and mesh_internals.is_matrix_product(operation):
            # An operand is written out, and often again in another layout. A recomputed one is
            # not made a third time, so both wait for the gradient.
            made = [tensor for tensor in inputs if sources[tensor] != {tensor}]
            if self._is_backward and not is_gradient(operation):
                self._doubled.update(made)
                for tensor in made:
                    self._store(tensor, time)
            elif not mesh_internals.is_lookup(operation):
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


# Only the schedule's constants depend on where a run ends.
ANY_LAST_STEP = 1000
_LANES_OF_A_TPU = 128


@dataclasses.dataclass(frozen=True)
class Split:
    """One way to spread a step: a mesh, and each replica's rows in `microbatches` parts."""

    mesh: Mesh
    batch_size: int
    microbatches: int
    fully_sharded: bool

    @property
    def rows(self) -> int:
        """The rows that a device works on at once."""
        return self.batch_size // self.mesh.replicas // self.microbatches

    def slice_bytes(self, array: Array, lanes: int = 1) -> int:
        """Returns the size of a device's slice of a tensor from a graph of one row.

        Whichever dimension wastes the least is padded to a multiple of `lanes`.
        """
        axes, ways = self.mesh.split_of_activation(array.dimensions), dict(self.mesh.axes)
        sizes = [
            size * self.rows if name == "batch" else size // (ways[axis] if axis else 1)
            for (name, size), axis in zip(array.dimensions, axes, strict=True)
        ]
        items = math.prod(sizes)
        padded = (items // size * (size + -size % lanes) for size in sizes if size)
        return min(padded, default=items) * array.item_bytes


@dataclasses.dataclass(frozen=True)
class Memory:
    """Bytes on each device."""

    weights: int
    optimizer: int
    gradients: int
    activations: int

    @property
    def total(self) -> int:
        return sum(dataclasses.astuple(self))


class Footprint:
    """What a step holds and sends, given the outline of a `TrainStep` on a single row."""

    def __init__(self, traced: TracedGraph, precision: Precision, platform: str) -> None:
        operations = [operation for operation, _ in traced.operations]
        self.variables: Variables = traced.variables
        self._variables = collections.Counter(
            dataclasses.replace(v, name="") for v in traced.variables.values()
        )
        self.flops_per_row = training_flops(traced)
        self.model_flops_per_row = training_flops(traced, recomputed=False)
        self.shapes = shapes_of(operations)
        self.precision = precision
        self._exchanged = collections.Counter(
            Array.of(tensor)
            for operation in operations
            if isinstance(operation, FlashAttention | FlashGradient)
            for tensor in (*operation.inputs, *operation.outputs)
        )
        self._is_on_cpu = platform == "cpu"
        self._liveness = Liveness(operations, self._is_on_cpu)
        self._lanes = _LANES_OF_A_TPU if platform == "tpu" else 1
        self._sums = collections.Counter(
            (Array.of(operation.outputs[0]), _summed_dimensions(operation))
            for operation in operations
            if isinstance(operation, mtf.EinsumOperation | mtf.ReduceOperation)
        )
        self.sizes: dict[str, set[int]] = collections.defaultdict(set)
        for operation in operations:
            for name, size in (dim for tensor in operation.outputs for dim in tensor.shape.dims):
                if name not in ("batch", "outer_batch"):
                    self.sizes[name].add(size)

    def working_weights(self, split: Split) -> int:
        """Returns the bytes of weights that a device multiplies by, once FSDP has gathered them."""
        gathered = self._items_on_a_device(dataclasses.replace(split, fully_sharded=False))
        items = sum(count for variable, count in gathered if variable.is_weight)
        return items * BYTES[self.precision.activations]

    def state(self, split: Split) -> Memory:
        """Returns the memory apart from the activations."""
        stored: collections.Counter[bool] = collections.Counter()
        weight_items = 0
        for variable, items in self._items_on_a_device(split):
            stored[variable.is_weight] += items * variable.dtype.itemsize
            weight_items += items * variable.trainable

        # Gradients have the activations' format. So has a second copy of the weights, which
        # microbatches share, and which otherwise is made only as each layer needs it.
        narrow = weight_items * BYTES[self.precision.activations]
        has_copy = split.microbatches > 1 and self.precision.activations != self.precision.weights
        weights = stored[True] + narrow if has_copy else stored[True]
        return Memory(weights, stored[False], narrow, 0)

    def memory(self, split: Split) -> Memory:
        in_the_loss, in_blocks = self._liveness.peaks(lambda a: split.slice_bytes(a, self._lanes))
        state = self.state(split)
        if self._is_on_cpu:
            # Its scan over blocks copies the variables that it updates, which count as gradients.
            # Those copies, and a lone microbatch's gradients, take the room that the logits leave.
            copies = state.weights - self._frozen_bytes(split) + state.optimizer
            in_the_loss -= copies + (state.gradients if split.microbatches == 1 else 0)
            state = dataclasses.replace(state, gradients=state.gradients + copies)
        return dataclasses.replace(state, activations=max(in_the_loss, in_blocks))

    def _frozen_bytes(self, split: Split) -> int:
        return sum(
            items * variable.dtype.itemsize
            for variable, items in self._items_on_a_device(split)
            if variable.is_weight and not variable.trainable
        )

    def _items_on_a_device(self, split: Split) -> Iterator[tuple[VariableSpec, int]]:
        for variable, count in self._variables.items():
            slices = split.mesh.slices_of_variable(variable.dimensions, split.fully_sharded)
            yield variable, count * variable.size // slices

    def communication(self, split: Split) -> int:
        """Returns the bytes that each device sends in a step, with sums taken round a ring."""
        mesh, sent = split.mesh, 0.0
        for (array, summed), count in self._sums.items():
            devices = math.prod(dict(mesh.axes)[a] for a in set(map(mesh.axis_of, summed)) if a)
            # A sum over the batch is a gradient, which is sent once, whatever the microbatches.
            is_per_row = any(name == "batch" for name, _ in array.dimensions)
            times = count * (split.microbatches if is_per_row else 1)
            sent += times * split.slice_bytes(array) * 2 * (devices - 1) / devices
        ways = mesh.ways("length") if mesh.splits_sequences else 1
        exchanged = sum(split.slice_bytes(a) * count for a, count in self._exchanged.items())
        sent += split.microbatches * exchanged * (ways - 1) / ways
        if split.fully_sharded:
            shards = mesh.replicas * ways
            sent += 2 * split.microbatches * self.working_weights(split) * (shards - 1) / shards
        return round(sent)


def _summed_dimensions(operation: Any) -> frozenset[str]:
    names = {name for tensor in operation.inputs for name in tensor.shape.dimension_names}
    return frozenset(names - set(operation.outputs[0].shape.dimension_names))


def footprint_of(spec: ModelSpec) -> Footprint:
    step = spec.train_step(0, ANY_LAST_STEP)
    # The model axis stays, since a masked vocabulary is padded to suit it.
    mesh = spec.plan.mesh
    kept = mesh.axis_of("vocab") if spec.network.tokens_before_masked_padding else None
    axes = tuple(axis for axis in mesh.axes if axis[0] == kept)
    alone = dataclasses.replace(spec.network, mesh=Mesh(axes, mesh.rules))
    program = dataclasses.replace(step, network=alone, microbatches=1)
    signature = tuple(spec.packed_signature(rows=1).items())
    return _footprint(program, signature, spec.plan.platform)


@functools.lru_cache(maxsize=2)
def _footprint(program: Any, signature: Any, platform: str) -> Footprint:
    return Footprint(trace(program, dict(signature)), program.network.precision, platform)
