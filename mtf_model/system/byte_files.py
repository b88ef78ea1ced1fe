"""A user's file as bytes: local or remote, gzipped or not, or a pipe."""

import contextlib
import gzip
import os
import sys
import zlib
from collections.abc import Callable, Hashable, Iterator
from typing import IO

from mtf_model.errors import UsageError, suggestion
from mtf_model.system import storage
from mtf_model.system.temporary import temporary_copy

_CHUNK = 2**20
# An unnamed pipe can be read only once, so its copy is kept for as long as the process runs.
_copies_of_pipes: dict[Hashable, IO[bytes]] = {}


class ByteFile:
    """A file that can be read any number of times. The path "-" is standard input.

    Attributes:
        start: Its first 4,096 bytes.
    """

    def __init__(self, path: storage.PathLike) -> None:
        self.path = storage.as_path(path)
        self._open_raw = _opener(self.path)
        self._is_gzipped = False
        with self.open() as file:
            self._is_gzipped = file.read(2) == b"\x1f\x8b"
        with self.open() as file:
            self.start = file.read(4096)

    @contextlib.contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        try:
            with self._open_raw() as file:
                yield gzip.GzipFile(fileobj=file) if self._is_gzipped else file  # type: ignore[misc]
        except (OSError, EOFError, zlib.error) as error:
            cause = getattr(error, "strerror", None) or error
            raise UsageError(f"{self.path} cannot be read: {cause}. Check the file.") from None

    @contextlib.contextmanager
    def open_seekable(self) -> Iterator[IO[bytes]]:
        """Yields the file, or a local copy of one that can be read only from start to end."""
        with self.open() as file:
            if file.seekable() and not self._is_gzipped:
                yield file
            else:
                with temporary_copy(chunks_of(file), self.path) as copy:
                    copy.seek(0)
                    yield copy


def chunks_of(file: IO[bytes]) -> Iterator[bytes]:
    return iter(lambda: file.read(_CHUNK), b"")


def no_such_file(path: str) -> UsageError:
    folder, name = os.path.split(path)
    nearest = suggestion(name, storage.names_in(folder or "."))
    return UsageError(f"There is no file {path!r}.{nearest or ' Check the path.'}")


def _opener(path: str) -> Callable[[], IO[bytes]]:
    if path == "-":
        if sys.stdin is None:
            raise UsageError(
                "The file '-' is standard input, which is closed. Name a file instead."
            )
        copy = _copy_of(sys.stdin.buffer, "standard input", sys.stdin)
    elif not storage.exists(path):
        raise no_such_file(path)
    elif storage.is_directory(path):
        raise UsageError(f"{path!r} is a folder. Name a file in it.")
    elif not storage.is_local(path) or os.path.isfile(path):
        return lambda: storage.open_binary(path)
    else:
        with open(path, "rb") as pipe:
            is_unnamed = path.startswith(("/dev/fd/", "/dev/stdin", "/proc/"))
            copy = _copy_of(pipe, path, os.fstat(pipe.fileno()).st_ino if is_unnamed else None)
    return lambda: open(copy.name, "rb")


def _copy_of(pipe: IO[bytes], name: str, identity: Hashable) -> IO[bytes]:
    """Returns a temporary file of a pipe's bytes, which is the same file for the same identity."""
    copy = _copies_of_pipes.get(identity) or temporary_copy(chunks_of(pipe), name, named=True)
    return copy if identity is None else _copies_of_pipes.setdefault(identity, copy)
