"""Lowers the markers of `layers/markers.py` to XLA's own, in a graph that XLA will compile."""

import functools
from typing import Any

from mtf_model.compat import mesh_graph, xla_markers
from mtf_model.layers.markers import Barrier, Resplit, ToDevice, ToHost, Written
from mtf_model.plan.mesh import Mesh


def use_barriers(graph: Any) -> None:
    _lower_all(graph, Barrier, xla_markers.barrier)


def use_host_memory(graph: Any) -> None:
    _lower_all(graph, ToHost, functools.partial(xla_markers.move, "MoveToHost"))
    _lower_all(graph, ToDevice, functools.partial(xla_markers.move, "MoveToDevice"))


def use_writes_in_place(graph: Any) -> None:
    for operation, _ in mesh_graph.walk(graph.operations):
        if isinstance(operation, Written):
            write = functools.partial(_write, operation.axis)
            mesh_graph.lower_with(operation, functools.partial(operation.lower_as, write))


def _write(axis: int, _: Any, old: Any, new: Any, position: Any) -> list[Any]:
    # Without the barrier, XLA repeats the write for each reader, and so has to copy the cache.
    return [
        *xla_markers.barrier(xla_markers.overwritten(old, new, axis, position)),
        old,
        new,
        position,
    ]


def use_shardings(graph: Any, mesh: Mesh) -> None:
    """Is for a graph that is lowered whole, and split by XLA afterwards."""
    for operation, _ in mesh_graph.walk(graph.operations):
        if isinstance(operation, Resplit) and mesh.size > 1:
            mesh_graph.lower_with(operation, functools.partial(_resplit, operation, mesh))


def _lower_all(graph: Any, kind: Any, function: Any) -> None:
    for operation, _ in mesh_graph.walk(graph.operations):
        if isinstance(operation, kind):
            mesh_graph.lower_with(operation, functools.partial(operation.lower_as, function))


def _resplit(operation: Any, mesh: Mesh, lowering: Any) -> None:
    (before,), (after,) = operation.inputs, operation.outputs
    names, sizes = zip(*mesh.axes, strict=True)

    def constrain(value: Any) -> Any:
        # The first constraint keeps the second from spreading back to what makes the tensor.
        for tensor in (before, after):
            axes = [mesh.axis_of(name) for name in tensor.shape.dimension_names]
            value = xla_markers.split(value, sizes, [names.index(a) if a else -1 for a in axes])
        return value

    lowering.set_tensor_lowering(
        after, lowering.mesh_impl(after).slicewise(constrain, lowering.tensors[before])
    )
