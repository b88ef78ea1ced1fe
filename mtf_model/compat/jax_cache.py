"""What a cache of compiled programs must know of a lowered one, which JAX does not expose."""

from typing import Any

import jax


def devices_of(program: jax.stages.Lowered) -> list[Any]:
    """Returns the devices that a program was lowered for, in the order of its mesh."""
    lowering: Any = program._lowering
    return list(lowering._device_list)
