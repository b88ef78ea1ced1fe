"""Ends a host's process in such a way that no other waits for it in vain.

As it exits, JAX waits five minutes for the other hosts to exit too. They will not if they are
waiting for this one.
"""

import contextlib
import os
import sys
import time

import jax

from mtf_model.compat import jax_cluster
from mtf_model.runtime.hosts import roles

_FOLDER = "mtf_model/gone"
_SECONDS_TO_FOLLOW = 10

_lone_status: int | None = None


def stop_alone(status: int | None) -> None:
    """Notes that this host has broken off work that the others may still be in. None takes it back.

    If they have not followed it soon after its exit, it ends abruptly with this status. That
    breaks its lifelines, which reach a host even inside a collective.
    """
    global _lone_status
    _lone_status = status


def hosts_gone() -> int:
    """Counts the hosts whose processes are exiting."""
    return len(jax_cluster.store().key_value_dir_get(_FOLDER))


def leave() -> None:
    """Tells the others that this process is exiting."""
    if roles.count() == 1:  # The user's code has shut the cluster down.
        return
    with contextlib.suppress(jax.errors.JaxRuntimeError):
        jax_cluster.store().key_value_set(f"{_FOLDER}/{roles.index()}", "gone")
        deadline = time.monotonic() + _SECONDS_TO_FOLLOW
        while _lone_status is not None and time.monotonic() < deadline:
            if hosts_gone() == roles.count():
                return
            time.sleep(0.1)
    if _lone_status is not None:
        for stream in filter(None, (sys.stdout, sys.stderr)):
            with contextlib.suppress(OSError):
                stream.flush()
        os._exit(_lone_status)
