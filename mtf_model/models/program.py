"""A program is a graph that a backend can run. Tracing one finds its variables and operations."""

import collections
import contextlib
import dataclasses
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Protocol

import mesh_tensorflow as mtf
import numpy as np
import tensorflow.compat.v1 as tf

from mtf_model.compat.graph_mode import control_flow_version
from mtf_model.compat.process import without_collecting
from mtf_model.config.bindings import Bindings
from mtf_model.errors import UsageError
from mtf_model.io.progress import waiting
from mtf_model.layers import mesh_internals, transformer_internals
from mtf_model.layers.mesh_internals import building_quickly
from mtf_model.models.freezing import FrozenVariable
from mtf_model.models.network import Features
from mtf_model.parallel.mesh import Mesh
from mtf_model.parallel.pipeline import Layer
from mtf_model.parallel.precision import Precision

Batch = Mapping[str, np.ndarray]
Dimensions = tuple[tuple[str, int], ...]


def dimensions_of(tensor: Any) -> Dimensions:
    """Returns the names and sizes of the dimensions of an `mtf.Tensor` or an `mtf.Variable`."""
    return tuple(map(tuple, tensor.shape.dims))


@dataclasses.dataclass(frozen=True)
class FeatureSpec:
    """The named dimensions and the dtype of one input."""

    dimensions: Dimensions
    dtype: str = "int32"

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(size for _, size in self.dimensions)


Signature = Mapping[str, FeatureSpec]


@dataclasses.dataclass(frozen=True)
class StageAssignment:
    """How the graph of one microbatch is divided among the stages of a pipeline.

    Attributes:
        layers: The model's layers, in order.
        places: The stage and phase of each operation that must run in one. The rest, such as
            masks, are computed wherever they are needed.
        owners: The stage that updates each weight, by name. Its optimizer state goes with it.
        microbatch: The microbatch's index as a scalar tensor, if there are several.
    """

    layers: Sequence[Layer]
    places: Mapping[Any, tuple[int, str]] = dataclasses.field(default_factory=dict)
    owners: Mapping[str, int] = dataclasses.field(default_factory=dict)
    microbatch: Any = None


@dataclasses.dataclass(frozen=True)
class Built:
    """A program's results: `mtf.Tensor`s by name, and the `mtf.Operation`s that assign.

    `assemble` fills in `signature` with the outputs' named dimensions, before it anonymizes them.
    """

    outputs: Mapping[str, Any]
    updates: Sequence[Any] = ()
    staging: StageAssignment | None = None
    signature: Signature = dataclasses.field(default_factory=dict)


class Model(Protocol):
    """What training needs of a model's definition. `Network` is the one for transformers."""

    @property
    def bindings(self) -> Bindings: ...

    @property
    def mesh(self) -> Mesh: ...

    @property
    def precision(self) -> Precision: ...

    @property
    def tokens_before_masked_padding(self) -> int | None: ...

    def joined(self, features: Features) -> Features: ...


class Program(Protocol):
    """Something that builds a graph. It is a cache key, so equal programs build equal graphs."""

    @property
    def network(self) -> Model: ...

    def build(self, features: Features) -> Built:
        """Adds the program to the graph that holds `features`."""


def signature_of(batch: Mapping[str, Any]) -> Signature:
    """Names the dimensions of features: [batch], [batch, length] or [ensemble, batch, length]."""
    names = {0: (), 1: ("batch",), 2: ("batch", "length"), 3: ("ensemble", "batch", "length")}
    return {
        name: FeatureSpec(
            tuple(zip(names[len(value.shape)], map(int, value.shape), strict=True)),
            value.dtype.name,
        )
        for name, value in sorted(batch.items())
    }


def packed_signature(lengths: Mapping[str, int], rows: int, members: int | None) -> Signature:
    """Returns the signature of packed training batches. An ensemble's have `members` first."""
    leading = (*([("ensemble", members)] if members else []), ("batch", rows))
    names = sorted(
        (side + end, side) for side in lengths for end in ("", "_position", "_segmentation")
    )
    return {name: FeatureSpec((*leading, ("length", lengths[side]))) for name, side in names}


def assemble(
    program: Program, mesh: Any, features: Mapping[str, Any], signature: Signature | None = None
) -> Built:
    """Builds a program on an `mtf.Mesh`, ready to be lowered.

    Args:
        program: What to build.
        mesh: An `mtf.Mesh` on a new `mtf.Graph`.
        features: `tf.Tensor`s of known shapes, whole rather than sliced.
        signature: Their dimensions, if those are not what `signature_of` would say.
    """
    imported = {
        name: mtf.import_fully_replicated(mesh, features[name], _shape(spec), name=name)
        for name, spec in (signature or signature_of(features)).items()
    }
    with program.network.bindings.active(), transformer_internals.finite_masks():
        built = program.build(imported)
    # Only a tensor that no mesh axis splits can leave a TPU.
    outputs = {name: mtf.anonymize(tensor) for name, tensor in built.outputs.items()}
    made = {name: FeatureSpec(dimensions_of(t), t.dtype.name) for name, t in built.outputs.items()}
    return dataclasses.replace(built, outputs=outputs, signature=made)


def _shape(spec: FeatureSpec) -> Any:
    return mtf.Shape([mtf.Dimension(*dimension) for dimension in spec.dimensions])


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
class TracedGraph:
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
def trace(program: Program, signature: Signature) -> TracedGraph:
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

    operations = list(mesh_internals.walk(graph.operations))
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
    needed = mesh_internals.needed_for(
        [*built.updates, *(t.operation for t in built.outputs.values())]
    )
    operations = [pair for pair in operations if pair[0] in needed]
    return TracedGraph(program, signature, variables, operations, built, graph, features, step)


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
