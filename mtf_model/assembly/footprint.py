"""Estimates a training step's memory and communication on any mesh, from one small graph.

The graph is built once, for one row on one device. Its tensors keep their dimensions' names, so
their slices on any mesh, at any microbatch size, are a matter of arithmetic.
"""

import collections
import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import Any

import mesh_tensorflow as mtf

from mtf_model.assembly.liveness import Array, Liveness
from mtf_model.assembly.spec import ModelSpec
from mtf_model.graph.cost import training_flops
from mtf_model.graph.outline import Outline, Variables, VariableSpec, outline, shapes_of
from mtf_model.layers.flash import FlashAttention, FlashGradient
from mtf_model.plan.mesh import Mesh
from mtf_model.plan.precision import BYTES, Precision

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

    def __init__(self, outline: Outline, precision: Precision, platform: str) -> None:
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
    return Footprint(outline(program, dict(signature)), program.network.precision, platform)
