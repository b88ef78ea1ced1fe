"""Makes other libraries' slow imports lazy, for the command and after `tune_process`.

TensorFlow and t5 import SciPy, scikit-learn, Google's API client and more, which few programs use.
The module that imports one gets a proxy, which does the import on first use. Any other importer
still gets the real library. `without_keras` needs no proxy, so it applies in every process.

That saves the command most of a second. A user's script keeps the ordinary import. Namespaces
register things as they load, so all are loaded before a dependent library or a user's module is.
"""

import builtins
import contextlib
import functools
import importlib
import importlib.util
import sys
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from types import ModuleType, SimpleNamespace
from typing import Any

from mtf_model.compat import import_hook

_KERAS_1 = "tensorflow.python.keras"
_RESOLVERS = "tensorflow.python.distribute.cluster_resolver"
_ESTIMATOR_INPUTS = "tensorflow_estimator.python.estimator.inputs"
_GOOGLE_CLIENTS = ("googleapiclient", "oauth2client", "oauth2client.client")
_TFDS = ("tensorflow_datasets",)

# For each importer, modules or names in them that it only calls or reads inside its functions.
IMPORTS: Mapping[str, Collection[str]] = {
    f"{_KERAS_1}.callbacks": ("requests",),
    f"{_KERAS_1}.engine.training": ("h5py",),
    f"{_KERAS_1}.engine.training_arrays_v1": ("scipy.sparse",),
    f"{_KERAS_1}.engine.training_v1": ("scipy.sparse",),
    f"{_KERAS_1}.saving.hdf5_format": ("h5py",),
    f"{_KERAS_1}.saving.save": ("h5py",),
    f"{_RESOLVERS}.gce_cluster_resolver": _GOOGLE_CLIENTS,
    f"{_RESOLVERS}.tpu.tpu_cluster_resolver": ("cloud_tpu_client",),
    "tensorflow.python.distribute.failure_handling.failure_handling_util": ("requests",),
    "tensorflow.python.tpu.client.client": _GOOGLE_CLIENTS,
    f"{_ESTIMATOR_INPUTS}.pandas_io": ("pandas",),
    f"{_ESTIMATOR_INPUTS}.queues.feeding_functions": ("pandas",),
    "tensorflow_text": ("tensorflow_text.python.keras",),
    "mesh_tensorflow.transformer.dataset": _TFDS,
    "mesh_tensorflow.transformer.utils": _TFDS,
    "mesh_tensorflow.transformer.vocabulary": _TFDS,
    "t5.evaluation.metrics": ("rouge_score", "sacrebleu", "scipy.stats", "sklearn.metrics"),
}


@functools.cache
def install() -> None:
    """Makes the slow imports lazy in every library that has not been imported yet."""
    for importer, names in IMPORTS.items():
        import_hook.preparing(importer, functools.partial(defer, names))


class _StandIn:
    """A proxy that calls `load` on first use, and forwards everything to the result."""

    def __init__(self, load: Callable[[], Any]) -> None:
        vars(self)["_load"] = functools.cache(load)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["_load"](), name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._load(), name, value)

    def __dir__(self) -> list[str]:
        return dir(self._load())

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._load()(*args, **kwargs)


def defer(names: Collection[str], importer: ModuleType) -> None:
    """Makes a module's imports of these names lazy. It must be called before that module runs.

    A library that is not installed still fails at once, as the importer expects.
    """

    def stand_in(name: str, members: Sequence[str]) -> Any:
        is_listed = name in names or any(f"{name}.{member}" in names for member in members)
        if not is_listed or not importlib.util.find_spec(name.partition(".")[0]):
            return None
        load = functools.partial(builtins.__import__, name, fromlist=members)
        if not members:
            return _StandIn(load)
        loads = {m: functools.partial(lambda m: getattr(load(), m), m) for m in members}
        return _with_stand_ins(loads)

    _intercept_imports(importer, stand_in)


def defer_submodules(
    package: str, besides: Collection[str], unloaded: list[str], importer: ModuleType
) -> None:
    """Makes each `from package import submodule` lazy, and lists those submodules in `unloaded`."""

    def stand_in(name: str, members: Sequence[str]) -> Any:
        modules = {member: f"{name}.{member}" for member in members}
        if name != package or not modules or set(modules.values()) & set(besides):
            return None
        unloaded.extend(modules.values())
        load = importlib.import_module
        return _with_stand_ins({m: functools.partial(load, full) for m, full in modules.items()})

    _intercept_imports(importer, stand_in)


def _with_stand_ins(loads: Mapping[str, Callable[[], Any]]) -> SimpleNamespace:
    return SimpleNamespace(**{member: _StandIn(load) for member, load in loads.items()})


def _intercept_imports(importer: ModuleType, stand_in: Callable[[str, Sequence[str]], Any]) -> None:
    """Has one module's `import` statements return what `stand_in` does, unless that is None."""

    def import_statement(
        name: str,
        globals: Any = None,
        locals: Any = None,
        fromlist: Sequence[str] | None = (),
        level: int = 0,
    ) -> Any:
        found = None if level else stand_in(name, fromlist or ())
        if found is None:
            return builtins.__import__(name, globals, locals, fromlist, level)
        return found

    vars(importer)["__builtins__"] = {**vars(builtins), "__import__": import_statement}


@contextlib.contextmanager
def without_keras() -> Iterator[None]:
    """Keeps TensorFlow from importing Keras 3 as it loads. `tf.keras` imports it when used."""
    name = "keras.src.optimizers"
    if name in sys.modules:
        yield
        return
    sys.modules[name] = None  # type: ignore[assignment]  # TensorFlow takes it for not installed.
    try:
        yield
    finally:
        del sys.modules[name]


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
        patch = functools.partial(defer_submodules, source, _AT_ONCE, _unloaded)
        import_hook.preparing(package, patch)
    for dependent in _DEPENDENTS:
        import_hook.before(dependent, load_whole)


def load_whole() -> None:
    """Imports TensorFlow with every namespace, as `import tensorflow` would have."""
    importlib.import_module("tensorflow")
    while _unloaded:
        importlib.import_module(_unloaded.pop(0))
