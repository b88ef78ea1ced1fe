"""Compiles the kernels for this processor with the machine's C compiler, once, and loads them."""

import contextlib
import ctypes
import functools
import hashlib
import importlib.metadata
import os
import pathlib
import platform
import shlex
import subprocess
import tempfile
import threading
from collections.abc import Callable, Iterator

import jax

from mtf_model.compat.process import instruction_set
from mtf_model.io.cache import FileCache
from mtf_model.io.messages import log

KERNELS = ("product", "attention", "unset", "copy_rows")
_SOURCES = pathlib.Path(__file__).parent
_FLAGS = ("-O3", "-march=native", "-ffp-contract=fast", "-shared", "-fPIC")
_CACHE = FileCache("kernels", most_bytes=2**24, most_files=32)
_MAX_SECONDS = 300
_building, _counting = threading.Lock(), threading.Lock()
_shares: list[int] = []
_libraries: list["Library"] = []


class Library:
    """The loaded kernels.

    Attributes:
        panel: The number of a weight's columns that are packed together.
        targets: The name under which XLA knows each kernel.
    """

    def __init__(self, path: pathlib.Path, key: str) -> None:
        self._loaded = ctypes.CDLL(str(path))
        self.panel = ctypes.c_int.in_dll(self._loaded, "panel_columns").value
        self.targets = {name: f"mtf_model_{name}_{key[:12]}" for name in KERNELS}
        for name, target in self.targets.items():
            jax.ffi.register_ffi_target(target, jax.ffi.pycapsule(getattr(self._loaded, name)))
        self.pack, sizes, pointer = self._loaded.pack, [ctypes.c_int64] * 4, ctypes.c_void_p
        self.pack.argtypes, self.pack.restype = [pointer, *sizes, pointer, pointer], None
        self.side_by_side = ctypes.c_int.in_dll(self._loaded, "side_by_side")


def library() -> Library | None:
    """Returns the kernels, or None where they cannot be had. `CC` names the compiler."""
    if platform.machine() != "x86_64":
        return None
    with _building:
        return _library(os.environ.get("CC") or "cc")


def checks_to_disable() -> list[jax.export.DisabledSafetyCheck]:
    """Returns what lets `jax.export` pass calls of the kernels that have been loaded."""
    targets = (target for each in _libraries for target in each.targets.values())
    return [*map(jax.export.DisabledSafetyCheck.custom_call, targets)]


@contextlib.contextmanager
def sharing_the_cores(programs: int) -> Iterator[None]:
    """Has a kernel take only its share of the cores, while so many programs run side by side."""
    _change_shares(_shares.append, programs)
    try:
        yield
    finally:
        _change_shares(_shares.remove, programs)


def _change_shares(change: Callable[[int], None], programs: int) -> None:
    with _counting:
        change(programs)
        for each in _libraries:
            each.side_by_side.value = max([len(_shares), *_shares])


@functools.cache
def _library(compiler: str) -> Library | None:
    sources = [path.read_bytes() for path in sorted(_SOURCES.glob("*.[ch]"))]
    facts = (compiler, _FLAGS, instruction_set(), importlib.metadata.version("jaxlib"), sources)
    key = hashlib.sha256(repr(facts).encode()).hexdigest()
    try:
        with tempfile.TemporaryDirectory() as folder:
            path = pathlib.Path(folder, "kernels.so")
            if not _restored(key, path):
                _compile(compiler, key, path)
            _libraries.append(Library(path, key))
            return _libraries[-1]
    except (OSError, ValueError, subprocess.SubprocessError) as error:
        lines = (getattr(error, "stderr", None) or "").splitlines()
        reason = next((line for line in lines if "error" in line), error)
        log.info(
            f"Using XLA's slower CPU kernels, since {compiler!r} could not build ours ({reason}). "
            "They need a C compiler such as GCC, which the variable CC may name."
        )
        return None


def _restored(key: str, path: pathlib.Path) -> bool:
    """Copies the library out of the cache, unless it is absent or damaged."""
    if (stored := _CACHE.read(key)) is None:
        return False
    path.write_bytes(stored)
    return True


def _compile(compiler: str, key: str, path: pathlib.Path) -> None:
    """Builds the library and caches it."""
    name, *given = shlex.split(compiler)
    files = ("-I", jax.ffi.include_dir(), _SOURCES / "kernels.c", "-o", path)
    command = [name, *_FLAGS, *given, *map(str, files)]
    subprocess.run(command, check=True, capture_output=True, text=True, timeout=_MAX_SECONDS)
    _CACHE.write(key, path.read_bytes())
