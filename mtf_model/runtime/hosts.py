"""Several hosts in one run, on `jax.distributed`. With one host, each function is trivial."""

import os

import jax
import numpy as np
from jax.experimental import multihost_utils

from mtf_model.compat import jax_devices
from mtf_model.errors import UsageError
from mtf_model.plan.plan import stages_of
from mtf_model.plan.settings import Settings
from mtf_model.runtime import lifeline

_SECONDS_TO_JOIN = 300
_SECONDS_UNTIL_DEAD = 30
_PORT_KEY = "mtf_model/lifeline"


def join(settings: Settings) -> None:
    """Joins the run's other hosts, if it has any. This must come before JAX finds its devices."""
    is_pod = settings.tpu == "local" and "," in os.environ.get("TPU_WORKER_HOSTNAMES", "")
    if (stages := stages_of(settings)) > 1 and (settings.coordinator or is_pod or count() > 1):
        raise UsageError(
            f"pipeline_stages={stages} runs on the devices of one host, and this run has several. "
            "Use one host, or split the model across hosts with model_parallelism or fully_sharded."
        )
    if jax.distributed.is_initialized() or not (settings.coordinator or is_pod):
        return
    try:
        if settings.coordinator and not settings.tpu:
            assert settings.hosts is not None
            devices = int(np.prod([size for _, size in settings.mesh_shape or ()]))
            jax.config.update("jax_num_cpu_devices", max(1, devices // settings.hosts))
        jax.distributed.initialize(
            settings.coordinator,
            settings.hosts,
            settings.host_index,
            initialization_timeout=_SECONDS_TO_JOIN,
            heartbeat_timeout_seconds=_SECONDS_UNTIL_DEAD,
            coordinator_bind_address=settings.coordinator,
        )
    except RuntimeError as error:
        raise UsageError(
            f"This host cannot join the others at coordinator={settings.coordinator!r}: {error} "
            "Make the model before any other use of JAX, and start every host."
        ) from None
    jax_devices.default_devices()
    _hold_lifelines()


def _hold_lifelines() -> None:
    address, store = jax_devices.coordinator()
    if is_chief():
        store.key_value_set(_PORT_KEY, str(lifeline.listen(address, count() - 1)))
    else:
        port = store.blocking_key_value_get(_PORT_KEY, 1000 * _SECONDS_TO_JOIN)
        lifeline.connect(address, int(port))


def count() -> int:
    return int(jax.process_count()) if jax.distributed.is_initialized() else 1


def is_chief() -> bool:
    """Whether this is the one host that writes files."""
    return count() == 1 or jax.process_index() == 0


def any_of(flag: bool) -> bool:
    """Returns whether the flag is set on any host. It waits until every host has called it."""
    return flag if count() == 1 else bool(multihost_utils.process_allgather(np.array(flag)).any())


def wait_for_all() -> None:
    any_of(False)


def whole(array: jax.Array) -> np.ndarray:
    """Returns a copy of an array in this host's memory. Every host must ask, in the same order."""
    if array.is_fully_addressable or array.is_fully_replicated:
        return np.array(array)
    return np.array(multihost_utils.process_allgather(array, tiled=True))
