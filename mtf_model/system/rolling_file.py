"""A log for a store that cannot append: a series of files, of which only the last still changes."""

import math
import time
from collections.abc import Callable

from mtf_model.system import storage

# No write repeats more than this much of what has been written.
_MOST_BYTES = 2**17
# Cloud Storage takes one write a second to an object.
_SECONDS_BETWEEN_WRITES = 1.5


class RollingFile:
    """`path_of` names each file by its number, from 1, and each begins with `header`."""

    def __init__(self, path_of: Callable[[int], str], header: bytes = b"") -> None:
        self._path_of, self._header = path_of, header
        self._number, self._path = 0, ""
        self._written = self._pending = b""
        self._written_at = -math.inf

    def append(self, content: bytes) -> None:
        self._pending += content

    def flush(self) -> None:
        """Writes what has been appended. If that fails, it is kept for the next call."""
        if not self._pending:
            return
        is_too_soon = time.monotonic() < self._written_at + _SECONDS_BETWEEN_WRITES
        if not self._number or is_too_soon or len(self._written) > _MOST_BYTES:
            self._number += 1
            self._path, self._written = self._path_of(self._number), self._header
            self._written_at = -math.inf
        storage.write(self._path, self._written + self._pending)
        self._written, self._pending = self._written + self._pending, b""
        self._written_at = time.monotonic()
