"""A plan's figures for each pipeline stage, and a drawing of the 1F1B schedule."""

import bisect
import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from mtf_model.backends.xla.compiling import compile_pieces
from mtf_model.backends.xla.placement import Placement
from mtf_model.io.messages import aligned, gibibytes
from mtf_model.layers import mesh_internals
from mtf_model.models.program import TracedGraph
from mtf_model.models.stages import Piece, PipelinedStep, pieces_of
from mtf_model.parallel.pipeline import BACKWARD, FORWARD, parameters_of
from mtf_model.planner import compiler
from mtf_model.planner.memory import Array, LayerRange, MemoryModel, Split, Stage

_MAX_SLOTS_DRAWN = 28


class StageEstimate(dict[str, Any]):
    """The figures of `stage_figures`, which print as a table."""

    def __str__(self) -> str:
        return "\n".join(stage_lines(self))

    __repr__ = __str__


def stage_figures(
    traced: TracedGraph, fully_sharded: bool, platform: str = "cpu"
) -> dict[str, Any]:
    """Returns `stages`, `idle_share` and `schedule`, as docs/pipelines.md describes them."""
    step, staging = traced.program, traced.built.staging
    assert isinstance(step, PipelinedStep)
    assert staging is not None
    pieces, stages = pieces_of(traced.built, step.stages), []
    rows = dict(next(iter(traced.signature.values())).dimensions)["batch"]
    split = Split(step.network.mesh, rows, step.microbatches, fully_sharded)
    order = step.order
    for stage in range(order.stages):
        layers = {
            number: layer
            for number, layer in enumerate(staging.layers)
            if bisect.bisect(step.boundaries, number) % order.stages == stage
        }
        part = _stage_of(traced, pieces, stage, split)
        model = MemoryModel(traced, platform, part)
        memory = model.peak(split)
        stages.append(
            {
                "layers": [{"name": x.name, "type": x.kind, "index": n} for n, x in layers.items()],
                "parameters": parameters_of([*layers.values()]),
                "live_microbatches": order.max_in_flight(stage),
                "estimated_bytes_per_device": memory.total,
                "estimated_memory": dataclasses.asdict(memory),
                "bytes_between_passes": model.between_passes(split).total,
                "bytes_to_other_stages": _bytes_sent(pieces, part, split),
            }
        )
    return {"stages": stages, "idle_share": order.idle_share, "schedule": order.timetable()}


def compile_stages(
    traced: TracedGraph, placements: Sequence[Placement], stages: list[dict[str, Any]]
) -> compiler.Compiled:
    """Adds each stage's `bytes_per_device` to its figures, and returns those of the whole.

    That is what the stage holds between its programs, plus the compiler's figure for the largest
    program's temporaries.
    """
    assert isinstance(traced.program, PipelinedStep)
    compiled = compile_pieces(traced, pieces_of(traced.built, traced.program.stages), placements)
    programs = [(piece, compiler.read_figures(program)) for piece, program in compiled]
    for number, stage in enumerate(stages):
        own = [figures for piece, figures in programs if piece.stage % len(stages) == number]
        working = max((figures.temporary_bytes for figures in own), default=0)
        stage["bytes_per_device"] = stage["bytes_between_passes"] + working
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


def _stage_of(traced: TracedGraph, pieces: Sequence[Piece], index: int, split: Split) -> Stage:
    """Returns the variables and the operations of one stage."""
    assert isinstance(traced.program, PipelinedStep)
    assert traced.built.staging is not None
    schedule, places, ranges = traced.program.order, traced.built.staging.places, {}
    for number in range(index, schedule.spans, schedule.stages):
        passes = ((number, FORWARD), (number, BACKWARD))
        operations = [
            op for op, loops in traced.operations if places.get((*loops, op)[0]) in passes
        ]
        read = mesh_internals.read_from_outside(operations)
        ranges[number] = LayerRange(operations, [x for x in read if x.operation in places])
    names = {name for piece in pieces if piece.stage in ranges for name in piece.variables}
    variables = [traced.variables[name] for name in names]
    return Stage(variables, ranges, split.batch_size // split.microbatches, index, schedule)


def _bytes_sent(pieces: Sequence[Piece], stage: Stage, split: Split) -> int:
    """Counts a step's activations, gradients and tied weights that go to other stages."""
    sent, stages = 0, stage.schedule.stages
    for other in {*range(stages)} - {stage.index}:
        wanted = {name for p in pieces if p.stage % stages == other for name in p.takes}
        for piece in (piece for piece in pieces if piece.stage in stage.ranges):
            times = split.microbatches if piece.phase in (FORWARD, BACKWARD) else 1
            for array in (Array.of(x) for name, x in piece.gives.items() if name in wanted):
                sent += times * split.slice_bytes(array, stage.traced_rows)
            # A tied weight's gradient goes to the stage that updates it, and the weight comes back.
            for array in (Array.of(x) for name, x in piece.adds.items() if name in wanted):
                sent += 2 * split.items_of_variable(array.dimensions) * array.item_bytes
    return sent
