"""Loads TensorFlow's namespaces, such as `tf.image`, when they are first used.

That saves the command most of a second. A user's script keeps the ordinary import. Namespaces
register things as they load, so all are loaded before a dependent library or a user's module is.
"""

import functools
import importlib

from mtf_model.compat import deferred, import_hook

_API = "tensorflow._api.v2"
# Where each package imports its namespaces from. `tf.compat.v1` runs under two names.
_NAMESPACES_OF = {
    "tensorflow": _API,
    f"{_API}.__internal__": f"{_API}.__internal__",
    **{
        f"{root}.compat.{version}": f"{_API}.compat.{version}"
        for root in ("tensorflow", _API)
        for version in ("v1", "v2")
    },
}
# TensorFlow also has packages of these names. Imported later, they would replace the namespaces.
_AT_ONCE = (f"{_API}.distribute", f"{_API}.lite")
_DEPENDENTS = ("keras", "seqio", "tensorflow_estimator", "tensorflow_text")

_unloaded: list[str] = []


@functools.cache
def load_on_demand() -> None:
    for package, source in _NAMESPACES_OF.items():
        patch = functools.partial(deferred.defer_submodules, source, _AT_ONCE, _unloaded)
        import_hook.preparing(package, patch)
    for dependent in _DEPENDENTS:
        import_hook.before(dependent, load_whole)


def load_whole() -> None:
    """Imports TensorFlow with every namespace, as `import tensorflow` would have."""
    importlib.import_module("tensorflow")
    while _unloaded:
        importlib.import_module(_unloaded.pop(0))
