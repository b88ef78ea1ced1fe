"""Moves arrays from the devices of one pipeline stage to those of another, on any hosts.

Between hosts it is a collective permute over both stages' devices, which uses the links that every
other collective does. JAX's `device_put` between hosts is experimental, and on a CPU needs a
server of its own.
"""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

from mtf_model.runtime.xla.placement import Placement

_END = "end_of_transfer"


def moved(
    values: Mapping[str, jax.Array],
    types: Mapping[str, jax.ShapeDtypeStruct],
    source: Placement,
    to: Placement,
) -> dict[str, jax.Array]:
    """Returns copies of arrays in another stage, or nothing if this host has no devices there.

    Every host of either stage must call this, in the same order.

    Args:
        values: The arrays, if this host has devices in `source`.
        types: Their shapes, and their shardings in `to`. Those in `source` must be alike.
        source: The stage that has them.
        to: The stage that needs them.
    """
    if not types or not (source.is_here or to.is_here):
        return {}
    if source.everywhere.is_fully_addressable and to.everywhere.is_fully_addressable:
        shardings = {name: each.sharding for name, each in types.items()}
        return jax.device_put({name: values[name] for name in types}, shardings, may_alias=False)

    route = _route(source.everywhere.mesh, to.everywhere.mesh, tuple(types.values()))
    arrived = route([values[name] for name in types] if source.is_here else None, to.is_here)
    return dict(zip(types, arrived, strict=False))


class _Route:
    """The program that moves some arrays. To it, both ends hold replicas of each array."""

    def __init__(self, source: Any, to: Any, types: tuple[Any, ...]) -> None:
        names = (_END, *to.axis_names)
        kinds = (jax.sharding.AxisType.Auto,) * len(names)
        self._mesh = jax.sharding.Mesh(np.stack([source.devices, to.devices]), names, kinds)
        self._types = types
        specs: list[PartitionSpec] = [each.sharding.spec for each in types]

        def permute(arrays: list[Any]) -> list[Any]:
            return lax.ppermute(arrays, _END, [(0, 1)])

        self._permute = jax.jit(
            jax.shard_map(
                permute, mesh=self._mesh, in_specs=(specs,), out_specs=specs, check_vma=False
            )
        )
        self._zeros = jax.jit(
            lambda: [jnp.zeros(each.shape, each.dtype) for each in types],
            out_shardings=[each.sharding for each in types],
        )

    def __call__(self, sent: list[jax.Array] | None, receives: bool) -> list[jax.Array]:
        ends = [*([sent] if sent else []), *([self._zeros()] if receives else [])]
        both = [
            _regrouped(arrays, NamedSharding(self._mesh, each.sharding.spec))
            for each, *arrays in zip(self._types, *ends, strict=True)
        ]
        results = zip(self._permute(both), self._types, strict=True)
        return [_regrouped([x], each.sharding) for x, each in results] if receives else []


_route = functools.lru_cache(maxsize=1024)(_Route)


def _regrouped(arrays: list[jax.Array], sharding: NamedSharding) -> jax.Array:
    """Makes one array of the shards that some have on a sharding's devices, with no copy."""
    shards = [s for x in arrays for s in x.addressable_shards if s.device in sharding.device_set]
    buffers = [shard.data for shard in shards]
    return jax.make_array_from_single_device_arrays(arrays[0].shape, sharding, buffers)
