"""Files that grow while a process runs, on a disk or on a store that cannot append."""

import contextlib
import fcntl
import math
import os
import shutil
import tempfile
import time
from collections.abc import Callable
from typing import IO

from mtf_model.errors import UsageError
from mtf_model.io import storage

# An object store cannot append, so the whole file is uploaded. A large one is uploaded less often.
_SECONDS_BETWEEN_UPLOADS, _MAX_SHARE_OF_TIME = 30.0, 0.05
# Each flush uploads a rolling file whole, so past this size the next file is begun.
_MAX_BYTES = 2**17
# Cloud Storage takes one write a second to an object.
_SECONDS_BETWEEN_WRITES = 1.5


class GrowingFile:
    """An appendable file. A local one is flushed at each append, and a remote one soon after.

    Attributes:
        file: The open file, or the local copy of a remote one.
    """

    def __init__(self, path: str, keeps_contents: bool = False) -> None:
        self._path, self._is_local = path, storage.is_local(path)
        self._next_upload = time.monotonic() + _SECONDS_BETWEEN_UPLOADS
        self.file: IO[bytes]
        if self._is_local:
            storage.make_directory(os.path.dirname(path))
            self.file = open(path, "ab+" if keeps_contents else "wb")  # noqa: SIM115
            return
        self.file = tempfile.NamedTemporaryFile("ab+")  # noqa: SIM115
        if keeps_contents and storage.exists(path):
            with storage.open_binary(path) as earlier:
                shutil.copyfileobj(earlier, self.file)

    def try_to_lock(self) -> bool:
        """Returns False if another writer has locked the file. Some file systems have no locks."""
        try:
            fcntl.flock(self.file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            return not isinstance(error, BlockingIOError)
        return True

    def append(self, text: str) -> None:
        try:
            # Half of a surrogate pair has no UTF-8, so it is written as the escape that it came as.
            self.file.write(text.encode(errors="backslashreplace"))
            self.file.flush()
        except BrokenPipeError:
            raise
        except OSError as error:
            raise UsageError(
                f"{self._path} cannot be written: {error.strerror}. Make room, or choose another "
                "path."
            ) from None
        if not self._is_local and (began := time.monotonic()) > self._next_upload:
            with contextlib.suppress(OSError):  # The next upload has these rows too.
                storage.upload(self.file.name, self._path)
            pause = max(_SECONDS_BETWEEN_UPLOADS, (time.monotonic() - began) / _MAX_SHARE_OF_TIME)
            self._next_upload = time.monotonic() + pause

    def save(self) -> None:
        """Waits until the file would outlast the loss of this machine's power."""
        if not self._is_local:
            self.file.flush()
            storage.upload(self.file.name, self._path)
        elif os.path.isfile(self._path):
            os.fsync(self.file.fileno())

    def close(self) -> None:
        with contextlib.suppress(OSError):  # Whatever could not be flushed has been reported.
            self.file.close()


class RollingFile:
    """A log in a series of small files, for an object store, which cannot append.

    `path_of` names each file by its number, from 1. Each file begins with `header`.
    """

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
        if not self._number or is_too_soon or len(self._written) > _MAX_BYTES:
            self._number += 1
            self._path, self._written = self._path_of(self._number), self._header
            self._written_at = -math.inf
        storage.write(self._path, self._written + self._pending)
        self._written, self._pending = self._written + self._pending, b""
        self._written_at = time.monotonic()
