"""Groups a model's variables into the device buffers that hold them during training.

A scan over blocks needs each weight stacked with the same weight of the other blocks. With
`autostack`, small variables of one shape also share a buffer, so that a step has fewer arguments.
As in Mesh TensorFlow, that applies only on several devices, where each variable costs a buffer on
each.
"""

import collections
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from mtf_model.graph.outline import Variables
from mtf_model.graph.weights import Weights
from mtf_model.runtime.xla.placement import Placement, put

_LARGEST_STACKED = 2**12


@dataclasses.dataclass(frozen=True)
class Stacks:
    """The names of the variables in each buffer. A buffer is named after its first member."""

    variables: Variables
    members: Mapping[str, Sequence[str]]

    @classmethod
    def of(
        cls, variables: Variables, scanned: Sequence[Sequence[str]], autostack: bool
    ) -> "Stacks":
        """`scanned` partitions the variables into the groups that scans need to be stacked."""
        groups: dict[Any, list[str]] = collections.defaultdict(list)
        for names in scanned:
            first = variables[names[0]]
            is_small = autostack and len(names) == 1 and first.size <= _LARGEST_STACKED
            groups[(first.dimensions, first.dtype) if is_small else first.name] += names
        return cls(variables, {names[0]: names for names in groups.values()})

    def sharding(self, buffer: str, placement: Placement) -> jax.sharding.NamedSharding:
        return placement.of_variable(
            self.variables[buffer].dimensions, len(self.members[buffer]) > 1
        )

    def load(self, buffer: str, weights: Weights, sharding: jax.sharding.Sharding) -> jax.Array:
        """Reads one variable at a time, and keeps on the host only what its own devices need."""
        names, first = self.members[buffer], self.variables[buffer]
        if len(names) == 1:
            return put(weights.read(buffer), sharding)
        shape = (len(names), *first.shape)
        indices = sharding.addressable_devices_indices_map(shape).values()
        shards = {
            repr(index): (index[1:], np.empty(sharding.shard_shape(shape), first.dtype))
            for index in filter(None, indices)
        }
        for row, name in enumerate(names):
            value = weights.read(name)
            for index, shard in shards.values():
                shard[row] = value[index]
        return jax.make_array_from_callback(shape, sharding, lambda index: shards[repr(index)][1])
