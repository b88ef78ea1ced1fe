"""Exits this host with a message when another host of its run has died.

A collective does not always fail when its peer dies. It may hang, until JAX aborts the process with
a native stack trace. So each host keeps an idle TCP connection to the first host. The kernel breaks
it when a process dies or its machine stops answering.
"""

import atexit
import contextlib
import os
import socket
import sys
import threading
import time
from typing import NoReturn

from mtf_model.errors import HostLostError

_SECONDS_TO_CONNECT = 10
# The first host gets this long to finish a save and to stop by itself. JAX aborts it after 30.
_SECONDS_OF_GRACE = 5
_KEEPALIVE = {"TCP_KEEPIDLE": 4, "TCP_KEEPINTVL": 2, "TCP_KEEPCNT": 4}
_FAREWELL = b"."


def listen(address: str, others: int) -> int:
    """Starts accepting the other hosts' connections on the first host, and returns the port."""
    family, *_ = socket.getaddrinfo(address, 0, type=socket.SOCK_STREAM)[0]
    server = socket.create_server((address, 0), family=family)

    def accept() -> None:
        with server:
            for _ in range(others):
                _watch(server.accept()[0], _SECONDS_OF_GRACE)

    port = int(server.getsockname()[1])
    threading.Thread(target=accept, daemon=True).start()
    return port


def connect(address: str, port: int) -> None:
    """Connects to the first host and watches it. Behind a firewall, only JAX's heartbeat does."""
    with contextlib.suppress(OSError):
        _watch(socket.create_connection((address, port), _SECONDS_TO_CONNECT), grace=0)


def _watch(connection: socket.socket, grace: float) -> None:
    connection.settimeout(None)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option in filter(vars(socket).__contains__, _KEEPALIVE):
        connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, option), _KEEPALIVE[option])

    def wait() -> None:
        with contextlib.suppress(OSError):
            if connection.recv(1) == _FAREWELL:
                return
        time.sleep(grace)
        _exit()

    def say_farewell() -> None:
        with contextlib.suppress(OSError):
            connection.sendall(_FAREWELL)

    atexit.register(say_farewell)
    threading.Thread(target=wait, daemon=True).start()


def _exit() -> NoReturn:
    # The main thread may be stuck in a collective, where no exception can reach it.
    sys.stderr.write(f"mtf-model: error: {HostLostError()}\n")
    sys.stderr.flush()
    os._exit(1)
