"""A program is a graph that a runtime can run: features in; outputs and variable updates out."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import mesh_tensorflow as mtf
import numpy as np

from mtf_model.compat import transformer_hooks
from mtf_model.graph import randomness
from mtf_model.graph.network import Features, Network

Batch = Mapping[str, np.ndarray]
Dimensions = tuple[tuple[str, int], ...]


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
class Built:
    """A program's results: `mtf.Tensor`s by name, and the `mtf.Operation`s that assign."""

    outputs: Mapping[str, Any]
    updates: Sequence[Any] = ()


class Program(Protocol):
    """Equal programs build equal graphs."""

    @property
    def network(self) -> Network: ...

    def build(self, features: Features) -> Built:
        """Adds the program to the graph that holds `features`."""


def signature_of(batch: Mapping[str, Any]) -> Signature:
    """Names the dimensions of features: [batch], [batch, length] or [ensemble, batch, length]."""
    names = {1: ("batch",), 2: ("batch", "length"), 3: ("ensemble", "batch", "length")}
    return {
        name: FeatureSpec(
            tuple(zip(names[len(value.shape)], map(int, value.shape), strict=True)),
            value.dtype.name,
        )
        for name, value in sorted(batch.items())
    }


def assemble(
    program: Program, mesh: Any, features: Mapping[str, Any], step: Any, seed: Any
) -> Built:
    """Builds a program on an `mtf.Mesh`, ready to be lowered.

    Args:
        program: What to build.
        mesh: An `mtf.Mesh` on a new `mtf.Graph`.
        features: `tf.Tensor`s of known shapes, whole rather than sliced.
        step: A scalar integer `tf.Tensor`. It and `seed` key all random numbers.
        seed: The same.
    """
    imported = {
        name: mtf.import_fully_replicated(mesh, features[name], _shape(spec), name=name)
        for name, spec in signature_of(features).items()
    }
    with program.network.bindings.active(), transformer_hooks.finite_masks():
        built = program.build(imported)
    # Only a tensor that no mesh axis splits can leave a TPU.
    outputs = {name: mtf.anonymize(tensor) for name, tensor in built.outputs.items()}
    randomness.key_all(mesh.graph, step, seed)
    return Built(outputs, built.updates)


def _shape(spec: FeatureSpec) -> Any:
    return mtf.Shape([mtf.Dimension(*dimension) for dimension in spec.dimensions])
