"""A server's life: it takes its port, compiles, serves until a signal, and drains."""

import ipaddress
import os
import socket
from typing import Any

import uvicorn

from mtf_model.backends import hosts
from mtf_model.compat.process import settle_for_serving
from mtf_model.compat.quiet import quiet_loggers
from mtf_model.errors import UsageError
from mtf_model.generate import engine
from mtf_model.io.messages import log
from mtf_model.loader.loaded_model import LoadedModel
from mtf_model.loader.workspace import Workspace
from mtf_model.server.app import create_app
from mtf_model.server.options import KEY_VARIABLE, ServerOptions
from mtf_model.server.orders import OrderTaker
from mtf_model.server.worker import Worker


def take_port(options: ServerOptions) -> socket.socket:
    """Returns a listening socket. Clients that come before the model is compiled wait on it."""
    family = socket.AF_INET6 if ":" in options.host else socket.AF_INET
    try:
        listener = socket.create_server((options.host, options.port), family=family, backlog=2048)
    except (OSError, UnicodeError, TypeError) as error:
        raise UsageError(
            f"host={options.host!r} with port={options.port} cannot be listened on: "
            f"{getattr(error, 'strerror', error)}. Choose another, or port 0 for any that is free."
        ) from None
    # asyncio does this only for sockets that it makes. Without it, a short reply waits 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if not options.api_key and not ipaddress.ip_address(listener.getsockname()[0]).is_loopback:
        log.warning(f"Anyone who reaches {options.host} can use the model. Set {KEY_VARIABLE}.")
    return listener


class Server:
    """A model that has been loaded and compiled, and is ready to `run`."""

    @quiet_loggers()
    def __init__(self, workspace: Workspace, step: Any, options: ServerOptions) -> None:
        model, path = workspace.loader.one(step), workspace.directory.path
        if reason := _obstacle(model):
            raise UsageError(f"This model cannot be served, since {reason}. Use predict.")
        draft = workspace.draft(options.draft)
        taker = OrderTaker(model, {**options.defaults, "draft": draft})
        taker.usual.decoding.announce()
        self.engine = engine.engine_for(model, options.slots, draft)
        self.engine.warm_up(taker.usual.decoding.beam_size)
        self._worker = Worker(self.engine, on_failure=self.stop)
        self._name = options.served_model_name or os.path.basename(os.path.abspath(path))
        self._limits = model.spec.plan.lengths.inputs, taker.most_new_tokens
        app = create_app(taker, self._worker, self._name, options)
        # uvicorn's type for the timeout is int, and it passes any number to asyncio.
        drain: Any = options.drain_seconds
        config = uvicorn.Config(
            app, lifespan="off", ws="none", log_level="warning", timeout_graceful_shutdown=drain
        )
        self._http = uvicorn.Server(config)

    @quiet_loggers()
    def run(self, listener: socket.socket) -> None:
        """Returns after `stop`, once the requests in progress have been answered."""
        settle_for_serving()
        host, port = listener.getsockname()[:2]
        log.info(
            f"Serving {self._name!r} at http://{f'[{host}]' if ':' in host else host}:{port}/v1, "
            f"for prompts of up to {self._limits[0]:,} tokens and outputs of up to "
            f"{self._limits[1]:,}."
        )
        try:
            self._http.run([listener])
        finally:
            self._worker.close()
        if self._worker.failure:
            raise self._worker.failure

    def stop(self) -> None:
        self._http.should_exit = True


def _obstacle(model: LoadedModel) -> str | None:
    if hosts.count() > 1:
        return "it is spread over several hosts, and a server runs on one"
    return engine.why_no_engine(model)
