"""Lowers a program in an Estimator's `model_fn`, and moves values in and out of its variables."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import mesh_tensorflow as mtf
import numpy as np
import tensorflow.compat.v1 as tf

from mtf_model.backends.estimator import estimator_internals
from mtf_model.config.settings import Settings
from mtf_model.layers import mesh_internals
from mtf_model.layers.compiler_hints import Barrier
from mtf_model.models import lookups, randomness
from mtf_model.models.program import Program, assemble
from mtf_model.models.weights import Weights

_BYTES_PER_TRANSFER = 2**28
# The first host of a TPU also keeps each replica's compiled program, of about this size.
_PROGRAM_BYTES = 300 * 10**6


@dataclasses.dataclass(frozen=True)
class Lowered:
    """A program as TensorFlow operations. `masters` are the whole, unsliced variables."""

    lowering: Any
    outputs: Mapping[str, Any]
    updates: list[Any]
    masters: Mapping[str, Any]

    def scaffold(self, saved: Callable[[str | None], tuple[Weights, int]]) -> Any:
        """Returns a Scaffold that takes the weights and step from `saved(checkpoint path)`."""
        step_variable = tf.train.get_global_step()
        loaded = {variable.ref() for variable in [step_variable, *self.masters.values()]}
        others = tf.variables_initializer(
            [v for v in tf.global_variables() if v.ref() not in loaded]
        )

        def load(session: Any, path: str | None) -> None:
            weights, step = saved(path)
            session.run(others)
            _assign(session, [(step_variable, step)])
            group: list[tuple[Any, Any]] = []
            for name, value in weights.each():
                group.append((self.masters[name], value))
                if sum(held.nbytes for _, held in group) >= _BYTES_PER_TRANSFER:
                    _assign(session, group)
                    group.clear()
            _assign(session, group)

        return tf.train.Scaffold(
            init_op=others,
            init_fn=lambda _, session: load(session, None),
            saver=_Loader(load),
            local_init_op=tf.group(
                tf.train.Scaffold.default_local_init_op(), self.lowering.copy_masters_to_slices()
            ),
        )

    def read(self, session: Any, step: int) -> Weights:
        """Returns the masters' values, fetched a group at a time as they are asked for."""
        shapes = {name: tuple(master.shape.as_list()) for name, master in self.masters.items()}
        group_of = {name: group for group in _groups_of(shapes) for name in group}
        fetched: dict[str, np.ndarray] = {}

        def read(name: str) -> np.ndarray:
            if name not in fetched:
                fetched.clear()
                fetched.update(session.run({n: self.masters[n] for n in group_of[name]}))
            return np.asarray(fetched[name])

        return Weights(f"the weights at step {step}", shapes, read)


def lower(
    program: Program,
    features: Mapping[str, Any],
    step: Any,
    seed: Any,
    settings: Settings,
    params: Mapping[str, Any],
) -> Lowered:
    """Lowers for the TPU if Estimator's `params` say that this `model_fn` runs on one."""
    network = program.network
    on_tpu = bool(params.get("use_tpu")) and "context" in params
    if on_tpu:
        placer, mesh_impl = _tpu_mesh(network, params["context"], settings.model_parallelism)
    else:
        devices = list(settings.mesh_devices or [""] * network.mesh.size)
        placer = None
        mesh_impl = _ReadingOnce(list(network.mesh.axes), list(network.mesh.rules), devices)

    # After `tf.disable_v2_behavior()` the default is reference variables, with which a step's
    # updates race against its reads.
    with tf.variable_scope(tf.get_variable_scope(), use_resource=True):
        mesh = mtf.Mesh(mtf.Graph(), "mesh", placer)
        built = assemble(program, mesh, features)
        randomness.key_all(mesh.graph, step, seed)
        masters = {variable.name: variable.get_master() for variable in mesh.graph.all_variables}
        if on_tpu:
            _use_barriers(mesh.graph)
        else:
            lookups.use_lookups(mesh.graph, network.mesh)
        with network.bindings.active():
            lowering = mtf.Lowering(mesh.graph, {mesh: mesh_impl}, autostack=settings.autostack)
    return Lowered(
        lowering,
        {name: lowering.export_to_tf_tensor(tensor) for name, tensor in built.outputs.items()},
        [lowering.lowered_operation(update) for update in built.updates],
        masters,
    )


class _ReadingOnce(mtf.placement_mesh_impl.PlacementMeshImpl):  # type: ignore[misc]
    """Gives all the uses of a variable one read of it.

    Mesh TensorFlow reads with `tf.cast`, which returns a variable of the same dtype as it is. Each
    use would then read for itself, and one in the backward pass could come after the update.
    """

    def slicewise(self, fn: Callable[..., Any], *inputs: Any) -> Any:
        def on_values(*slices: Any) -> Any:
            return fn(*(x.value() if isinstance(x, tf.compat.v2.Variable) else x for x in slices))

        return super().slicewise(on_values, *inputs)


def _use_barriers(graph: Any) -> None:
    """Turns each `Barrier` into XLA's own, for a graph that the TPU's compiler will get."""
    for operation, _ in mesh_internals.walk(graph.operations):
        if isinstance(operation, Barrier):
            lower = functools.partial(operation.lower_as, estimator_internals.barrier)
            mesh_internals.lower_with(operation, lower)


def _tpu_mesh(network: Any, context: Any, model_parallelism: Any) -> tuple[Any, Any]:
    """Returns where the master variables go among the hosts, and the mesh on the TPU's cores."""
    hosts = [context.tpu_host_placement_function(host_id=n) for n in range(context.num_hosts)]
    in_use = [_PROGRAM_BYTES * context.num_replicas] + [0] * (len(hosts) - 1)

    simd, assignment = mtf.simd_mesh_impl, context.device_assignment
    physical_shape = [int(size) for size in assignment.topology.mesh_shape]
    if len(physical_shape) == 4:
        physical_shape = simd.physical_shape_3d_from_topology_proto_4d(physical_shape)
    if isinstance(model_parallelism, list | tuple):
        order = simd.HierarchicalTiling(model_parallelism, physical_shape).logical_to_physical
    else:
        order = simd.auto_logical_to_physical_tpu(
            network.mesh_shape.to_integer_list, physical_shape, device_assignment=assignment
        )
    mesh_impl = simd.SimdMeshImpl(
        network.mesh_shape, network.layout_rules, None, assignment, logical_to_physical=order
    )
    return mtf.utils.BalancedVariablePlacer(hosts, in_use), mesh_impl


class _Loader(tf.train.Saver):  # type: ignore[misc]
    """A Saver that restores with our reader, which takes any dtype and missing optimizer state."""

    def __init__(self, load: Callable[[Any, str], None]) -> None:
        super().__init__(sharded=True)
        self._load = load

    def restore(self, sess: Any, save_path: str) -> None:
        self._load(sess, save_path)


def _assign(session: Any, pairs: list[tuple[Any, Any]]) -> None:
    """Sets variables by feeding their initializers, since a finalized graph takes no new ops."""
    feeds = {variable.initializer.inputs[1]: value for variable, value in pairs}
    session.run([variable.initializer for variable, _ in pairs], feeds)


def _groups_of(shapes: Mapping[str, tuple[int, ...]]) -> Iterator[list[str]]:
    """Yields the names in order, in groups of about one transfer."""
    group: list[str] = []
    size = 0
    for name, shape in shapes.items():
        if group and size + 4 * math.prod(shape) > _BYTES_PER_TRANSFER:
            yield group
            group, size = [], 0
        group.append(name)
        size += 4 * math.prod(shape)
    yield group
