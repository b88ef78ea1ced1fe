"""A pipelined training step: the graph of one microbatch, with each operation placed in a stage.

The model is built as it is without a pipeline, and marks where its layers begin. Each stage then
gets its own part of the backward pass. Any tensor that a later stage reads from an earlier one,
such as the encoder's output, is sent between them. A weight that several stages read is tied.
"""

import bisect
import collections
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import mesh_tensorflow as mtf

from mtf_model.compat import mesh_graph
from mtf_model.errors import UsageError
from mtf_model.graph.freezing import FrozenVariable
from mtf_model.graph.loss_scale import LossScale
from mtf_model.graph.network import Features
from mtf_model.graph.outline import Outline, outline
from mtf_model.graph.program import Built, FeatureSpec, Model, Signature, Staging
from mtf_model.graph.train import Losses, TrainStep, squared_norm
from mtf_model.layers.compiler_hints import Marker
from mtf_model.layers.cuts import Cuts, LayerStart
from mtf_model.plan import partition
from mtf_model.plan.pipeline_schedule import BACKWARD, FORWARD, Schedule
from mtf_model.plan.plan import Plan

MICROBATCH = "microbatch"
NORM, UPDATE = "norm", "update"


def training_outline(
    step: TrainStep, signature: Signature, plan: Plan, how: partition.Partition | None
) -> Outline:
    """Returns the outline of a step, cut into stages if there are several."""
    stages, virtual = plan.stages, plan.virtual_stages
    if stages == 1:
        return outline(step, signature)
    if virtual > 1 and step.microbatches % stages:
        raise UsageError(
            f"virtual_stages={virtual} takes microbatches in groups of pipeline_stages={stages}, "
            f"and there are {step.microbatches}. Give a multiple of {stages} as microbatches, with "
            "a batch_size to suit."
        )
    survey = outline(_Survey(step.network, step.losses), signature).built.staging
    assert survey is not None
    boundaries = partition.boundaries(
        survey.layers, stages, "parameters" if how is None else how, virtual
    )
    pipelined = PipelinedStep(**vars(step), boundaries=boundaries, virtual=virtual)
    return outline(pipelined, {**signature, MICROBATCH: FeatureSpec(())})


class Summed(Marker):
    """Accumulates its input over a step's microbatches, in float32."""

    def __init__(self, x: Any) -> None:
        super().__init__([mtf.to_float(x)])


@dataclasses.dataclass(frozen=True)
class _Survey:
    """A forward pass that is built only to list the model's layers and their weights."""

    network: Model
    losses: Losses

    def build(self, features: Features) -> Built:
        joined = self.network.joined(features)
        sums = self.losses(self.network, joined, joined, 1, Cuts())
        return Built(sums, staging=Staging(_layers(joined["targets"].graph)[0]))


@dataclasses.dataclass(frozen=True)
class PipelinedStep(TrainStep):
    """A `TrainStep` cut into stages. `boundaries` has the first layer of each later stage.

    It takes the whole batch, and the feature `microbatch`, which is the index of the part to use.
    The graph treats each of the `virtual` spans on one set of devices as a stage of its own.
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
            mesh_graph.downstream(graph.operations, [v.value for v in graph.all_variables])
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
        staging = Staging(layers, places, owners, index if self.microbatches > 1 else None)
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


def _layers(graph: Any) -> tuple[list[partition.Layer], list[list[Any]]]:
    """Returns a graph's layers, and each one's operations. The first has those before it too."""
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
        read = (tensor.operation for tensor in mesh_graph.read_from_outside(of_a_layer))
        variables = (v for v in read if isinstance(v, mtf.Variable))
        return {v.name: v.size for v in variables if v.trainable or isinstance(v, FrozenVariable)}

    pairs = zip(starts, operations, strict=True)
    return [
        partition.Layer(start.layer, start.kind, weights(ops)) for start, ops in pairs
    ], operations


def _backward(
    forward: list[list[Any]], loss: Any, variables: list[Any], places: dict[Any, tuple[int, str]]
) -> Mapping[Any, dict[int, Any]]:
    """Adds each stage's backward pass. Returns each variable's `Summed` gradient in each stage."""
    graph, trained = loss.graph, {variable.value: variable for variable in variables}
    active = set(mesh_graph.downstream(graph.operations, trained))
    arriving = collections.defaultdict(list, {loss: [mtf.ones(loss.mesh, [])]})
    partial: dict[Any, dict[int, Any]] = collections.defaultdict(dict)
    for stage, operations in reversed(list(enumerate(forward))):
        ys = [y for operation in operations for y in operation.outputs if y in arriving]
        read = mesh_graph.read_from_outside(operations)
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
