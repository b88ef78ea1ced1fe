"""Builds a program's graph without weights or lowering, to learn its variables and operations."""

import collections
import contextlib
import dataclasses
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import mesh_tensorflow as mtf
import numpy as np
import tensorflow.compat.v1 as tf

from mtf_model.compat import mesh_graph
from mtf_model.compat.control_flow import control_flow_version
from mtf_model.compat.process import without_collecting
from mtf_model.compat.quick_building import building_quickly
from mtf_model.errors import UsageError
from mtf_model.graph.freezing import FrozenVariable
from mtf_model.graph.program import Built, Dimensions, Program, Signature, assemble, dimensions_of
from mtf_model.plan.mesh import Mesh
from mtf_model.system.progress import waiting


@dataclasses.dataclass(frozen=True)
class VariableSpec:
    """A weight, which is `trainable` or `frozen`, or else a piece of optimizer state.

    Attributes:
        tokens: The vocabulary's size, if the rows of `vocab` beyond it are masked. A saved value
            may then have any number of such rows.
    """

    name: str
    dimensions: Dimensions
    dtype: np.dtype
    trainable: bool
    initializer: Any = dataclasses.field(compare=False)
    tokens: int | None = None
    frozen: bool = False

    @property
    def is_weight(self) -> bool:
        return self.trainable or self.frozen

    def accepts(self, shape: tuple[int, ...]) -> bool:
        """Returns whether a saved shape is the variable's, apart from masked vocabulary rows."""
        return len(shape) == len(self.shape) and all(
            saved == size or (name == "vocab" and saved >= (self.tokens or math.inf))
            for (name, size), saved in zip(self.dimensions, shape, strict=True)
        )

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(size for _, size in self.dimensions)

    @property
    def size(self) -> int:
        return math.prod(self.shape)


Variables = Mapping[str, VariableSpec]


@dataclasses.dataclass(frozen=True)
class Outline:
    """A program's graph for one input signature, built and checked but not yet lowered.

    Attributes:
        operations: Each `mtf.Operation` that an output or update needs, with its enclosing loops.
        graph: The `mtf.Graph`.
        placeholders: The `tf.Tensor` that the graph imports for each feature.
        step: The placeholder that schedules and optimizers find as TensorFlow's global step.
    """

    program: Program
    signature: Signature
    variables: Variables
    operations: Sequence[tuple[Any, tuple[Any, ...]]]
    built: Built
    graph: Any
    placeholders: Mapping[str, Any]
    step: Any


@dataclasses.dataclass(frozen=True)
class _Master:
    """A stub for the `tf.Variable` that an `mtf.Variable` keeps its whole value in."""

    name: str
    initializer: Any
    device: str = ""


@contextlib.contextmanager
def _without_tf_variables() -> Iterator[None]:
    """Keeps the `mtf.Variable`s made in this context from making TensorFlow variables."""

    def get(getter: Any, name: str, initializer: Any = None, **_: Any) -> _Master:
        return _Master(f"{name}:0", initializer)

    with tf.variable_scope(tf.get_variable_scope(), custom_getter=get):
        yield


@waiting("Building the model's graph")
@without_collecting()
def outline(program: Program, signature: Signature) -> Outline:
    """Builds a program, and refuses it if its mesh cannot split it evenly."""
    with tf.Graph().as_default(), _without_tf_variables():
        step = tf.placeholder(tf.int64, [])
        tf.add_to_collection(tf.GraphKeys.GLOBAL_STEP, step)
        features = {name: tf.placeholder(s.dtype, s.shape, name) for name, s in signature.items()}
        graph = mtf.Graph()
        try:
            # One thread at a time can have bindings active.
            with program.network.bindings.active(), building_quickly(), control_flow_version(2):
                built = assemble(program, mtf.Mesh(graph, "mesh"), features, signature)
        except UsageError:
            raise
        except (
            ValueError,
            TypeError,
            RuntimeError,
            ArithmeticError,
            LookupError,
            AttributeError,
            AssertionError,
        ) as error:
            raise UsageError(
                f"The model cannot be built as it is configured: {type(error).__name__}: "
                f"{' '.join(str(error).split())}. Check the bindings in "
                f"{program.network.bindings.origin}."
            ) from error

    operations = list(mesh_graph.walk(graph.operations))
    _check_layout(program.network.mesh, shapes_of(op for op, _ in operations))
    tokens = program.network.tokens_before_masked_padding
    variables = {
        variable.name: VariableSpec(
            variable.name,
            dimensions_of(variable),
            np.dtype(variable.slice_dtype.as_numpy_dtype),
            variable.trainable,
            variable.get_master().initializer,
            tokens,
            isinstance(variable, FrozenVariable),
        )
        for variable in graph.all_variables
    }
    needed = mesh_graph.needed_for([*built.updates, *(t.operation for t in built.outputs.values())])
    operations = [pair for pair in operations if pair[0] in needed]
    return Outline(program, signature, variables, operations, built, graph, features, step)


def shapes_of(operations: Iterable[Any]) -> list[tuple[Any, ...]]:
    """Returns the distinct shapes of the operations' outputs, as tuples of `mtf.Dimension`s."""
    return list(dict.fromkeys(tuple(t.shape.dims) for op in operations for t in op.outputs))


def check_axes_differ(mesh: Mesh, shapes: Iterable[Sequence[Any]]) -> None:
    """Refuses layout rules that split two dimensions of one tensor over the same mesh axis."""
    for shape in shapes:
        axes = [axis for dimension in shape if (axis := mesh.axis_of(dimension.name))]
        if len(set(axes)) < len(axes):
            raise UsageError(
                f"layout_rules puts two dimensions of a tensor, {mtf.Shape(shape)}, on one axis "
                f"of the mesh {mesh}. Give them different axes, or drop one of their rules."
            )


def _check_layout(mesh: Mesh, shapes: Sequence[Sequence[Any]]) -> None:
    check_axes_differ(mesh, shapes)
    sizes = collections.defaultdict(set)
    for name, size in (dimension for shape in shapes for dimension in shape):
        sizes[name].add(size)
    if mesh.splits_sequences:
        sizes.pop("length", None)  # Inference has all lengths, and training has checked its own.
    mesh.check_splits(dict(sorted(sizes.items())))
