"""Keeps lowered and compiled programs on disk, so that a second start takes seconds."""

import contextlib
import functools
import hashlib
import importlib.metadata
import os
from collections.abc import Callable, Mapping
from typing import Any

import jax
import tensorflow as tf
from jax.experimental.compilation_cache import compilation_cache

from mtf_model.compat import jax_cache
from mtf_model.runtime import hosts
from mtf_model.system import storage
from mtf_model.system.cache import folder, source_digest
from mtf_model.system.processor import instruction_set

_MOST_LOWERED_PROGRAMS = 500
_MOST_COMPILED_BYTES = 2 * 2**30
_DIGEST_BYTES = 32
_OPTIONS_OF_LOWERING = ("jax_default_matmul_precision", "jax_use_shardy_partitioner")


def lowered(key: str, lower: Callable[[], jax.export.Exported]) -> jax.export.Exported:
    """Returns the program stored under a key. One that is absent or damaged is lowered afresh."""
    root = folder()
    if root is None:
        return lower()
    options = [jax.config.values[name] for name in _OPTIONS_OF_LOWERING]
    path = (
        root / "lowered" / hashlib.sha256(f"{_code_version()}/{options}/{key}".encode()).hexdigest()
    )
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        if stored[:_DIGEST_BYTES] == hashlib.sha256(stored[_DIGEST_BYTES:]).digest():
            path.touch()
            return jax.export.deserialize(bytearray(stored[_DIGEST_BYTES:]))

    serialized = lower().serialize()
    with contextlib.suppress(OSError):  # A full or read-only disk costs only the cache.
        storage.write(str(path), hashlib.sha256(serialized).digest() + serialized)
        by_last_use = sorted(path.parent.iterdir(), key=os.path.getmtime)
        for old in by_last_use[:-_MOST_LOWERED_PROGRAMS]:
            old.unlink()
    # The deserialized copy is used, so that JAX's cache sees the same program now as on a later
    # start.
    return jax.export.deserialize(serialized)


def compiled(
    program: jax.stages.Lowered, options: Mapping[str, Any] | None = None
) -> jax.stages.Compiled:
    """Compiles a program, or loads it from JAX's cache. A damaged entry there is replaced."""
    with jax_cache.replacing_damaged_entries():
        return program.compile(dict(options) if options else None)


def keep_compiled_programs() -> None:
    """Turns on JAX's own cache, unless the user has set it up already."""
    root, in_use = folder(), jax.config.jax_compilation_cache_dir
    compiled = root and str(root / "compiled" / instruction_set())
    # Only the coordinator writes to JAX's cache, and this folder may be its alone. A host that
    # loads a program skips the exchanges by which the others compile it, and they wait for ever.
    # CPU hosts each have their own key for a program, so even a shared folder serves only one.
    if hosts.count() > 1:
        if in_use and (in_use == compiled or jax.default_backend() == "cpu"):
            jax.config.update("jax_compilation_cache_dir", None)
            compilation_cache.reset_cache()
        return
    if compiled and not in_use and not storage.obstacle_to_writing(compiled):
        jax.config.update("jax_compilation_cache_dir", compiled)
        jax.config.update("jax_compilation_cache_max_size", _MOST_COMPILED_BYTES)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)


@functools.cache
def _code_version() -> str:
    versions = [importlib.metadata.version(name) for name in ("mesh-tensorflow", "jax", "jaxlib")]
    return repr([tf.__version__, *versions, source_digest()])
