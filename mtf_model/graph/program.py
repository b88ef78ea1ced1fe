"""A program is a graph that a runtime can run: features in; outputs and variable updates out."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import mesh_tensorflow as mtf
import numpy as np

from mtf_model.compat import transformer_hooks
from mtf_model.config.bindings import Bindings
from mtf_model.graph.network import Features
from mtf_model.plan.mesh import Mesh
from mtf_model.plan.partition import Layer
from mtf_model.plan.precision import Precision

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
class Staging:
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

    `assemble` fills in `signature`, which is that of the outputs as the program made them.
    """

    outputs: Mapping[str, Any]
    updates: Sequence[Any] = ()
    staging: Staging | None = None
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
    """Returns the signature of packed training batches, for each of an ensemble's `members`."""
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
    with program.network.bindings.active(), transformer_hooks.finite_masks():
        built = program.build(imported)
    # Only a tensor that no mesh axis splits can leave a TPU.
    outputs = {name: mtf.anonymize(tensor) for name, tensor in built.outputs.items()}
    made = {name: FeatureSpec(dimensions_of(t), t.dtype.name) for name, t in built.outputs.items()}
    return dataclasses.replace(built, outputs=outputs, signature=made)


def _shape(spec: FeatureSpec) -> Any:
    return mtf.Shape([mtf.Dimension(*dimension) for dimension in spec.dimensions])
