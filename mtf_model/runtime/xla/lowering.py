"""Lowers a program to a function that JAX can call on any platform."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import mesh_tensorflow as mtf
import numpy as np
import tensorflow.compat.v1 as tf
from jax.experimental import jax2tf

from mtf_model.compat import mesh_graph
from mtf_model.compat.eager import eagerly
from mtf_model.graph import lookups, markers
from mtf_model.graph.outline import Outline, without_collecting, without_tf_variables
from mtf_model.graph.program import Built, Program, assemble
from mtf_model.runtime.xla import cache, cpu_top_k
from mtf_model.runtime.xla.pure_mesh import PureMesh
from mtf_model.runtime.xla.weight_products import WeightProducts, plain_form

Tensors = Mapping[str, Any]


def lower_training(outline: Outline, platform: str) -> jax.export.Exported:
    """Returns `(variables, batch, step, seed) -> (the variables assigned to, outputs)`.

    `platform` is what to tune it for: "cpu", "gpu" or "tpu".
    """

    def function(state: Tensors, batch: Tensors, step: Any, seed: Any) -> tuple[Tensors, Tensors]:
        mesh_impl = PureMesh(state, platform)
        with tracing(outline.program, platform, batch, step, seed) as (mesh, built):
            if platform != "cpu":
                markers.use_host_memory(mesh.graph)
            outputs = _lowered_outputs(mesh, mesh_impl, built)
        return mesh_impl.assigned, outputs

    state = {n: jax.ShapeDtypeStruct(v.shape, v.dtype) for n, v in outline.variables.items()}
    key = cache_key(outline, platform)
    return cache.lowered(key, lambda: exported(function, state, *abstract_inputs(outline)))


def lower_inference(
    outline: Outline, platform: str, products: WeightProducts, state: Tensors
) -> jax.export.Exported:
    """Returns `(state, batch, step, seed) -> outputs`. `state` has the shapes of the forms."""

    def function(state: Tensors, batch: Tensors, step: Any, seed: Any) -> Tensors:
        with tracing(outline.program, platform, batch, step, seed) as (mesh, built):
            markers.use_writes_in_place(mesh.graph)
            if products.on_one_cpu:
                cpu_top_k.use_blocks(mesh.graph)
            products.use(mesh.graph, state)
            variables = {v.name: state.get(plain_form(v).key) for v in mesh.graph.all_variables}
            unread = [v for v in mesh.graph.all_variables if variables[v.name] is None]
            mesh_graph.drop_variables(mesh.graph, set(unread))
            return _lowered_outputs(mesh, PureMesh(variables, platform), built)

    state = {key: jax.ShapeDtypeStruct(value.shape, value.dtype) for key, value in state.items()}
    key = cache_key(outline, platform, products)
    return cache.lowered(key, lambda: exported(function, state, *abstract_inputs(outline)))


def _lowered_outputs(mesh: Any, mesh_impl: PureMesh, built: Built) -> Tensors:
    lowering = mtf.Lowering(mesh.graph, {mesh: mesh_impl}, autostack=False)
    return {name: lowering.export_to_tf_tensor(t) for name, t in built.outputs.items()}


def cache_key(outline: Outline, *choices: Any) -> str | None:
    digest = outline.fingerprint()
    return digest and f"{digest}/{outline.program.network.mesh}/{choices}"


def abstract_inputs(outline: Outline) -> tuple[Tensors, Any, Any]:
    """Returns the shapes of the batch, the step and the seed."""
    batch = {name: jax.ShapeDtypeStruct(s.shape, s.dtype) for name, s in outline.signature.items()}
    scalar = jax.ShapeDtypeStruct((), np.int32)
    return batch, scalar, scalar


@contextlib.contextmanager
def tracing(
    program: Program, platform: str, batch: Tensors, step: Any, seed: Any
) -> Iterator[tuple[Any, Built]]:
    """Builds a program in the function being traced. Lower its `mtf.Mesh` inside this context."""
    # A function's graph inherits the caller's collections. With them, scope names, and so the
    # keys of random numbers, would depend on what was traced before.
    tf_graph = tf.get_default_graph()
    for key in tf_graph.collections:
        tf_graph.clear_collection(key)
    tf.add_to_collection(tf.GraphKeys.GLOBAL_STEP, tf.cast(step, tf.int64))
    with without_tf_variables():
        mesh = mtf.Mesh(mtf.Graph(), "mesh")
        built = assemble(program, mesh, batch, step, seed)
        mesh_graph.drop_unneeded(mesh.graph, built.outputs.values())
        markers.use_barriers(mesh.graph)
        markers.use_shardings(mesh.graph, program.network.mesh)
        lookups.use_lookups(mesh.graph, program.network.mesh, on_tpu=platform == "tpu")
        yield mesh, built


def exported(function: Callable[..., Any], *arguments: Any) -> jax.export.Exported:
    """Turns a TensorFlow function into StableHLO, for arguments of these shapes.

    TensorFlow has no TPU kernels, so it always lowers for the CPU. What it emits is plain
    StableHLO, which is then labelled as fit for any platform.
    """
    export = jax.export.export(
        jax.jit(jax2tf.call_tf(function, has_side_effects=False)),
        platforms=["cpu"],
        disabled_checks=[
            jax.export.DisabledSafetyCheck.platform(),
            *map(jax.export.DisabledSafetyCheck.custom_call, ("MoveToHost", "MoveToDevice")),
        ],
    )
    with eagerly(), _full_precision_products(), without_collecting():
        return export(*arguments)


@contextlib.contextmanager
def _full_precision_products() -> Iterator[None]:
    """Makes TensorFlow mark its products so that no GPU or TPU rounds their float32 operands."""
    was_enabled = tf.config.experimental.tensor_float_32_execution_enabled()
    tf.config.experimental.enable_tensor_float_32_execution(False)
    try:
        yield
    finally:
        tf.config.experimental.enable_tensor_float_32_execution(was_enabled)
