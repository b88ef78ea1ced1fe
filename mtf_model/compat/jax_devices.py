"""Asks JAX about devices in ways that its public interface does not allow."""

import contextlib
import functools
import os
from typing import Any

import jax
from jax._src import distributed, hardware_utils, xla_bridge
from jax._src.lib import xla_client
from jax.experimental import topologies

from mtf_model.compat import quiet


def tpu_chips() -> int:
    """Counts this machine's TPU chips without claiming them, as `jax.devices()` would."""
    return int(hardware_utils.num_available_tpu_chips_and_device_id()[0])


@functools.cache
def default_devices() -> list[Any]:
    """Returns `jax.devices()`, without letting libtpu search a machine that has no TPU.

    The search takes seconds and prints a trace of its failure.
    """
    hide_tpu = not tpu_chips() and not jax.config.jax_platforms
    with _without_tpu_backend() if hide_tpu else contextlib.nullcontext():
        return list(jax.devices())


@contextlib.contextmanager
def _without_tpu_backend() -> Any:
    factory = xla_bridge._backend_factories.pop("tpu", None)
    try:
        yield
    finally:
        if factory is not None:
            xla_bridge._backend_factories["tpu"] = factory


@functools.cache
def virtual_cpus(count: int) -> list[Any]:
    """Returns `count` CPU devices.

    JAX fixes its own number when it starts, which in a notebook is long before a mesh is chosen.
    """
    default_devices()
    existing = jax.devices("cpu")
    if len(existing) >= count:
        return list(existing[:count])
    return list(xla_client.make_cpu_client(num_devices=count).devices())


@functools.cache
def inline_cpu() -> list[Any]:
    """Returns one CPU device that runs programs in the calling thread, as `heap.py` needs."""
    default_devices()
    return list(xla_client.make_cpu_client(asynchronous=False, num_devices=1).devices())


def simulated_tpu(name: str, **options: Any) -> list[Any]:
    """Returns compile-only devices for a slice such as "v5e:2x4"."""
    default_devices()
    # libtpu otherwise locks out every other process, though it holds no chip.
    os.environ.setdefault("ALLOW_MULTIPLE_LIBTPU_LOAD", "1")
    with quiet.quiet_native_writes():
        return list(topologies.get_topology_desc(name, "tpu", **options).devices)


def coordinator() -> tuple[str, Any]:
    """Returns the first host's name, and the client of the key-value store that it keeps."""
    state = distributed.global_state
    return str(state.coordinator_address).rpartition(":")[0].strip("[]"), state.client
