"""Lowers and compiles the pieces of a pipeline.

The step is traced once, as one TensorFlow graph, and each piece is pruned out of that.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import mesh_tensorflow as mtf
import numpy as np
import tensorflow.compat.v1 as tf

from mtf_model.compat import mesh_graph
from mtf_model.compat.eager import eagerly
from mtf_model.graph.outline import Outline
from mtf_model.graph.pieces import Piece, pieces_of
from mtf_model.graph.program import dimensions_of
from mtf_model.runtime.xla import cache, compiling, lowering
from mtf_model.runtime.xla.placement import Placement
from mtf_model.runtime.xla.pure_mesh import PureMesh

Tensors = Mapping[str, Any]


def compile_pieces(
    outline: Outline, placements: Sequence[Placement]
) -> list[tuple[Piece, jax.stages.Compiled]]:
    """Compiles each piece for its stage's devices, as a function of this form:

    `((assigned, sums), read, taken, batch, step, seed) -> ((assigned, sums), given, outputs)`

    `assigned` and `read` are variables. The first argument's buffers are reused.
    """
    platform, stages = placements[0].platform, len(placements)
    traced = functools.cache(lambda: _trace(outline, platform, stages))
    compiled = []
    for number, piece in enumerate(pieces_of(outline.built, stages)):

        def lower(number: int = number, piece: Piece = piece) -> jax.export.Exported:
            state = {name: outline.variables[name] for name in piece.variables}
            return lowering.exported(
                lambda *arguments: traced()[number](*arguments),
                {name: jax.ShapeDtypeStruct(v.shape, v.dtype) for name, v in state.items()},
                {name: _abstract(tensor) for name, tensor in piece.takes.items()},
                *lowering.abstract_inputs(outline),
            )

        cuts = getattr(outline.program, "boundaries", None)
        lowered = cache.lowered(lowering.cache_key(outline, platform, cuts, number), lower)
        compiled.append((piece, _compile(outline, piece, lowered, placements[piece.stage])))
    return compiled


def sharding_of(tensor: Any, placement: Placement) -> jax.sharding.NamedSharding:
    """Returns how an activation, or a weight's gradient, is split on a stage's devices."""
    is_activation = "batch" in tensor.shape.dimension_names
    return (placement.of_feature if is_activation else placement.of_variable)(dimensions_of(tensor))


def _abstract(tensor: Any, placement: Placement | None = None) -> jax.ShapeDtypeStruct:
    sharding = placement and sharding_of(tensor, placement)
    dtype = np.dtype(tensor.dtype.as_numpy_dtype)
    return jax.ShapeDtypeStruct(tensor.shape.to_integer_list, dtype, sharding=sharding)


def _compile(
    outline: Outline, piece: Piece, lowered: jax.export.Exported, placement: Placement
) -> jax.stages.Compiled:
    def run(changing: tuple[Tensors, Tensors], read: Tensors, taken: Tensors, *inputs: Any) -> Any:
        state, sums = changing
        assigned, given, added, outputs = lowered.call({**state, **read}, taken, *inputs)
        return (assigned, jax.tree.map(jax.numpy.add, sums, added)), given, outputs

    def variables(names: Sequence[str]) -> Tensors:
        specs = {name: outline.variables[name] for name in names}
        return {
            n: compiling.abstract_variable(placement, v.dimensions, v.dtype)
            for n, v in specs.items()
        }

    takes, gives, sums = (
        {name: _abstract(tensor, placement) for name, tensor in tensors.items()}
        for tensors in (piece.takes, piece.gives, piece.adds)
    )
    changing = (variables(piece.assigned), sums)
    read = variables([name for name in piece.variables if name not in piece.assigned])
    results = (*jax.tree.map(lambda x: x.sharding, (changing, gives)), placement.everywhere)
    jitted = jax.jit(run, out_shardings=results, donate_argnums=0, keep_unused=True)
    return jitted.lower(
        changing, read, takes, *compiling.abstract_inputs(outline, placement)
    ).compile()


def _trace(outline: Outline, platform: str, stages: int) -> list[Callable[..., Any]]:
    """Returns `(state, taken, batch, step, seed) -> (assigned, given, added, outputs)` of each."""
    ends = []

    def whole_step(state: Tensors, batch: Tensors, step: Any, seed: Any) -> None:
        mesh_impl = PureMesh(state, platform)
        with lowering.tracing(outline.program, platform, batch, step, seed) as (mesh, built):
            pieces = pieces_of(built, stages)
            for operation in {t.operation for piece in pieces for t in piece.takes.values()}:
                mesh_graph.lower_with(
                    operation, functools.partial(_lower_apart, operation, operation.lower)
                )
            lowered = mtf.Lowering(mesh.graph, {mesh: mesh_impl}, autostack=False)
        for piece in pieces:
            takes, *results = (
                {
                    name: lowered.tensors[t].to_laid_out_tensor().tensor_list[0]
                    for name, t in tensors.items()
                }
                for tensors in (piece.takes, piece.gives, piece.adds, piece.outputs)
            )
            feeds = ({name: state[name] for name in piece.variables}, takes, batch, step, seed)
            ends.append(
                (feeds, ({name: mesh_impl.assigned[name] for name in piece.assigned}, *results))
            )

    state = {name: tf.TensorSpec(v.shape, v.dtype) for name, v in outline.variables.items()}
    inputs = jax.tree.map(
        lambda x: tf.TensorSpec(x.shape, x.dtype), lowering.abstract_inputs(outline)
    )
    with tf.init_scope(), eagerly():
        graph = tf.wrap_function(whole_step, [state, *inputs])
        functions = [graph.prune(tf.nest.flatten(feeds), fetches) for feeds, fetches in ends]
    return [lambda *arguments, f=f: f(*tf.nest.flatten(arguments)) for f in functions]


def _lower_apart(operation: Any, lower: Callable[[Any], None], lowered: Any) -> None:
    """Lowers to tensors that stand for nothing else, so that each can be fed."""
    lower(lowered)
    for output in operation.outputs:
        lowered.tensors[output] = lowered.mesh_impl(output).slicewise(
            tf.identity, lowered.tensors[output]
        )
