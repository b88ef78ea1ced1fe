"""What JAX knows of a cluster, which `jax.distributed` does not expose."""

import functools
from typing import Any, NamedTuple

from jax._src import clusters, distributed

# JAX's names for its detectors. Those of Kubernetes and mpi4py would claim any pod or process.
_SCHEDULERS = {"ompi": "Open MPI", "slurm": "Slurm"}
_OF_TPUS = {"gketpu": "the TPU's environment", "gcetpu": "the TPU's metadata server"}


class Cluster(NamedTuple):
    """A detector's `cluster_detection_method`, its name in a message, and the count it gives."""

    method: str
    name: str
    processes: int


@functools.cache
def detect(on_tpu: bool) -> Cluster | None:
    """Asks JAX's detectors, in JAX's order, without joining what they find."""
    names = {**_SCHEDULERS, **(_OF_TPUS if on_tpu else {})}
    for detector in clusters.ClusterEnv._cluster_types:
        if detector.name in names and detector.is_env_present():
            return Cluster(detector.name, names[detector.name], detector.get_process_count())
    return None


def place() -> tuple[int, int]:
    """Returns this process's id and the number of processes, without starting a back end."""
    state = distributed.global_state
    return (0, 1) if state.client is None else (state.process_id, state.num_processes)


def store() -> Any:
    """Returns the client of the coordinator's key-value store."""
    return distributed.global_state.client
