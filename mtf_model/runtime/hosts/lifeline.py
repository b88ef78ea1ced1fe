"""Exits this host with a message when another host of its run has died.

A collective does not always fail when its peer dies. It may hang, until JAX aborts the process with
a native stack trace. So each host keeps an idle TCP connection to the chief. The kernel breaks
it when a process dies or its machine stops answering.
"""

import contextlib
import itertools
import os
import secrets
import socket
import sys
import threading
import time
from typing import NoReturn

from mtf_model.errors import HostLostError

_SECONDS_TO_CONNECT = 10
# The chief gets this long to finish a save and to stop by itself. JAX aborts it after 30.
_SECONDS_OF_GRACE = 5
_KEEPALIVE = {"TCP_KEEPIDLE": 4, "TCP_KEEPINTVL": 2, "TCP_KEEPCNT": 4}
_SECONDS_TO_NOTICE = 15  # Those probes take 12 to give up on a silent machine.
_FAREWELL = b"."

_connections: list[socket.socket] = []
_broken = threading.Event()


def listen(interface: str, others: int) -> tuple[int, str]:
    """Starts accepting the other hosts on the chief, at one address or with "" at all.

    Returns:
        The port, and the password that tells a host from a port scanner or a health check.
    """
    if interface in ("", "::") and socket.has_dualstack_ipv6():
        server = socket.create_server(("", 0), family=socket.AF_INET6, dualstack_ipv6=True)
    else:
        family, *_ = socket.getaddrinfo(interface or "0.0.0.0", 0, type=socket.SOCK_STREAM)[0]
        server = socket.create_server((interface, 0), family=family)
    server.listen(max(others, socket.SOMAXCONN))
    password = secrets.token_hex(16)

    def is_a_host(connection: socket.socket) -> bool:
        connection.settimeout(_SECONDS_TO_CONNECT)
        with contextlib.suppress(OSError):
            if connection.recv(len(password), socket.MSG_WAITALL) == password.encode():
                return True
        connection.close()
        return False

    def accept() -> None:
        with server:
            callers = iter(lambda: server.accept()[0], None)
            for connection in itertools.islice(filter(is_a_host, callers), others):
                _watch(connection, _SECONDS_OF_GRACE)

    port = int(server.getsockname()[1])
    threading.Thread(target=accept, daemon=True).start()
    return port, password


def connect(address: str, port: int, password: str) -> None:
    """Connects to the chief and watches it. Behind a firewall, only JAX's heartbeat does."""
    with contextlib.suppress(OSError):
        connection = socket.create_connection((address, port), _SECONDS_TO_CONNECT)
        connection.sendall(password.encode())
        _watch(connection, grace=0)


def _watch(connection: socket.socket, grace: float) -> None:
    connection.settimeout(None)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option in filter(vars(socket).__contains__, _KEEPALIVE):
        connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, option), _KEEPALIVE[option])

    def wait() -> None:
        with contextlib.suppress(OSError):
            if connection.recv(1) == _FAREWELL:
                return
        _broken.set()
        time.sleep(grace)
        _exit()

    _connections.append(connection)
    threading.Thread(target=wait, daemon=True).start()


def is_broken() -> bool:
    return _broken.is_set()


def has_lost_a_host() -> bool:
    """Waits for as long as it can take to tell whether another host has died."""
    return _broken.wait(_SECONDS_TO_NOTICE)


def say_farewell() -> None:
    """Tells the other ends that this process is exiting as it should."""
    for connection in _connections:
        with contextlib.suppress(OSError):
            connection.sendall(_FAREWELL)


def _exit() -> NoReturn:
    # The main thread may be stuck in a collective, where no exception can reach it.
    sys.stderr.write(f"mtf-model: error: {HostLostError()}\n")
    sys.stderr.flush()
    os._exit(1)
