"""The XLA options of a train step and of a decoding step.

A train step's options let its collectives overlap its arithmetic. The TPUs' are those that MaxText
gives each generation, and the GPUs' are from JAX's performance tips. Options go with one program,
so the user's other programs are compiled as before.
"""

import functools
import os
import re
from typing import Any

import jax

from mtf_model.backends.xla.placement import Placement
from mtf_model.io.messages import log
from mtf_model.parallel.topology import generation_of

VARIABLES = ("XLA_FLAGS", "LIBTPU_INIT_ARGS")

_ON_EVERY_TPU = {
    "xla_enable_async_all_gather": True,
    "xla_tpu_overlap_compute_collective_tc": True,
    "xla_tpu_enable_data_parallel_all_reduce_opt": True,
    "xla_tpu_data_parallel_opt_different_sized_ops": True,
}
# libtpu refuses this on v5p. From tpu7x on, it gives the collectives to the SparseCores unasked.
_CONTINUATION_FUSION = {
    f"xla_tpu_enable_async_collective_fusion{part}": True
    for part in ("", "_fuse_all_gather", "_multiple_steps")
}
_BY_GENERATION: dict[str, dict[str, Any]] = {
    "v5e": _CONTINUATION_FUSION,
    "v6e": {**_CONTINUATION_FUSION, "xla_tpu_scoped_vmem_limit_kib": 96 * 1024},
}
# With a higher limit, a TPU's scheduler fetches offloaded tensors straight back while it has room.
_OFFLOADING = {"xla_tpu_scheduler_percent_shared_memory_limit": 1}
_ON_GPUS = {"xla_gpu_enable_latency_hiding_scheduler": True}
# XLA's own operations in a decoding step take less time than waking another thread does. These
# keep them in the calling thread. Our kernels still share out the products and the attention.
_IN_ONE_THREAD = {
    "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
    "xla_disable_hlo_passes": "cpu-parallel-task-assigner",
}


def for_training(placement: Placement, offloads: bool) -> dict[str, Any]:
    """Returns the options for a train step, less any that the user has set in `VARIABLES`."""
    device = placement.everywhere.mesh.devices.flat[0]
    options = wanted(device.platform, device.device_kind, placement.mesh.size, offloads)
    return _known(options, placement)


def for_decoding(placement: Placement) -> dict[str, Any]:
    """Returns the same for a decoding step or a short prefill."""
    return _known(_not_given(_IN_ONE_THREAD), placement) if placement.is_one_cpu else {}


def wanted(platform: str, kind: str, devices: int, offloads: bool) -> dict[str, Any]:
    options: dict[str, Any] = {}
    if platform == "gpu" and devices > 1:
        options |= _ON_GPUS
    if platform == "tpu" and devices > 1 and (generation := generation_of(kind)):
        options |= _ON_EVERY_TPU | _BY_GENERATION.get(generation.name, {})
    if platform == "tpu" and offloads:
        options |= _OFFLOADING
    return _not_given(options)


def _not_given(options: dict[str, Any]) -> dict[str, Any]:
    given = re.findall(r"--(\w+)", " ".join(os.environ.get(name, "") for name in VARIABLES))
    return {name: value for name, value in options.items() if name not in given}


def _known(options: dict[str, Any], placement: Placement) -> dict[str, Any]:
    client = placement.everywhere.mesh.devices.flat[0].client
    return {name: value for name, value in options.items() if _is_known(name, value, client)}


@functools.cache
def _is_known(name: str, value: Any, client: Any) -> bool:
    """Tries an option on an empty program, since the compiler's releases add and drop them."""
    device = (client.local_devices() or client.devices())[0]
    scalar = jax.ShapeDtypeStruct((), "int32", sharding=jax.sharding.SingleDeviceSharding(device))
    try:
        jax.jit(abs).lower(scalar).compile({name: value})
    except jax.errors.JaxRuntimeError as error:
        log.info(f"The compiler does not take {name}: {str(error).splitlines()[0]}")
        return False
    return True
