"""Pipeline parallelism: cuts a training step's graph into the programs of its stages.

The model is built as it is without a pipeline, and marks where its layers begin. Each stage then
gets its own part of the backward pass. Any tensor that a later stage reads from an earlier one,
such as the encoder's output, is sent between them. A weight that several stages read is tied.

A stage has up to four programs, each a `Piece`. The forward pass and the backward pass run for each
microbatch. The stage's share of the gradient norm and the update of its variables run once a step.
"""

import bisect
import collections
import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import mesh_tensorflow as mtf

from mtf_model.config.plan import Plan
from mtf_model.errors import UsageError
from mtf_model.layers import mesh_internals
from mtf_model.layers.compiler_hints import Cuts, LayerStart, Marker
from mtf_model.models.freezing import FrozenVariable
from mtf_model.models.network import Features
from mtf_model.models.program import (
    Built,
    FeatureSpec,
    Model,
    Signature,
    StageAssignment,
    TracedGraph,
    trace,
)
from mtf_model.models.saved_activations import is_saved_for_backward
from mtf_model.models.train_step import Losses, LossScale, TrainStep, squared_norm
from mtf_model.parallel import pipeline
from mtf_model.parallel.pipeline import BACKWARD, FORWARD, Schedule

MICROBATCH = "microbatch"
NORM, UPDATE = "norm", "update"


def trace_training(
    step: TrainStep, signature: Signature, plan: Plan, how: pipeline.Partition | None
) -> TracedGraph:
    """Traces a training step, and cuts it into stages if the plan has several."""
    stages, virtual = plan.stages, plan.virtual_stages
    if stages == 1:
        return trace(step, signature)
    if virtual > 1 and step.microbatches % stages:
        raise UsageError(
            f"virtual_stages={virtual} takes microbatches in groups of pipeline_stages={stages}, "
            f"and there are {step.microbatches}. Give a multiple of {stages} as microbatches, with "
            "a batch_size to suit."
        )
    listing = trace(_LayerListing(step.network, step.losses), signature).built.staging
    assert listing is not None
    boundaries = pipeline.boundaries(
        listing.layers, stages, "parameters" if how is None else how, virtual
    )
    pipelined = PipelinedStep(**vars(step), boundaries=boundaries, virtual=virtual)
    return trace(pipelined, {**signature, MICROBATCH: FeatureSpec(())})


class Summed(Marker):
    """Accumulates its input over a step's microbatches, in float32."""

    def __init__(self, x: Any) -> None:
        super().__init__([mtf.to_float(x)])


@dataclasses.dataclass(frozen=True)
class _LayerListing:
    """A forward pass that is built only to list the model's layers and their weights."""

    network: Model
    losses: Losses

    def build(self, features: Features) -> Built:
        joined = self.network.joined(features)
        sums = self.losses(self.network, joined, joined, 1, Cuts())
        return Built(sums, staging=StageAssignment(_layers(joined["targets"].graph)[0]))


@dataclasses.dataclass(frozen=True)
class PipelinedStep(TrainStep):
    """A `TrainStep` cut into stages. `boundaries` has the first layer of each later stage.

    It takes the whole batch, and the feature `microbatch`, which is the index of the part to use.
    Each set of devices runs `virtual` virtual stages, and the graph counts each one as a stage.
    """

    boundaries: tuple[int, ...] = ()
    virtual: int = 1

    @property
    def order(self) -> Schedule:
        return Schedule(self.stages // self.virtual, self.microbatches, self.virtual)

    @property
    def stages(self) -> int:
        return len(self.boundaries) + 1

    def build(self, features: Features) -> Built:
        index = features[MICROBATCH]
        whole = self.network.joined({n: x for n, x in features.items() if n != MICROBATCH})
        graph, scale = index.graph, LossScale.of(index.mesh, self.network.precision)
        microbatch = {name: self._select(x, index) for name, x in whole.items()}
        cuts = Cuts(self.boundaries)
        sums = self.losses(self.network, microbatch, whole, self.microbatches, cuts)
        loss = scale.scaled(sums["objective"]) if scale else sums["objective"]
        sums = {name: Summed(value).outputs[0] for name, value in sums.items()}

        layers, operations = _layers(graph)
        forward: list[list[Any]] = [[] for _ in range(self.stages)]
        for number, of_a_layer in enumerate(operations):
            forward[bisect.bisect(self.boundaries, number)] += of_a_layer
        places = {op: (stage, FORWARD) for stage, ops in enumerate(forward) for op in ops}
        variables = self.trained(graph)
        partial = _backward(forward, loss, variables, places)
        # An operation that depends on no weight, such as a mask, is recomputed from the batch by
        # each stage that needs it.
        learned = set(
            mesh_internals.downstream(graph.operations, [v.value for v in graph.all_variables])
        )
        places = {op: at for op, at in places.items() if op in learned or isinstance(op, Summed)}

        gradients = {
            v: mtf.add_n(list(partial[v].values())) if partial[v] else None for v in variables
        }
        gradients = scale.unscaled(gradients) if scale else gradients
        owners = {variable.name: min(partial[variable], default=0) for variable in variables}
        squares = []
        for stage in sorted({owners[v.name] for v in variables if partial[v]}):
            squares.append(squared_norm(g for v, g in gradients.items() if owners[v.name] == stage))
            places[squares[-1].operation] = (stage, NORM)
        staging = StageAssignment(layers, places, owners, index if self.microbatches > 1 else None)
        return dataclasses.replace(
            self.update(gradients, mtf.add_n(squares), sums, scale), staging=staging
        )

    def _select(self, x: Any, index: Any) -> Any:
        """Returns a microbatch's rows as `mtf.serialize_training_step` does: none change device."""
        batch, parts = (
            x.shape.get_dim_by_name("batch"),
            mtf.Dimension(MICROBATCH, self.microbatches),
        )
        rows = mtf.Dimension("batch", batch.size // parts.size)
        return mtf.gather(mtf.replace_dimensions(x, batch, [rows, parts]), index, parts)


def _layers(graph: Any) -> tuple[list[pipeline.Layer], list[list[Any]]]:
    """Returns a graph's layers, and each one's operations. Any earlier ones go to the first."""
    starts: list[Any] = []
    operations: list[list[Any]] = [[]]
    for operation in graph.operations:
        if isinstance(operation, LayerStart):
            if starts:
                operations.append([])
            starts.append(operation)
        elif not isinstance(operation, mtf.Variable):
            operations[-1].append(operation)

    def weights(of_a_layer: Sequence[Any]) -> dict[str, int]:
        read = (tensor.operation for tensor in mesh_internals.read_from_outside(of_a_layer))
        variables = (v for v in read if isinstance(v, mtf.Variable))
        return {v.name: v.size for v in variables if v.trainable or isinstance(v, FrozenVariable)}

    pairs = zip(starts, operations, strict=True)
    return [
        pipeline.Layer(start.layer, start.kind, weights(ops)) for start, ops in pairs
    ], operations


def _backward(
    forward: list[list[Any]], loss: Any, variables: list[Any], places: dict[Any, tuple[int, str]]
) -> Mapping[Any, dict[int, Any]]:
    """Adds each stage's backward pass. Returns each variable's `Summed` gradient in each stage."""
    graph, trained = loss.graph, {variable.value: variable for variable in variables}
    active = set(mesh_internals.downstream(graph.operations, trained))
    arriving = collections.defaultdict(list, {loss: [mtf.ones(loss.mesh, [])]})
    partial: dict[Any, dict[int, Any]] = collections.defaultdict(dict)
    for stage, operations in reversed(list(enumerate(forward))):
        ys = [y for operation in operations for y in operation.outputs if y in arriving]
        read = mesh_internals.read_from_outside(operations)
        xs = [x for x in read if x in trained or (x.operation in active and x.dtype.is_floating)]
        start = len(graph.operations)
        found = (
            mtf.gradients(ys, xs, [mtf.add_n(arriving[y]) for y in ys], operations) if ys else []
        )
        for x, gradient in zip(xs, found, strict=False):
            if gradient is not None and x in trained:
                partial[trained[x]][stage] = Summed(gradient).outputs[0]
            elif gradient is not None:
                arriving[x].append(gradient)
        places.update(dict.fromkeys(graph.operations[start:], (stage, BACKWARD)))
    return partial


@dataclasses.dataclass(frozen=True)
class Piece:
    """One program of one stage. The names of its tensors are the same in every build of a graph.

    Attributes:
        variables: The names of the variables that it reads or assigns to.
        assigned: The names of the variables that it assigns to.
        takes: The tensors that other pieces give, and the finished sums that it reads.
        gives: The tensors that other pieces take.
        adds: What it adds to each accumulator, such as a gradient's, for each microbatch.
        outputs: The step's outputs, if this piece is the one to return them.
    """

    stage: int
    phase: str
    variables: list[str]
    assigned: list[str]
    takes: Mapping[str, Any]
    gives: Mapping[str, Any]
    adds: Mapping[str, Any]
    outputs: Mapping[str, Any]


def pieces_of(built: Built, stages: int) -> list[Piece]:
    """Returns the pieces that have work to do, each after those whose tensors it takes.

    The search goes backwards from the updates, so each piece computes only what later pieces read.
    """
    staging = built.staging
    assert staging is not None
    new_values: dict[int, dict[str, list[Any]]] = collections.defaultdict(dict)
    for update in built.updates:
        for variable, value in zip(update.variables, update.inputs, strict=True):
            owner = _owner(variable.name, staging.owners)
            new_values[owner].setdefault(variable.name, []).append(value)

    names: dict[Any, str] = {}
    wanted: dict[tuple[int, str], dict[str, Any]] = collections.defaultdict(dict)
    forward = range(stages)
    order = [(FORWARD, forward), (BACKWARD, forward[::-1]), (NORM, forward), (UPDATE, forward)]
    pieces = []
    for stage, phase in reversed([(stage, phase) for phase, run in order for stage in run]):
        asked = wanted[stage, phase]
        adds = {
            n: t.operation.inputs[0] for n, t in asked.items() if isinstance(t.operation, Summed)
        }
        gives = {name: tensor for name, tensor in asked.items() if name not in adds}
        assigned = new_values[stage] if phase == UPDATE else {}
        outputs = built.outputs if (stage, phase) == (stages - 1, UPDATE) else {}
        roots = [*gives.values(), *adds.values(), *outputs.values()]
        roots += [value for values in assigned.values() for value in values]
        variables, taken = _sources(roots, (stage, phase), staging.places)
        for tensor in taken:
            name = names.setdefault(tensor, f"tensor_{len(names)}")
            wanted[staging.places[tensor.operation]][name] = tensor
        if roots:
            takes = {names[tensor]: tensor for tensor in taken}
            read = sorted({*variables, *assigned})
            pieces.append(Piece(stage, phase, read, sorted(assigned), takes, gives, adds, outputs))
    return pieces[::-1]


def _owner(name: str, owners: Mapping[str, int]) -> int:
    """Returns the stage of a weight, or of the weight that optimizer state is named after."""
    starts = (name[:end] for end in range(len(name), 0, -1))
    return next((owners[start] for start in starts if start in owners), 0)


def _sources(
    roots: Iterable[Any], place: tuple[int, str], places: Mapping[Any, tuple[int, str]]
) -> tuple[list[str], list[Any]]:
    """Returns the variables and other pieces' tensors that the piece at `place` needs for `roots`.

    A backward piece recomputes the cheap values of its own stage's forward pass.
    """
    variables, taken, seen, pending = [], [], set(), list(roots)
    while pending:
        tensor = pending.pop()
        if tensor in seen:
            continue
        seen.add(tensor)
        operation = tensor.operation
        made_in = places.get(operation, place)
        is_kept = "batch" in tensor.shape.dimension_names and is_saved_for_backward(operation)
        is_redone = made_in == (place[0], FORWARD) and not is_kept
        if isinstance(operation, mtf.Variable):
            variables.append(operation.name)
        elif isinstance(operation, Summed) or not (made_in == place or is_redone):
            taken.append(tensor)
        else:
            pending += mesh_internals.inputs_of(operation)
    return variables, taken
