"""Does without `distutils` and `pkg_resources`, which current Pythons no longer ship."""

import contextlib
import importlib
import os
import sys
from collections.abc import Iterator
from types import ModuleType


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
