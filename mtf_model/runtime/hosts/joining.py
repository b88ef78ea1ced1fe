"""Finds the run's other hosts, and joins them."""

import atexit
import ipaddress
import math
import os
import socket

import jax

from mtf_model.compat import jax_cluster, jax_devices
from mtf_model.errors import UsageError
from mtf_model.plan.mesh import SEQUENCE, STAGE
from mtf_model.plan.plan import stages_of
from mtf_model.plan.settings import Settings
from mtf_model.runtime.hosts import agreement, departure, lifeline, roles

_SECONDS_TO_JOIN = 300
_SECONDS_UNTIL_DEAD = 30
_VISIBLE_GPUS = ("jax_cuda_visible_devices", "jax_rocm_visible_devices")


def expected(settings: Settings) -> int:
    """Returns how many hosts a run will have, without contacting them."""
    if jax.distributed.is_initialized():
        return roles.count()
    cluster = _cluster(settings)
    return cluster.processes if cluster else settings.hosts or 1


def join(settings: Settings) -> None:
    """Joins the run's other hosts, if it has any. This must come before JAX finds its devices."""
    hosts = expected(settings)
    if hosts == 1:
        return
    # A lone CPU device may run two programs at once. If the hosts take up their collectives in
    # different orders, they wait for each other for ever.
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    if jax.distributed.is_initialized():
        return
    cluster, bind_address = _cluster(settings), _bind_address(settings.coordinator)
    all_gpus = {name: jax.config.read(name) for name in _VISIBLE_GPUS}
    jax_devices.release()
    # That service would swallow SIGTERM. The training loop has a handler of its own.
    jax.config.update("jax_enable_preemption_service", False)
    try:
        jax.distributed.initialize(
            settings.coordinator,
            settings.hosts,
            settings.host_index,
            cluster_detection_method=cluster.method if cluster else None,
            initialization_timeout=_SECONDS_TO_JOIN,
            heartbeat_timeout_seconds=_SECONDS_UNTIL_DEAD,
            coordinator_bind_address=bind_address,
        )
    except (RuntimeError, OSError) as error:
        where = f"that {cluster.name} lists" if cluster else f"at {settings.coordinator!r}"
        raise UsageError(
            f"This host cannot join the others {where}: {error} Start every host, and use the "
            "model before any other use of JAX, or call jax.distributed.initialize() first."
        ) from None
    _hold_lifelines(bind_address)
    atexit.register(lifeline.say_farewell)
    atexit.register(departure.leave)  # It runs first.
    # Under Slurm and Open MPI, JAX takes it that a machine has a process for each of its GPUs.
    is_alone = agreement.each("machines", socket.gethostname).count(socket.gethostname()) == 1
    if is_alone and "JAX_LOCAL_DEVICE_IDS" not in os.environ:
        for name, value in all_gpus.items():
            jax.config.update(name, value)
    if not settings.tpu:
        jax.config.update("jax_num_cpu_devices", max(1, _mesh_size(settings) // hosts))


def _cluster(settings: Settings) -> jax_cluster.Cluster | None:
    """Returns the cluster that JAX finds, if the settings ask for more than this machine has.

    A job's tasks that each train on one device are separate runs.
    """
    if settings.hosts or settings.mesh_devices or settings.runtime == "estimator":
        return None
    if not (jax_devices.tpu_chips() if settings.tpu else _mesh_size(settings) > 1):
        return None
    try:
        return jax_cluster.detect(on_tpu=bool(settings.tpu))
    except (ImportError, OSError, RuntimeError, ValueError) as error:
        raise UsageError(
            f"JAX cannot tell which hosts this run has: {error}. Give coordinator, hosts and "
            "host_index, or only hosts=1 if this machine is the only one."
        ) from None


def _mesh_size(settings: Settings) -> int:
    axes = {SEQUENCE: settings.sequence_parallelism or 1, **dict(settings.mesh_shape or ())}
    return math.prod({**axes, STAGE: stages_of(settings)}.values())


def _bind_address(coordinator: str | None) -> str | None:
    """Returns where the coordinator listens, or None for all of its machine's addresses.

    The name by which the others know it may be none of its own addresses, or only a loopback one.
    """
    if given := os.environ.get("JAX_COORDINATOR_BIND_ADDRESS"):
        return given
    host = _host_of(coordinator or "")
    try:
        return coordinator if ipaddress.ip_address(host).is_loopback else None
    except ValueError:
        return coordinator if host == "localhost" else None


def _host_of(address: str) -> str:
    return address.rpartition(":")[0].strip("[]")


def _hold_lifelines(bind_address: str | None) -> None:
    interface = _host_of(bind_address or "")
    port, password = agreement.decide(
        "lifelines", lambda: lifeline.listen(interface, roles.count() - 1)
    )
    if not roles.is_chief():
        lifeline.connect(_host_of(jax_cluster.coordinator()), port, password)
