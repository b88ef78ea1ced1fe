"""Keeps a second trainer out of a model directory, with plain files and no locks.

A trainer writes a file that names its process, and rewrites it as a heartbeat. It has the
directory if no other such file belongs to a live trainer.
"""

import contextlib
import json
import os
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from typing import Any

import psutil

from mtf_model.errors import UsageError
from mtf_model.io import storage

_PREFIX, _SUFFIX = "trainer-", ".lease"
_SECONDS_BETWEEN_BEATS = 15
_SECONDS_UNTIL_DEAD = 90
_OF_A_DAMAGED_FILE = (ValueError, KeyError, TypeError, OverflowError, RecursionError)


@contextlib.contextmanager
def holding(directory: str) -> Iterator[None]:
    """Holds the directory for the length of the context."""
    path = os.path.join(directory, f"{_PREFIX}{uuid.uuid4().hex[:12]}{_SUFFIX}")
    existed = storage.exists(directory)
    me = {"host": socket.gethostname(), "pid": os.getpid(), "born": psutil.Process().create_time()}
    released = threading.Event()

    def write() -> None:
        storage.write(path, json.dumps({**me, "heartbeat": time.time()}))

    def beat() -> None:
        while not released.wait(_SECONDS_BETWEEN_BEATS):
            with contextlib.suppress(OSError):  # A full disk is for the next save to report.
                write()

    heart = threading.Thread(target=beat, daemon=True)
    try:
        write()
    except OSError as error:
        raise UsageError(
            f"model_dir={directory!r} cannot be written: {error}. Make room, or choose another."
        ) from None
    heart.start()
    try:
        for dead in refuse_if_held(directory, besides=path):
            storage.remove(dead)
        yield
    finally:
        released.set()
        heart.join()
        storage.remove(path)
        if not existed and storage.is_local(directory):
            with contextlib.suppress(OSError):
                os.rmdir(directory)  # Only if the run ended before it wrote anything.


def refuse_if_held(directory: str, besides: str | None = None) -> list[str]:
    """Raises if a live trainer has the directory. Returns the files of dead ones."""
    names = [
        n for n in storage.names_in(directory) if n.startswith(_PREFIX) and n.endswith(_SUFFIX)
    ]
    others = [path for name in names if (path := os.path.join(directory, name)) != besides]
    for path in others:
        try:
            holder = json.loads(storage.read_bytes(path))
            is_alive = _is_alive(holder)
        except (FileNotFoundError, IsADirectoryError, psutil.NoSuchProcess, *_OF_A_DAMAGED_FILE):
            continue
        except OSError as error:
            raise UsageError(
                f"{path} cannot be read, so another trainer may be using {directory}: {error}. "
                "Try again, or delete that file if you know that none is."
            ) from None
        if is_alive:
            raise UsageError(
                f"Another trainer is using {directory}: process {holder['pid']} on "
                f"{holder['host']}. Stop it, or choose another model_dir. If it was on another "
                f"machine and has died, its claim lapses after {_SECONDS_UNTIL_DEAD} seconds."
            )
    return others


def _is_alive(holder: dict[str, Any]) -> bool:
    if holder["host"] != socket.gethostname():
        return bool(time.time() - holder["heartbeat"] < _SECONDS_UNTIL_DEAD)
    process = psutil.Process(holder["pid"])
    # Process ids are reused, so the time of birth must match too.
    is_same = abs(process.create_time() - holder["born"]) < 2
    return bool(is_same and process.status() != psutil.STATUS_ZOMBIE)
