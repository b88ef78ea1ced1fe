"""Holds back the log noise that our calls cause in other libraries, unless `MTF_MODEL_VERBOSE=1`.

The call stack decides whose a record or warning is. It is noise only if a library emitted it while
working for this package. Whatever the user's code emits or causes goes through, in any thread.

Native code's output cannot be told apart in this way, so only the command silences it.
"""

import contextlib
import dataclasses
import io
import logging
import os
import re
import sys
import threading
import warnings
from collections.abc import Iterator
from types import FrameType
from typing import Any

from mtf_model.compat import process

_LIBRARIES = frozenset(
    {
        *("tensorflow", "tensorflow_estimator", "tensorflow_text", "tensorflow_datasets", "keras"),
        *("mesh_tensorflow", "t5", "seqio", "gin", "jax", "rouge_score", "etils"),
        *("oauth2client", "googleapiclient", "cloud_tpu_client"),
    }
)
# Their frames only carry a message or a call, so they say nothing about where it came from.
_CARRIERS = frozenset({*sys.stdlib_module_names, "absl", "six", "wrapt"})
_CARRIER_MODULES = (__name__, "tensorflow.python.platform.tf_logging")
_NOISY_MODULES = re.compile(
    r"(tensorflow|tensorflow_estimator|mesh_tensorflow|oauth2client|googleapiclient)\b"
)

_LOCK = threading.Lock()
_filters = contextlib.ExitStack()
_calls_in_progress = 0


def is_verbose() -> bool:
    return os.environ.get("MTF_MODEL_VERBOSE", "0") != "0"


@contextlib.contextmanager
def quiet_loggers() -> Iterator[None]:
    """Drops the libraries' noise, such as the deprecation notices that Estimator logs for each op.

    Their errors are dropped too, since TPUEstimator logs each one that it is about to raise. The
    filters are shared by all threads, and are removed when the last call ends.
    """
    global _calls_in_progress
    with _LOCK:
        if not _calls_in_progress and not is_verbose():
            _filters.enter_context(_filtering_logs())
            _filters.enter_context(_ignoring(_LibraryNoise()))
        _calls_in_progress += 1
    try:
        yield
    finally:
        with _LOCK:
            _calls_in_progress -= 1
            if not _calls_in_progress:
                _filters.close()


def ignoring_warnings() -> contextlib.AbstractContextManager[None]:
    """Ignores all of this thread's warnings. `warnings.catch_warnings` affects every thread."""
    return _ignoring(_OneThread(threading.get_ident()))


def _is_noise() -> bool:
    """Whether the caller is a library that this package called, with no user's code in between."""
    frame: FrameType | None = sys._getframe()
    is_in_library = False
    while frame:
        module = frame.f_globals.get("__name__") or ""
        package = module.partition(".")[0]
        if package not in _CARRIERS and module not in _CARRIER_MODULES:
            if package not in _LIBRARIES:
                return is_in_library and package == "mtf_model"
            is_in_library = True
        frame = frame.f_back
    return False


@contextlib.contextmanager
def _filtering_logs() -> Iterator[None]:
    from absl import logging as absl_logging

    log = absl_logging.log

    # A filter would come too late for absl, whose `log` first calls `logging.basicConfig`. The
    # user's own call of `basicConfig` would then do nothing.
    @absl_logging.skip_log_prefix
    def log_unless_noise(*args: Any, **kwargs: Any) -> None:
        if not _is_noise():
            log(*args, **kwargs)

    def is_wanted(_: logging.LogRecord) -> bool:
        return not _is_noise()

    absl_logging.log = log_unless_noise
    logging.getLogger("tensorflow").addFilter(is_wanted)
    try:
        yield
    finally:
        logging.getLogger("tensorflow").removeFilter(is_wanted)
        absl_logging.log = log


class _LibraryNoise:
    """Takes the place of a warning filter's regular expression for the module."""

    # For scikit-learn, which copies the filters to its workers by their text. It matches nothing.
    pattern = "(?!)"

    def match(self, module: str) -> bool:
        return bool(_NOISY_MODULES.match(module)) and _is_noise()


@dataclasses.dataclass(eq=False)
class _OneThread(_LibraryNoise):
    thread: int

    def match(self, module: str) -> bool:
        return threading.get_ident() == self.thread


@contextlib.contextmanager
def _ignoring(modules: _LibraryNoise) -> Iterator[None]:
    """Adds one warning filter and removes only that one, so filters added meanwhile stay."""
    entry = ("ignore", None, Warning, modules, 0)
    filters: Any = warnings.filters
    filters.insert(0, entry)
    try:
        yield
    finally:
        # Another thread's `catch_warnings` may have swapped in a copy of the list.
        current: Any = warnings.filters
        for each in (filters, current):
            with contextlib.suppress(ValueError):
                each.remove(entry)


def quiet_native_code() -> None:
    """Sets the log levels that TensorFlow's and gRPC's C++ code read. It is for the command only.

    An inherited `TF_CPP_MIN_LOG_LEVEL` is overruled, since any parent that imports JAX sets one.
    """
    if not is_verbose():
        os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"
        os.environ.setdefault("GRPC_VERBOSITY", "ERROR")


@contextlib.contextmanager
def quiet_libtpu() -> Iterator[None]:
    """Drops the tip about tcmalloc that libtpu prints when JAX imports it, TPU or no TPU."""
    with contextlib.redirect_stderr(io.StringIO()) if _may_redirect() else contextlib.nullcontext():
        yield


@contextlib.contextmanager
def quiet_native_writes() -> Iterator[None]:
    """Drops what C++ code writes straight to standard error, as libtpu does when it starts."""
    if not _may_redirect():
        yield
        return
    saved = os.dup(2)
    try:
        with open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), 2)
        yield
    finally:
        os.dup2(saved, 2)
        os.close(saved)


def _may_redirect() -> bool:
    return process.is_ours() and not is_verbose()
