"""The accelerators on this machine, and the runtime for a plan."""

import contextlib
import functools

import tensorflow as tf

from mtf_model.compat import jax_devices
from mtf_model.plan.plan import Plan
from mtf_model.plan.settings import Settings
from mtf_model.runtime import hosts
from mtf_model.runtime.interface import Runtime
from mtf_model.runtime.xla.runtime import XlaRuntime


class ThisMachine:
    """Finds accelerators. It asks only the library that will use them, as asking claims them."""

    @functools.cached_property
    def has_tpu_chips(self) -> bool:
        return jax_devices.tpu_chips() > 0

    def accelerators(self, runtime: str) -> tuple[str, int]:
        if runtime == "estimator":
            gpus = len(tf.config.list_physical_devices("GPU"))
            return ("gpu", gpus) if gpus else ("cpu", 0)
        # TensorFlow would otherwise take most of each GPU's memory. It is too late to say so
        # only if the user's own code has already started it.
        with contextlib.suppress(RuntimeError):
            tf.config.set_visible_devices([], "GPU")
        devices = jax_devices.default_devices()
        return ("cpu", 0) if devices[0].platform == "cpu" else (devices[0].platform, len(devices))


def runtime_for(plan: Plan, settings: Settings, model_dir: str) -> Runtime:
    if plan.runtime == "estimator":
        plan.check_devices(hosts.count())
        from mtf_model.runtime.estimator.runtime import EstimatorRuntime  # It is slow to import.

        return EstimatorRuntime(plan, settings, model_dir)
    return XlaRuntime(plan, settings)
