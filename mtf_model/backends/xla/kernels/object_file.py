"""Gets the kernels' machine code from the cache, or else from a process that runs `build.py`."""

import atexit
import contextlib
import functools
import hashlib
import importlib.metadata
import os
import pathlib
import subprocess
import sys
import threading

from mtf_model.compat.process import instruction_set
from mtf_model.io.cache import FileCache
from mtf_model.io.progress import waiting

_CACHE = FileCache("kernels", most_bytes=2**24, most_files=32)
# Numba's own way to compile for another processor than this one.
_PROCESSOR_VARIABLES = ("NUMBA_CPU_NAME", "NUMBA_CPU_FEATURES")
_building = threading.Lock()


def key() -> str:
    """Returns a hash of all that the machine code depends on."""
    return _key(*map(os.environ.get, _PROCESSOR_VARIABLES))


def begin() -> None:
    """Starts any build that `content` would need, so that it runs beside imports and downloads."""

    def build() -> None:
        with contextlib.suppress(RuntimeError), _building:  # `content` would fail again, and tell.
            _content(key())

    threading.Thread(target=build, name="kernels", daemon=True).start()


def content() -> bytes:
    with waiting("Compiling the CPU kernels. Later runs reuse the result"), _building:
        return _content(key())


@functools.cache
def _content(key: str) -> bytes:
    if (machine_code := _CACHE.read(key)) is None:
        _CACHE.write(key, machine_code := _built())
    return machine_code


@functools.cache
def _key(*processor: str | None) -> str:
    sources = [path.read_bytes() for path in sorted(pathlib.Path(__file__).parent.glob("*.py"))]
    versions = [*map(importlib.metadata.version, ("jaxlib", "llvmlite"))]
    facts = (processor, instruction_set(), versions, sources)
    return hashlib.sha256(repr(facts).encode()).hexdigest()


def _built() -> bytes:
    # The user's other settings of Numba are for the user's own code.
    variables = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith("NUMBA_") or name in _PROCESSOR_VARIABLES
    }
    variables |= {"NUMBA_OPT": "0", "PYTHONPATH": os.pathsep.join(sys.path)}
    command, pipe = [sys.executable, "-P", "-m", f"{__package__}.build"], subprocess.PIPE
    builder = subprocess.Popen(command, env=variables, stdout=pipe, stderr=pipe)
    atexit.register(builder.kill)
    machine_code, errors = builder.communicate()
    if builder.returncode:
        raise RuntimeError(f"Numba could not compile the CPU kernels:\n{errors.decode()}")
    return machine_code
