"""`autostack`: small variables of one shape share a buffer, so that a step has fewer arguments.

As in Mesh TensorFlow, it applies only to a mesh of several devices, where every variable costs a
buffer on each.
"""

import collections
import dataclasses
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from mtf_model.checkpoint.weights import Weights
from mtf_model.graph.outline import Variables
from mtf_model.graph.program import Dimensions
from mtf_model.plan.mesh import Mesh

_LARGEST_STACKED = 2**12


@dataclasses.dataclass(frozen=True)
class Stacks:
    """The buffers that hold a model's variables. A stack is named after its first member."""

    variables: Variables
    members: Mapping[str, list[str]]

    @classmethod
    def of(cls, variables: Variables, mesh: Mesh, autostack: bool) -> "Stacks":
        groups: dict[Any, list[str]] = collections.defaultdict(list)
        for name, variable in variables.items():
            stacked = autostack and mesh.size > 1 and variable.size <= _LARGEST_STACKED
            groups[(variable.dimensions, variable.dtype) if stacked else name].append(name)
        return cls(variables, {names[0]: names for names in groups.values()})

    def dimensions(self, buffer: str) -> Dimensions:
        count = len(self.members[buffer])
        return (("stacked", count),) * (count > 1) + self.variables[buffer].dimensions

    def read(self, buffer: str, weights: Weights) -> np.ndarray:
        values = [weights.read(name) for name in self.members[buffer]]
        return np.stack(values) if len(values) > 1 else values[0]

    def stack(self, state: Mapping[str, Any]) -> dict[str, Any]:
        return {
            buffer: jnp.stack([state[name] for name in names]) if len(names) > 1 else state[buffer]
            for buffer, names in self.members.items()
        }

    def unstack(self, buffers: Mapping[str, Any]) -> dict[str, Any]:
        return {
            name: buffers[buffer][index] if len(names) > 1 else buffers[buffer]
            for buffer, names in self.members.items()
            for index, name in enumerate(names)
        }
