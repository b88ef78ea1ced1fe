"""The accelerators on this machine, and the runtime for a plan."""

import contextlib
import dataclasses

import tensorflow as tf

from mtf_model.compat import jax_devices, process
from mtf_model.errors import UsageError
from mtf_model.plan.mesh import parse_device
from mtf_model.plan.plan import Accelerators, Plan
from mtf_model.plan.precision import multiplies_in_bfloat16
from mtf_model.plan.settings import Settings
from mtf_model.plan.topology import GENERATIONS
from mtf_model.runtime import hosts
from mtf_model.runtime.interface import Runtime
from mtf_model.runtime.xla.runtime import XlaRuntime

_SHARED_SETTINGS = (
    *("seed", "microbatches", "fully_sharded", "clip_gradient_norm", "quantize"),
    *("save_checkpoints_steps", "validate_every", "patience", "virtual_stages"),
)


class ThisMachine:
    """Joins the other hosts, and claims the accelerators that a run's settings ask for.

    It queries only the library that will use them: JAX, or TensorFlow for the estimator runtime.
    A TPU serves one process at a time, so it is left alone unless `tpu` is given.
    """

    @property
    def has_tpu_chips(self) -> bool:
        return jax_devices.tpu_chips() > 0

    def accelerators(self, settings: Settings, runtime: str) -> Accelerators:
        if runtime == "estimator":
            return _gpus_of_tensorflow()
        _leave_gpu_memory_to_jax()
        if settings.tpu:
            return self._tpu(settings)
        places = map(parse_device, settings.mesh_devices or ())
        kinds = {place[0] for place in places if place}
        return (
            self._cpus(settings) if self.has_tpu_chips or kinds == {"cpu"} else self._gpus(settings)
        )

    def _tpu(self, settings: Settings) -> Accelerators:
        hosts.join(settings)
        try:
            devices = jax_devices.tpu_devices()
        except RuntimeError as error:
            raise UsageError(
                f"tpu={settings.tpu!r} cannot be used: {error}. A TPU serves one process at a "
                "time. Stop any other that has it, or leave tpu out to run on the CPU beside it."
            ) from None
        slices = {getattr(device, "slice_index", 0) for device in devices}
        kind = devices[0].device_kind if devices else ""
        return Accelerators("tpu", len(devices), slices=len(slices) or 1, kind=kind)

    def _gpus(self, settings: Settings) -> Accelerators:
        hosts.join(settings)
        return _gpus_of_jax()

    def _cpus(self, settings: Settings) -> Accelerators:
        hosts.join(settings)
        jax_devices.start_on_cpus()
        return Accelerators()


class UnclaimedMachine(ThisMachine):
    """Describes the machine for work that runs no model. It waits for no host and claims no TPU.

    Counting GPUs starts JAX, so they are counted only if `asks_gpus` is true.
    """

    def __init__(self, asks_gpus: bool) -> None:
        self._asks_gpus = asks_gpus

    def _tpu(self, settings: Settings) -> Accelerators:
        generation = GENERATIONS.get(jax_devices.tpu_generation() or "")
        here = jax_devices.tpu_chips() * (generation.devices_per_chip if generation else 1)
        return Accelerators(
            "tpu", here * hosts.expected(settings), kind=generation.name if generation else ""
        )

    def _gpus(self, settings: Settings) -> Accelerators:
        if not self._asks_gpus:
            return Accelerators()
        found = _gpus_of_jax()
        is_whole = hosts.expected(settings) == hosts.count()
        return found if is_whole else dataclasses.replace(found, count=0)

    def _cpus(self, settings: Settings) -> Accelerators:
        return Accelerators()


def _leave_gpu_memory_to_jax() -> None:
    """Keeps TensorFlow, which only reads data and checkpoints here, from reserving GPU memory.

    The command hides the GPUs from TensorFlow. In a user's process TensorFlow keeps them, and
    allocates their memory as it needs it.
    """
    # TensorFlow refuses if the user has already started it or has set memory limits.
    with contextlib.suppress(RuntimeError, ValueError):
        if process.is_ours():
            tf.config.set_visible_devices([], "GPU")
        else:
            for gpu in tf.config.get_visible_devices("GPU"):
                tf.config.experimental.set_memory_growth(gpu, True)


def _gpus_of_jax() -> Accelerators:
    devices = jax_devices.default_devices()
    if devices[0].platform == "cpu":
        return Accelerators()
    kinds = {str(getattr(device, "compute_capability", "")) for device in devices}
    has_bfloat16 = all(map(multiplies_in_bfloat16, kinds))
    return Accelerators(
        devices[0].platform, len(devices), has_bfloat16, kind=devices[0].device_kind
    )


def _gpus_of_tensorflow() -> Accelerators:
    gpus = tf.config.list_physical_devices("GPU")
    details = map(tf.config.experimental.get_device_details, gpus)
    kinds = (".".join(map(str, each.get("compute_capability", ()))) for each in details)
    has_bfloat16 = all(map(multiplies_in_bfloat16, kinds))
    return Accelerators("gpu", len(gpus), has_bfloat16) if gpus else Accelerators()


def runtime_for(plan: Plan, settings: Settings, model_dir: str) -> Runtime:
    if plan.runtime == "estimator":
        plan.check_devices(hosts.count())
        from mtf_model.runtime.estimator.runtime import EstimatorRuntime  # It is slow to import.

        return EstimatorRuntime(plan, settings, model_dir)
    _check_hosts_agree(plan, settings)
    return XlaRuntime(plan, settings)


def _check_hosts_agree(plan: Plan, settings: Settings) -> None:
    """Refuses hosts whose settings differ, since their collectives would hang or be wrong."""
    mine = {
        "mesh_shape": str(plan.whole_mesh),
        "layout_rules": str(plan.mesh.rules),
        "batch_size": plan.batch_size,
        "sequence_length": plan.lengths.as_dict(),
        "precision": dataclasses.asdict(plan.precision),
        **{name: getattr(settings, name) for name in _SHARED_SETTINGS},
    }
    chiefs, *others = hosts.all_gather("plan", lambda: mine)
    for index, theirs in enumerate(others, start=1):
        for name in (name for name in chiefs if theirs[name] != chiefs[name]):
            raise UsageError(
                f"Host {index} has {name}={theirs[name]!r}, and host 0 has {chiefs[name]!r}. Give "
                "every host the same command, gin files and data."
            )
