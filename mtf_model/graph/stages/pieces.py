"""Cuts a `PipelinedStep`'s graph into the programs that its stages run.

A stage has up to four: the forward pass and the backward pass, which run for each microbatch; its
share of the gradient norm; and the update of its variables.
"""

import collections
import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

import mesh_tensorflow as mtf

from mtf_model.compat import mesh_graph
from mtf_model.graph.keeping import is_worth_keeping
from mtf_model.graph.program import Built
from mtf_model.graph.stages.pipelined import NORM, UPDATE, Summed
from mtf_model.plan.pipeline_schedule import BACKWARD, FORWARD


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

    It goes backwards from the updates, so that each piece is known to compute just what later ones
    ask of it.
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
        is_kept = "batch" in tensor.shape.dimension_names and is_worth_keeping(operation)
        is_redone = made_in == (place[0], FORWARD) and not is_kept
        if isinstance(operation, mtf.Variable):
            variables.append(operation.name)
        elif isinstance(operation, Summed) or not (made_in == place or is_redone):
            taken.append(tensor)
        else:
            pending += mesh_graph.inputs_of(operation)
    return variables, taken
