"""Lowers the parts of a graph that only TensorFlow can: schedules, and a user's own operations.

Each is cut out of TensorFlow's graph and passed through `call_tf` separately.
"""

import dataclasses
import functools
import hashlib
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import mesh_tensorflow as mtf
import numpy as np
import tensorflow.compat.v1 as tf

from mtf_model.backends.xla.lowering import primitives
from mtf_model.backends.xla.lowering.nodes import Call, Type, Value
from mtf_model.backends.xla.lowering.translation import Translation, type_of
from mtf_model.compat.graph_mode import compiling_on_the_cpu, eagerly
from mtf_model.errors import UsageError
from mtf_model.layers import mesh_internals

# TensorFlow writes the operations that XLA has and StableHLO lacks as calls of these names.
XLA_OPERATIONS = [
    jax.export.DisabledSafetyCheck.custom_call(f"mhlo.{name}")
    for name in ("acos", "acosh", "asin", "asinh", "atanh", "cosh", "erf", "sinh", "tan", "topk")
]


def imported(translation: Translation, x: Any, wanted: Type) -> Value:
    """Returns the value of a `tf.Tensor` in the graph being translated, with the `wanted` type."""
    feature = translation.placeholders.get(x.op)
    if feature and feature.type.dtype == x.dtype.name == wanted.dtype:
        return feature
    key = (x.op, x.value_index, wanted)
    if key not in translation.known:
        if x.op.type == "Const":
            value = translation.constant(tf.get_static_value(x), x.dtype.name, wanted.dims)
        else:
            (value,) = _add_piece(translation, [x], {}, [Type(wanted.dims, x.dtype.name)], x.name)
        if value.type != wanted:
            (value,) = translation.add(primitives.cast, (), [value], [wanted])
        translation.known[key] = value
    return translation.known[key]


def scalar(translation: Translation, x: Any, dtype: str) -> Value:
    """Returns a number, or a scalar `tf.Tensor`, as a value."""
    if isinstance(x, numbers.Number | np.generic | np.ndarray):
        return translation.constant(x, dtype)
    return imported(translation, tf.convert_to_tensor(x), Type((), dtype))


def any_operation(translation: Translation, operation: Any) -> Sequence[Value]:
    """Translates an operation that has no rule of its own, by calling its `lower`."""
    mesh = mtf.placement_mesh_impl.PlacementMeshImpl([], [], [""])
    lowering = mtf.Lowering(mtf.Graph(), {operation.mesh: mesh}, autostack=False)
    steps, fed = [operation], [(x, x) for x in operation.inputs]
    if isinstance(operation, mtf.GenericGradOperation):
        # `tf.gradients` needs the forward operation in the same piece.
        forward, arriving = mesh_internals.settings(operation)
        steps.insert(0, forward)
        fed = [
            *zip(forward.inputs, operation.inputs, strict=False),
            *zip(arriving, operation.inputs[-len(arriving) :], strict=True),
        ]
    given = {}
    for tensor, source in fed:
        placeholder = tf.placeholder(tensor.dtype, tensor.shape.to_integer_list)
        lowering.tensors[tensor] = mesh.LaidOutTensor([placeholder])
        given[placeholder.op] = translation.values[source]
    for step in steps:
        step.lower(lowering)
    laid_out = (lowering.tensors[y].to_laid_out_tensor() for y in operation.outputs)
    results = [tf.convert_to_tensor(each.tensor_list[0]) for each in laid_out]
    types = [*map(type_of, operation.outputs)]
    return _add_piece(translation, results, given, types, operation.name) if results else []


@dataclasses.dataclass(frozen=True)
class _Piece:
    """A serialized GraphDef, and the names of its placeholders and results.

    Its nodes are numbered, so equal pieces from anywhere in a graph are equal here.
    """

    graph: bytes
    feeds: tuple[str, ...]
    fetches: tuple[str, ...]
    origin: str = dataclasses.field(compare=False)

    def __repr__(self) -> str:
        return f"{hashlib.sha256(self.graph).hexdigest()}{self.feeds}{self.fetches}"


def _add_piece(
    translation: Translation,
    results: Sequence[Any],
    given: Mapping[Any, Value],
    types: Sequence[Type],
    origin: str,
) -> Sequence[Value]:
    operations = [*dict.fromkeys(result.op for result in results)]
    names = {operation: f"n{number}" for number, operation in enumerate(operations)}
    graph = tf.GraphDef()
    for operation in operations:  # The list grows as it is read.
        for source in [*(x.op for x in operation.inputs), *operation.control_inputs]:
            if source not in names:
                names[source] = f"n{len(names)}"
                operations.append(source)
        node = graph.node.add(name=names[operation], op=operation.type)
        node.input.extend(f"{names[x.op]}:{x.value_index}" for x in operation.inputs)
        node.input.extend(f"^{names[source]}" for source in operation.control_inputs)
        for name, attribute in operation.node_def.attr.items():
            if name != "_class":  # This attribute names colocated nodes.
                node.attr[name].CopyFrom(attribute)
    attributes = (attribute for node in graph.node for attribute in node.attr.values())
    if any(attribute.HasField("func") or attribute.list.func for attribute in attributes):
        graph.library.CopyFrom(results[0].graph.as_graph_def().library)
    graph.versions.CopyFrom(results[0].graph.graph_def_versions)

    values = {**translation.placeholders, **given}
    feeds = [operation for operation in operations if operation in values]
    piece = _Piece(
        graph.SerializeToString(deterministic=True),
        tuple(names[feed] for feed in feeds),
        tuple(f"{names[result.op]}:{result.value_index}" for result in results),
        origin,
    )
    return translation.add(_call_tf, (piece,), [values[feed] for feed in feeds], types)


def _call_tf(call: Call, piece: _Piece, *arrays: Any) -> Any:
    return _exported(piece, tuple((t.shape, t.dtype) for t in call.inputs)).call(*arrays)


@functools.lru_cache(maxsize=256)
def _exported(piece: _Piece, inputs: tuple[Any, ...]) -> jax.export.Exported:
    """Returns a piece as StableHLO.

    TensorFlow has no TPU kernels, so it always lowers for the CPU. What it emits is plain
    StableHLO, which is then labelled as fit for any platform.
    """
    from jax.experimental import jax2tf  # It is slow to import, and a cached program needs none.

    graph = tf.GraphDef.FromString(piece.graph)
    dtypes = {node.name: node.attr["dtype"].type for node in graph.node if node.name in piece.feeds}
    for node in (node for node in graph.node if node.name in dtypes):
        # Nothing reads it once it is fed, but TensorFlow 2.21 would still try to compile it.
        node.op = "Const"
        node.ClearField("attr")
        node.attr["dtype"].type = node.attr["value"].tensor.dtype = dtypes[node.name]

    def function(*tensors: Any) -> list[Any]:
        pairs = zip(piece.feeds, tensors, strict=True)
        fed = {f"{name}:0": tf.cast(tensor, dtypes[name]) for name, tensor in pairs}
        return tf.import_graph_def(graph, fed, list(piece.fetches))

    export = jax.export.export(
        jax.jit(jax2tf.call_tf(function, has_side_effects=False)),
        platforms=["cpu"],
        disabled_checks=[jax.export.DisabledSafetyCheck.platform(), *XLA_OPERATIONS],
    )
    # While TF32 is off, TensorFlow marks its products so that no device rounds their operands.
    used_tf32 = tf.config.experimental.tensor_float_32_execution_enabled()
    tf.config.experimental.enable_tensor_float_32_execution(False)
    try:
        with eagerly(), tf.init_scope(), compiling_on_the_cpu():
            return export(*(jax.ShapeDtypeStruct(*each) for each in inputs))
    except ValueError as error:
        cause = " ".join(str(error).rpartition("TensorFlow exception: ")[2].split())[:400]
        raise UsageError(
            f"XLA cannot compile the TensorFlow code of {piece.origin}: {cause}. Write it with "
            "operations that XLA has, or use runtime='estimator'."
        ) from error
    finally:
        tf.config.experimental.enable_tensor_float_32_execution(used_tf32)
