"""Files, local or behind any `tf.io.gfile` scheme. Every failure is an `OSError`.

Local paths do not load TensorFlow, so commands that only read a file start at once.
"""

import contextlib
import glob as local_glob
import hashlib
import io
import os
import uuid
from collections.abc import Iterator
from typing import IO, Any

PathLike = str | os.PathLike[str]
TEMPORARY_SUFFIX = ".partial"


def as_path(path: PathLike) -> str:
    return os.path.expanduser(os.fspath(path))


def is_local(path: str) -> bool:
    return "://" not in path


@contextlib.contextmanager
def gfile() -> Iterator[Any]:
    """Yields `tf.io.gfile`, and turns TensorFlow's errors into `OSError`."""
    import tensorflow as tf

    try:
        yield tf.io.gfile
    except tf.errors.NotFoundError as error:
        raise FileNotFoundError(cause_of(error)) from error
    except tf.errors.OpError as error:
        raise OSError(cause_of(error)) from error


def cause_of(error: Any) -> str:
    """Returns a TensorFlow error's message without the names of operations around it."""
    return str(error.message.split("}} ")[-1].split(" [Op:")[0].split("\n\t")[0].strip())


@contextlib.contextmanager
def _file_system(path: str) -> Iterator[Any]:
    """Yields etils' operations for a path. Its `Path` would turn `hdfs://` into a local path."""
    from etils.epath import backend  # Imported late, to keep `mtf-model --help` quick.

    if is_local(path):
        yield backend.os_backend
    else:
        with gfile():
            yield backend.tf_backend


def exists(path: str) -> bool:
    with _file_system(path) as files:
        return bool(files.exists(path))


def is_directory(path: str) -> bool:
    with _file_system(path) as files:
        return bool(files.isdir(path))


def names_in(directory: str) -> list[str]:
    """Returns the sorted names in a directory, if there is one, less backups that end in `~`."""
    if not is_directory(directory):
        return []
    with _file_system(directory) as files:
        return sorted(name.strip("/") for name in files.listdir(directory))


def glob(pattern: str) -> list[str]:
    if is_local(pattern):
        return sorted(local_glob.glob(pattern, recursive=True))
    with gfile() as files:
        return sorted(files.glob(pattern))


def obstacle_to_writing(directory: str) -> str | None:
    """Says why files could not be made in a local directory, which need not exist yet."""
    if not is_local(directory):
        return None
    nearest = os.path.abspath(directory)
    while not os.path.exists(nearest):
        nearest = os.path.dirname(nearest)
    if not os.path.isdir(nearest):
        return f"{nearest} is a file"
    return None if os.access(nearest, os.W_OK | os.X_OK) else f"{nearest} is read-only"


def make_directory(path: str) -> None:
    with _file_system(path) as files:
        files.makedirs(path or ".", exist_ok=True)


def remove(path: str) -> None:
    """Removes a file, if it is there."""
    with contextlib.suppress(FileNotFoundError), _file_system(path) as files:
        files.remove(path)


def rename(source: str, target: str) -> None:
    with _file_system(source) as files:
        files.replace(source, target)


def open_binary(path: str) -> IO[bytes]:
    """Opens a file to read."""
    return open(path, "rb") if is_local(path) else io.BufferedReader(_RemoteFile(path))


def read_bytes(path: str) -> bytes:
    with open_binary(path) as file:
        return file.read()


def write(path: str, content: str | bytes) -> None:
    """Replaces a file, making its directory if need be. A reader sees all of it or none."""
    data = content.encode() if isinstance(content, str) else content
    make_directory(os.path.dirname(path))
    if is_local(path) and (os.path.islink(path) or (exists(path) and not os.path.isfile(path))):
        # Renaming would replace the link or the device, such as /dev/stdout, itself.
        with open(path, "wb") as file:
            file.write(data)
        return
    temporary = f"{path}.{uuid.uuid4().hex[:8]}{TEMPORARY_SUFFIX}"
    try:
        with _file_system(path) as files, files.open(temporary, "wb") as file:
            file.write(data)
        flush_to_disk(temporary)
        rename(temporary, path)
    finally:
        remove(temporary)


def in_memory(content: bytes) -> str:
    """Returns a path, named after the content, at which TensorFlow can read it from memory."""
    path = f"ram://mtf_model/{hashlib.sha256(content).hexdigest()}"
    if not exists(path):
        write(path, content)
    return path


def flush_to_disk(path: str) -> None:
    """Waits until a local file would outlast a power cut."""
    if is_local(path):
        with open(path, "rb+") as file:
            os.fsync(file.fileno())


class _RemoteFile(io.RawIOBase):
    """Gives a `GFile` the interface that `gzip` and `io.TextIOWrapper` need."""

    def __init__(self, path: str) -> None:
        with gfile() as files:
            self._file = files.GFile(path, "rb")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        with gfile():
            data = self._file.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)
