"""Has JAX replace an entry of its compilation cache that it cannot read.

JAX writes an entry in place, so a kill or a full disk can cut it short, and it never writes over
one that exists. Every later run would then warn and compile again.
"""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

from jax._src import compilation_cache, lru_cache

from mtf_model.compat.replacing import replaced

_LOCK = threading.RLock()


@contextlib.contextmanager
def replacing_damaged_entries() -> Iterator[None]:
    def read_or_remove(key: str, options: Any, backend: Any, *others: Any) -> Any:
        try:
            return read(key, options, backend, *others)
        except Exception:  # Its decompressor and each of its back ends have errors of their own.
            cache = compilation_cache._get_cache(backend)
            if not isinstance(cache, lru_cache.LRUCache):
                raise
            (cache.path / f"{key}{lru_cache._CACHE_SUFFIX}").unlink(missing_ok=True)
            return None, None

    with _LOCK:
        read = compilation_cache.get_executable_and_time
        with replaced(compilation_cache, "get_executable_and_time", read_or_remove):
            yield
