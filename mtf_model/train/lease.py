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

from mtf_model.backends import hosts
from mtf_model.checkpoint.directory import ModelDirectory
from mtf_model.errors import UsageError
from mtf_model.io import storage
from mtf_model.train.start import Start, require_shared

_PREFIX, _SUFFIX = "trainer-", ".lease"
_SECONDS_BETWEEN_BEATS = 15
_SECONDS_UNTIL_DEAD = 90
_PARSE_ERRORS = (ValueError, KeyError, TypeError, OverflowError, RecursionError)


@contextlib.contextmanager
def claiming(directory: ModelDirectory, start: Start) -> Iterator[None]:
    """Holds the directory's lease on process 0, and clears what the last run left unfinished."""
    hosts.barrier("main")  # Every host has now read what it needs of the directory.
    with contextlib.ExitStack() as held:

        def take() -> None:
            held.enter_context(_holding(directory.path))
            expected = {start.step, *start.damaged} if start.is_resumed else {None}
            if directory.latest_step() not in expected:
                raise UsageError(f"Another trainer has just saved to {directory.path}. Run again.")
            directory.tidy(start.step if start.is_resumed else -1, start.damaged)

        hosts.broadcast("start", take)
        if hosts.count() > 1 and not start.is_resumed:
            _check_shared(directory)
        yield
    hosts.barrier("main")


def _check_shared(directory: ModelDirectory) -> None:
    """Refuses, before any step, a directory in which the hosts' shards would never meet."""

    def leave_a_file() -> str:
        name = f"trainer-{uuid.uuid4().hex[:12]}{storage.TEMPORARY_SUFFIX}"
        storage.write(directory.file(name), "")
        return name

    path = directory.file(hosts.broadcast("start", leave_a_file))
    try:
        hosts.all_gather("start", lambda: require_shared(directory, path))
    finally:
        if hosts.is_process_0():
            storage.remove(path)


@contextlib.contextmanager
def _holding(directory: str) -> Iterator[None]:
    """Writes this process's lease file, and renews it until the context ends."""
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
        except (FileNotFoundError, IsADirectoryError, psutil.NoSuchProcess, *_PARSE_ERRORS):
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
    # Process ids are reused, so the start time must match too.
    is_same = abs(process.create_time() - holder["born"]) < 2
    return bool(is_same and process.status() != psutil.STATUS_ZOMBIE)
