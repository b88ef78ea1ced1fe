"""Estimates a training step's memory and communication on any mesh, from one small graph.

The graph is built once, for one row on one device. Its tensors keep their dimensions' names, so
their slices on any mesh, at any microbatch size, are a matter of arithmetic.
"""

import collections
import dataclasses
import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import mesh_tensorflow as mtf

from mtf_model.assembly.spec import ModelSpec
from mtf_model.graph.cost import training_flops
from mtf_model.graph.keeping import is_offloaded, is_worth_keeping
from mtf_model.graph.outline import Outline, Variables, outline, shapes_of
from mtf_model.graph.program import Dimensions, dimensions_of
from mtf_model.layers.compiler_hints import Barrier, ToDevice
from mtf_model.layers.flash import FlashAttention, FlashGradient
from mtf_model.plan.mesh import Mesh
from mtf_model.plan.precision import BYTES, Precision

# Only the schedule's constants depend on where a run ends.
ANY_LAST_STEP = 1000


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


@dataclasses.dataclass(frozen=True)
class _Array:
    dimensions: Dimensions
    item_bytes: int

    @classmethod
    def of(cls, tensor: Any) -> "_Array":
        return cls(dimensions_of(tensor), tensor.dtype.size)

    def slice_bytes(self, split: Split) -> int:
        mesh, names = split.mesh, dict(self.dimensions)
        # Flash attention's keys and values are split as its queries are.
        is_a_key = mesh.splits_sequences and "length" not in names
        aliases = {"memory_length": "length"} if is_a_key else {}
        sizes = (
            size * split.rows if name == "batch" else size // mesh.ways(aliases.get(name, name))
            for name, size in self.dimensions
        )
        return math.prod(sizes) * self.item_bytes


class Footprint:
    """What a step holds and sends, given the outline of a `TrainStep` on a single row."""

    def __init__(self, outline: Outline, precision: Precision) -> None:
        operations = [operation for operation, _ in outline.operations]
        self.variables: Variables = outline.variables
        self._variables = collections.Counter(
            dataclasses.replace(v, name="") for v in outline.variables.values()
        )
        self.flops_per_row = training_flops(outline)
        self.model_flops_per_row = training_flops(outline, recomputed=False)
        self.shapes = shapes_of(operations)
        self.precision = precision
        self._exchanged = collections.Counter(
            _Array.of(tensor)
            for operation in operations
            if isinstance(operation, FlashAttention | FlashGradient)
            for tensor in (*operation.inputs, *operation.outputs)
        )
        self._kept = collections.Counter(map(_Array.of, _kept_for_the_backward_pass(operations)))
        self._remade = [_Array.of(tensor) for tensor in _largest_recomputed_group(operations)]
        self._sums = collections.Counter(
            (_Array.of(operation.outputs[0]), _summed_dimensions(operation))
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
        items = sum(
            count * variable.size // split.mesh.slices_of_variable(variable.dimensions, False)
            for variable, count in self._variables.items()
            if variable.is_weight
        )
        return items * BYTES[self.precision.activations]

    def state(self, split: Split) -> Memory:
        """Returns the memory apart from the activations."""
        stored: collections.Counter[bool] = collections.Counter()
        weight_items = 0
        for variable, count in self._variables.items():
            items = (
                count
                * variable.size
                // split.mesh.slices_of_variable(variable.dimensions, split.fully_sharded)
            )
            stored[variable.is_weight] += items * variable.dtype.itemsize
            weight_items += items * variable.trainable

        # Gradients have the activations' format. So has a second copy of the weights, which
        # microbatches share, and which otherwise is made only as each layer needs it.
        narrow = weight_items * BYTES[self.precision.activations]
        has_copy = split.microbatches > 1 and self.precision.activations != self.precision.weights
        weights = stored[True] + narrow if has_copy else stored[True]
        return Memory(weights, stored[False], narrow, 0)

    def memory(self, split: Split) -> Memory:
        kept = [array.slice_bytes(split) * count for array, count in self._kept.items()]
        largest = max(array.slice_bytes(split) for array in self._kept)
        activations = sum(kept) + largest + sum(array.slice_bytes(split) for array in self._remade)
        return dataclasses.replace(self.state(split), activations=activations)

    def communication(self, split: Split) -> int:
        """Returns the bytes that each device sends in a step, with sums taken round a ring."""
        mesh, sent = split.mesh, 0.0
        for (array, summed), count in self._sums.items():
            devices = math.prod(dict(mesh.axes)[a] for a in set(map(mesh.axis_of, summed)) if a)
            # A sum over the batch is a gradient, which is sent once, whatever the microbatches.
            is_per_row = any(name == "batch" for name, _ in array.dimensions)
            times = count * (split.microbatches if is_per_row else 1)
            sent += times * array.slice_bytes(split) * 2 * (devices - 1) / devices
        ways = mesh.ways("length") if mesh.splits_sequences else 1
        exchanged = sum(a.slice_bytes(split) * count for a, count in self._exchanged.items())
        sent += split.microbatches * exchanged * (ways - 1) / ways
        if split.fully_sharded:
            shards = mesh.replicas * ways
            sent += 2 * split.microbatches * self.working_weights(split) * (shards - 1) / shards
        return round(sent)


def _summed_dimensions(operation: Any) -> frozenset[str]:
    names = {name for tensor in operation.inputs for name in tensor.shape.dimension_names}
    return frozenset(names - set(operation.outputs[0].shape.dimension_names))


def _kept_for_the_backward_pass(operations: Sequence[Any]) -> Iterable[Any]:
    """Returns the activations that the forward pass must leave in memory.

    A compiler redoes cheap elementwise work rather than keep its results. So each tensor that the
    backward pass reads is traced back to the products, sums and residuals that it comes from.
    """
    first_backward = _first_backward(operations)
    forward = set(operations[:first_backward])
    pending = [t for op in operations[first_backward:] for t in op.inputs if t.operation in forward]
    seen, kept = set(), []
    while pending:
        tensor = pending.pop()
        if tensor in seen or "batch" not in tensor.shape.dimension_names:
            continue
        seen.add(tensor)
        if is_offloaded(tensor):
            continue
        if is_worth_keeping(tensor.operation):
            kept.append(tensor)
        else:
            pending.extend(tensor.operation.inputs)
    return kept


def _largest_recomputed_group(operations: Sequence[Any]) -> list[Any]:
    """Returns the activations of one group of recomputed layers. Each begins with a barrier."""
    groups: list[list[Any]] = [[]]
    for operation in operations[_first_backward(operations) :]:
        if isinstance(operation, Barrier):
            groups.append([])
        elif isinstance(operation, ToDevice) or (
            "/gradients/" not in operation.name and is_worth_keeping(operation)
        ):
            groups[-1] += [t for t in operation.outputs if "batch" in t.shape.dimension_names]
    return max(groups, key=lambda group: sum(tensor.size * tensor.dtype.size for tensor in group))


def _first_backward(operations: Sequence[Any]) -> int:
    return next(n for n, operation in enumerate(operations) if "/gradients/" in operation.name)


def footprint_of(spec: ModelSpec) -> Footprint:
    step = spec.train_step(0, ANY_LAST_STEP)
    # The model axis stays, since a masked vocabulary is padded to suit it.
    mesh = spec.plan.mesh
    kept = mesh.axis_of("vocab") if spec.network.tokens_before_masked_padding else None
    axes = tuple(axis for axis in mesh.axes if axis[0] == kept)
    alone = dataclasses.replace(spec.network, mesh=Mesh(axes, mesh.rules))
    program = dataclasses.replace(step, network=alone, microbatches=1)
    return _footprint(program, tuple(spec.packed_signature(rows=1).items()))


@functools.lru_cache(maxsize=2)
def _footprint(program: Any, signature: Any) -> Footprint:
    return Footprint(outline(program, dict(signature)), program.network.precision)
