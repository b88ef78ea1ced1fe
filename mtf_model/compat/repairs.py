"""Puts back what Estimator and Mesh TensorFlow need, and current TensorFlow and Python lack.

tensorflow-estimator 2.15 still works as a package of its own, given a few TensorFlow internals.
Mesh TensorFlow, t5 and gin then expect to find it under its old names.

On a TPU, Mesh TensorFlow's first look at a flag would parse `sys.argv` and fail on our own flags,
or on a notebook kernel's. The Cloud TPU client would fail because nothing has parsed it.
"""

import contextlib
import importlib
import importlib.util
import os
import sys
from collections.abc import Iterator
from types import ModuleType
from typing import Any, NoReturn

_PACKAGE = "tensorflow_estimator.python.estimator"
_EMBEDDING_OPTIMIZERS = (
    "Adagrad",
    "Adam",
    "Ftrl",
    "Momentum",
    "ProximalAdagrad",
    "RMSProp",
    "StochasticGradientDescent",
)


def restore_removed_internals() -> None:
    """Supplies the TensorFlow internals that tensorflow_estimator imports."""
    import tensorflow as tf
    from tensorflow.python.util import tf_export

    # Every Estimator class registers itself under this API name as it is defined.
    tf_export.ESTIMATOR_API_NAME = "estimator"
    for table, suffix in ((tf_export.API_ATTRS, ""), (tf_export.API_ATTRS_V1, "_v1")):
        names = (f"_estimator_api_names{suffix}", f"_estimator_api_constants{suffix}")
        table.setdefault("estimator", tf_export._Attributes(*names))

    # Used only with tf.distribute strategies, which Mesh TensorFlow replaces.
    _supply(
        "tensorflow.python.distribute.estimator_training",
        init_run_config=_refuse_strategies,
        should_run_distribute_coordinator=lambda config: False,
    )
    # Used only with TPU embedding columns, which no transformer has.
    _supply(
        "tensorflow.python.tpu.tpu_embedding",
        **{f"{name}Parameters": type(name, (), {}) for name in _EMBEDDING_OPTIMIZERS},
    )
    _supply("tensorflow.python.tpu.tpu_embedding_gradient")
    # TPUEstimator installs these on every TPU run. The worker heartbeat they relied on is
    # gone, so they do nothing: a preempted TPU ends the run with no graceful shutdown.
    _supply(
        "tensorflow.python.tpu.session_support",
        GracefulShutdownHook=lambda **_: tf.compat.v1.train.SessionRunHook(),
        ResetComputation=object,
        ShutdownAllWorkers=object,
        ShutdownLameWorkers=object,
        start_worker_watchdog=lambda *_, **__: None,
    )


def restore_public_names() -> None:
    """Makes `tf.estimator` and its TPU modules resolve to tensorflow_estimator's, when used."""
    import tensorflow as tf
    import tensorflow.compat.v1 as tf1
    import tensorflow.compat.v2 as tf2
    from tensorflow.python.framework import ops, tensor_conversion_registry
    from tensorflow.python.saved_model.model_utils.mode_keys import EstimatorModeKeys

    if "tensorflow.compat.v1.estimator" in sys.modules:
        return
    for version, holders in (("v1", [tf1, tf.compat.v1]), ("v2", [tf, tf2, tf.compat.v2])):
        # Mesh TensorFlow reads only these as it loads, and TensorFlow itself still has them.
        api = _alias(
            f"{_PACKAGE}.api._{version}.estimator",
            ModeKeys=EstimatorModeKeys,
            SessionRunHook=tf1.train.SessionRunHook,
            CheckpointSaverListener=tf1.train.CheckpointSaverListener,
        )
        for holder in holders:
            holder.estimator = api
    for holder_name in ("tensorflow", "tensorflow.compat.v1", "tensorflow.compat.v2"):
        sys.modules[f"{holder_name}.estimator"] = sys.modules[holder_name].estimator
    for name in ("tpu_config", "tpu_estimator"):
        _place(f"tensorflow.python.tpu.{name}", _alias(f"{_PACKAGE}.tpu.{name}"))

    # Mesh TensorFlow registers its replicated TPU variables through the old location.
    ops.register_tensor_conversion_function = (
        tensor_conversion_registry.register_tensor_conversion_function
    )


def _alias(name: str, **members: Any) -> ModuleType:
    """Returns a module with these members, which imports the module `name` for any other."""

    def member(attribute: str) -> Any:
        # Tools such as `inspect` ask every module for its `__file__`.
        if attribute.startswith("__") and attribute not in ("__path__", "__all__"):
            raise AttributeError(attribute)
        return getattr(importlib.import_module(name), attribute)

    alias = ModuleType(name)
    vars(alias).update(
        members, __getattr__=member, __dir__=lambda: dir(importlib.import_module(name))
    )
    return alias


def _refuse_strategies(config: Any, tf_config: Any) -> NoReturn:
    raise NotImplementedError(
        "This TensorFlow cannot run an Estimator under a tf.distribute strategy. "
        "Split the model with mesh_shape and mesh_devices instead."
    )


def _supply(name: str, **members: Any) -> None:
    """Creates the module `name`, unless this TensorFlow still has it."""
    if name not in sys.modules and importlib.util.find_spec(name) is None:
        module = ModuleType(name)
        vars(module).update(members)
        _place(name, module)


def _place(name: str, module: ModuleType) -> None:
    parent, _, child = name.rpartition(".")
    sys.modules[name] = module
    setattr(importlib.import_module(parent), child, module)


def gin_tf_without_distutils(package: ModuleType) -> None:
    """Fills `gin.tf`, whose own code needs distutils only to insist on TensorFlow 1.12."""
    hooks = importlib.import_module("gin.tf.utils")
    vars(package)["GinConfigSaverHook"] = hooks.GinConfigSaverHook


@contextlib.contextmanager
def lending_pkg_resources() -> Iterator[None]:
    """Provides a stub `pkg_resources`, with `resource_filename`, while one module is imported.

    The stub is removed afterwards, so that no other library mistakes it for the real one.
    """
    if "pkg_resources" in sys.modules:
        yield
        return
    stand_in = ModuleType("pkg_resources")
    vars(stand_in)["resource_filename"] = _resource_filename
    sys.modules["pkg_resources"] = stand_in
    try:
        yield
    finally:
        del sys.modules["pkg_resources"]


def _resource_filename(module_name: str, resource: str) -> str:
    module_file = importlib.import_module(module_name).__file__ or ""
    return os.path.join(os.path.dirname(module_file), resource)


class _Unparsed:
    """Gives each flag's present value, which is its default until a script parses the flags."""

    def __getattr__(self, name: str) -> Any:
        from absl import flags

        return flags.FLAGS[name].value if name in flags.FLAGS else getattr(flags.FLAGS, name)


def read_without_parsing(module: ModuleType) -> None:
    vars(module)["FLAGS"] = _Unparsed()
