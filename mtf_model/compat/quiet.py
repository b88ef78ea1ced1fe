"""Keeps other libraries' log noise off standard error. `MTF_MODEL_VERBOSE=1` lets it through."""

import contextlib
import io
import logging
import os
import warnings
from collections.abc import Iterator

_NOISY_LOGGERS = ("tensorflow", "absl")
_NOISY_MODULES = r"(tensorflow|tensorflow_estimator|mesh_tensorflow|oauth2client|googleapiclient)\b"


def is_verbose() -> bool:
    return os.environ.get("MTF_MODEL_VERBOSE", "0") != "0"


def quiet_native_code(overrule: bool = False) -> None:
    """Sets the levels that TensorFlow's C++ code reads when it is loaded, if they are not set.

    The command overrules a level, since any parent that has imported TensorFlow passes one down.
    """
    if not is_verbose():
        if overrule or "TF_CPP_MIN_LOG_LEVEL" not in os.environ:
            os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"
        os.environ.setdefault("GRPC_VERBOSITY", "ERROR")


@contextlib.contextmanager
def quiet_loggers() -> Iterator[None]:
    """Drops the deprecation notices, several to each operation, that Estimator's code gives off.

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
    with contextlib.nullcontext() if is_verbose() else contextlib.redirect_stderr(io.StringIO()):
        yield


@contextlib.contextmanager
def quiet_native_writes() -> Iterator[None]:
    """Drops what C++ code writes straight to standard error, as libtpu does when it starts."""
    saved = os.dup(2)
    try:
        if not is_verbose():
            with open(os.devnull, "w") as nowhere:
                os.dup2(nowhere.fileno(), 2)
        yield
    finally:
        os.dup2(saved, 2)
        os.close(saved)
