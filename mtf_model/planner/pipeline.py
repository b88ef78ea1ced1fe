"""Estimates each pipeline stage's memory and communication, and draws the 1F1B schedule."""

import bisect
import dataclasses
import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from mtf_model.backends.xla.compiling import compile_pieces
from mtf_model.backends.xla.placement import Placement
from mtf_model.io.messages import aligned, gibibytes
from mtf_model.models.program import Dimensions, TracedGraph, dimensions_of
from mtf_model.models.saved_activations import is_offloaded
from mtf_model.models.stages import Piece, PipelinedStep, pieces_of
from mtf_model.parallel.mesh import Mesh
from mtf_model.parallel.pipeline import BACKWARD, FORWARD, Schedule, parameters_of
from mtf_model.planner import compiler

_MAX_SLOTS_DRAWN = 28


@dataclasses.dataclass(frozen=True)
class _Slices:
    """Computes the size of one device's slice of a tensor, on a stage's mesh."""

    mesh: Mesh
    fully_sharded: bool

    def items(self, dimensions: Dimensions) -> int:
        is_sharded = self.fully_sharded and "batch" not in dict(dimensions)
        whole = math.prod(size for _, size in dimensions)
        return whole // self.mesh.slices_of_variable(dimensions, is_sharded)

    def bytes_of(self, tensors: Iterable[Any]) -> int:
        return sum(self.items(dimensions_of(t)) * t.dtype.size for t in set(tensors))


class StageEstimate(dict[str, Any]):
    """The figures of `stage_figures`, which print as a table."""

    def __str__(self) -> str:
        return "\n".join(stage_lines(self))

    __repr__ = __str__


def stage_figures(traced: TracedGraph, fully_sharded: bool) -> dict[str, Any]:
    """Returns `stages`, `idle_share` and `schedule`, as docs/pipelines.md describes them."""
    step, staging = traced.program, traced.built.staging
    assert isinstance(step, PipelinedStep)
    assert staging is not None
    pieces, stages = pieces_of(traced.built, step.stages), []
    slices = _Slices(step.network.mesh, fully_sharded)
    order = step.order
    for stage in range(order.stages):
        layers = {
            number: layer
            for number, layer in enumerate(staging.layers)
            if bisect.bisect(step.boundaries, number) % order.stages == stage
        }
        memory = _memory(traced, pieces, order, stage, slices)
        stages.append(
            {
                "layers": [{"name": x.name, "type": x.kind, "index": n} for n, x in layers.items()],
                "parameters": parameters_of([*layers.values()]),
                "live_microbatches": order.most_held(stage),
                "estimated_bytes_per_device": sum(memory.values()),
                "estimated_memory": memory,
                "bytes_to_other_stages": _bytes_sent(pieces, order, stage, slices),
            }
        )
    return {"stages": stages, "idle_share": order.idle_share, "schedule": order.timetable()}


def compile_stages(
    traced: TracedGraph, placements: Sequence[Placement], stages: list[dict[str, Any]]
) -> compiler.Compiled:
    """Adds each stage's `bytes_per_device` to its figures, and returns those of the whole.

    A stage holds its variables, sums and saved activations between programs, and each program
    needs its temporaries besides.
    """
    assert isinstance(traced.program, PipelinedStep)
    compiled = compile_pieces(traced, pieces_of(traced.built, traced.program.stages), placements)
    programs = [(piece, compiler.read_figures(program)) for piece, program in compiled]
    for number, stage in enumerate(stages):
        own = [figures for piece, figures in programs if piece.stage % len(stages) == number]
        working = max((figures.temporary_bytes for figures in own), default=0)
        stage["bytes_per_device"] = stage["estimated_bytes_per_device"] + working
    return compiler.combined([f for _, f in programs], max(s["bytes_per_device"] for s in stages))


def stage_lines(figures: Mapping[str, Any]) -> list[str]:
    """Returns the table of stages, and the drawing of their schedule."""
    rows = [("Stage", "Layers", "Parameters", "Memory a device")]
    for number, stage in enumerate(figures["stages"]):
        spans = itertools.groupby(enumerate(stage["layers"]), lambda x: x[1]["index"] - x[0])
        layers = "; ".join(_span_in_words([layer for _, layer in span]) for _, span in spans)
        size = gibibytes(stage.get("bytes_per_device", stage["estimated_bytes_per_device"]))
        rows.append((str(number), layers, f"{stage['parameters']:,}", size))
    drawing = []
    for number, slots in enumerate(figures["schedule"]):
        half, marks = _MAX_SLOTS_DRAWN // 2, [slot or "." for slot in slots]
        shown = marks if len(marks) <= 2 * half else [*marks[:half], "~", *marks[-half:]]
        drawing.append((f"Stage {number}", *shown))
    title = f"Forward and backward passes, with equal stages {figures['idle_share']:.0%} idle:"
    return [*aligned(rows), "", title, *aligned(drawing, " ")]


def _span_in_words(layers: Sequence[Mapping[str, Any]]) -> str:
    ends = layers[:: len(layers) - 1 or 1]
    return f"{'-'.join(str(x['index']) for x in ends)}: {' to '.join(x['name'] for x in ends)}"


def _memory(
    traced: TracedGraph, pieces: list[Piece], order: Schedule, stage: int, slices: _Slices
) -> dict[str, int]:
    pieces = [piece for piece in pieces if piece.stage % order.stages == stage]
    stored = {True: 0, False: 0}
    for name in {name for piece in pieces for name in piece.variables}:
        variable = traced.variables[name]
        stored[variable.is_weight] += slices.items(variable.dimensions) * variable.dtype.itemsize
    passes = [piece for piece in pieces if piece.phase in (FORWARD, BACKWARD)]
    taken = {
        span: slices.bytes_of(
            t for p in passes if p.stage == span for t in p.takes.values() if not is_offloaded(t)
        )
        for span in range(stage, order.spans, order.stages)
    }
    return {
        "weights": stored[True],
        "optimizer": stored[False],
        "gradients": slices.bytes_of(tensor for piece in passes for tensor in piece.adds.values()),
        "activations": order.most_held(stage, taken),
    }


def _bytes_sent(pieces: list[Piece], order: Schedule, stage: int, slices: _Slices) -> int:
    """Counts a step's activations, gradients and tied weights that go to other stages."""
    sent = 0
    for other in {*range(order.stages)} - {stage}:
        wanted = {name for p in pieces if p.stage % order.stages == other for name in p.takes}
        for piece in (piece for piece in pieces if piece.stage % order.stages == stage):
            times = order.microbatches if piece.phase in (FORWARD, BACKWARD) else 1
            sent += times * slices.bytes_of(t for name, t in piece.gives.items() if name in wanted)
            # A tied weight comes back the size of the gradient that went.
            sent += 2 * slices.bytes_of(t for name, t in piece.adds.items() if name in wanted)
    return sent
