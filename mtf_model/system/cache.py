"""The folder in which work is kept for the next run. It may be deleted at any time.

`MTF_MODEL_CACHE` names it, or is "off".
"""

import contextlib
import dataclasses
import functools
import hashlib
import os
import pathlib
import shutil
import time
import uuid
from typing import IO, Any, cast

from mtf_model.system import storage

# Checkpoints may need the same disk, so one entry takes no more than this share of its free space.
_MOST_OF_FREE_SPACE = 0.25
# A file's times can be this coarse, so they may not show a second change that soon after another.
_SECONDS_TO_SETTLE = 3


def folder() -> pathlib.Path | None:
    chosen = os.environ.get("MTF_MODEL_CACHE")
    if chosen == "off":
        return None
    return pathlib.Path(
        chosen or f"{os.environ.get('XDG_CACHE_HOME', '~/.cache')}/mtf_model"
    ).expanduser()


@functools.cache
def source_digest() -> str:
    """Returns a hash of this package's code, for keys that any change to it should outdate."""
    digest = hashlib.sha256()
    for source in sorted(pathlib.Path(__file__).parents[1].rglob("*.py")):
        digest.update(source.read_bytes())
    return digest.hexdigest()


def file_digest(path: str) -> str:
    """Returns a hash of a file's bytes. A process reads a local file again only if it changes."""
    status = os.stat(path) if storage.is_local(path) else None
    if status is None or time.time() - status.st_ctime < _SECONDS_TO_SETTLE:
        return _file_digest(path)
    times = (status.st_mtime_ns, status.st_ctime_ns)
    return _remembered_digest(path, status.st_dev, status.st_ino, status.st_size, *times)


def _file_digest(path: str) -> str:
    with storage.open_binary(path) as file:
        return hashlib.file_digest(cast(Any, file), "sha256").hexdigest()


@functools.lru_cache(maxsize=2**14)
def _remembered_digest(path: str, *_status: int) -> str:
    return _file_digest(path)


@dataclasses.dataclass(frozen=True)
class FileCache:
    """A subfolder of files by key. Those that were used longest ago make way for new ones.

    Processes need no lock: a file appears whole, by renaming, and stays readable once it is open.
    A power cut can still damage one, so its reader must check it.
    """

    name: str
    most_bytes: int
    most_files: int

    def open(self, key: str) -> IO[bytes] | None:
        """Returns the file that is kept under a key, if there is one."""
        root = folder()
        if root is None:
            return None
        with contextlib.suppress(OSError):  # A read-only cache is still worth reading.
            os.utime(root / self.name / key)
        try:
            return open(root / self.name / key, "rb")
        except OSError:
            return None

    def keep(self, key: str, file: IO[bytes]) -> str | None:
        """Copies a file in, unless the cache is off. If that fails, it returns the reason."""
        root = folder()
        if root is None:
            return None
        path, size = root / self.name / key, os.fstat(file.fileno()).st_size
        if size > self.most_bytes:
            return f"it is over the cache's limit of {self.most_bytes / 2**30:g} GiB"
        partial = path.with_name(f"{key}.{uuid.uuid4().hex[:8]}{storage.TEMPORARY_SUFFIX}")
        try:
            # The files hold users' data, so they are for their owner alone.
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._make_room(path.parent, size)
            if size > _MOST_OF_FREE_SPACE * shutil.disk_usage(path.parent).free:
                return f"the disk of {root} is nearly full"
            with open(partial, "wb") as copy:
                file.seek(0)
                shutil.copyfileobj(file, copy)
            partial.replace(path)
        except OSError as error:
            return f"{root} cannot be written ({error.strerror})"
        finally:
            with contextlib.suppress(OSError):
                partial.unlink()
        return None

    def _make_room(self, directory: pathlib.Path, size: int) -> None:
        """Removes old files, among them any part that a killed process left."""
        found = []
        for path in directory.iterdir():
            with contextlib.suppress(FileNotFoundError):  # Another process may be doing the same.
                status = path.stat()
                found.append((status.st_mtime_ns, status.st_size, path))
        for count, (_, other_size, path) in enumerate(sorted(found, reverse=True), 2):
            size += other_size
            if size > self.most_bytes or count > self.most_files:
                path.unlink(missing_ok=True)
