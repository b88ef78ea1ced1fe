"""Exchanges through the devices. They wait for the steps in flight, so keep to the main thread."""

import jax
import numpy as np
from jax.experimental import multihost_utils

from mtf_model.runtime.hosts import roles


def greatest(*numbers: int) -> list[int]:
    """Returns the greatest that any host has given of each number."""
    if roles.count() == 1:
        return list(numbers)
    return multihost_utils.process_allgather(np.array(numbers, np.int32)).max(axis=0).tolist()


def whole(array: jax.Array) -> np.ndarray:
    """Returns a copy of an array in this host's memory. Every host must ask, in the same order."""
    if array.is_fully_addressable or array.is_fully_replicated:
        return np.array(array)
    return np.array(multihost_utils.process_allgather(array, tiled=True))
