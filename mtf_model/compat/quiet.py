"""Keeps other libraries' log noise off standard error. `MTF_MODEL_VERBOSE=1` lets it through.

As a library, this package only sets log levels and filters. Standard error itself is redirected
only in the command's own process, since that hides whatever else is written meanwhile.
"""

import contextlib
import io
import logging
import os
import warnings
from collections.abc import Iterator

from mtf_model.compat import process

_NOISY_LOGGERS = ("tensorflow", "absl")
_NOISY_MODULES = r"(tensorflow|tensorflow_estimator|mesh_tensorflow|oauth2client|googleapiclient)\b"


def is_verbose() -> bool:
    return os.environ.get("MTF_MODEL_VERBOSE", "0") != "0"


def quiet_native_code(overrule: bool = False) -> None:
    """Sets the levels that TensorFlow's C++ code reads when it is loaded, if they are not set.

    The command passes `overrule`, since it inherits a level from any parent that has imported
    TensorFlow.
    """
    if not is_verbose():
        if overrule or "TF_CPP_MIN_LOG_LEVEL" not in os.environ:
            os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"
        os.environ.setdefault("GRPC_VERBOSITY", "ERROR")


@contextlib.contextmanager
def quiet_loggers() -> Iterator[None]:
    """Drops the deprecation notices that Estimator's code logs, several for each operation.

    Errors are dropped too: TPUEstimator logs each one that it is about to raise.
    """
    loggers = [] if is_verbose() else [logging.getLogger(name) for name in _NOISY_LOGGERS]

    def drop(_: logging.LogRecord) -> bool:
        return False

    for logger in loggers:
        logger.addFilter(drop)
    try:
        with warnings.catch_warnings():
            if loggers:
                warnings.filterwarnings("ignore", module=_NOISY_MODULES)
            yield
    finally:
        for logger in loggers:
            logger.removeFilter(drop)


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
