"""A server's life: it takes its port, compiles the model, serves until stopped, and drains."""

import contextlib
import ipaddress
import os
import signal
import socket
import threading
from collections.abc import Iterator
from typing import Any, Self

from mtf_model.backends import hosts
from mtf_model.compat.process import settle_for_serving
from mtf_model.compat.quiet import quiet_loggers
from mtf_model.errors import UsageError
from mtf_model.generate import engine
from mtf_model.io.messages import log
from mtf_model.loader.loaded_model import LoadedModel
from mtf_model.loader.workspace import Workspace
from mtf_model.server.options import KEY_VARIABLE, ServerOptions

try:
    from mtf_model.server.app import create_app
    from mtf_model.server.async_engine import AsyncEngine
    from mtf_model.server.connections import HttpServer
    from mtf_model.server.input_processor import InputProcessor
except ModuleNotFoundError as error:
    raise UsageError(f"serve needs {error.name}. Install mtf_model[serve].") from None


class Server:
    """An HTTP server that runs on threads of its own. `MtfModel.serve` returns one.

    As a context manager, it stops at the end of the block.

    Attributes:
        port: The port that it listens on.
        url: The `base_url` for an OpenAI client.
    """

    def __init__(self, workspace: Workspace, step: Any, options: ServerOptions) -> None:
        """Takes the port first, so that a port in use is refused before the model is compiled."""
        self._failure: Exception | None = None
        self._has_stopped = threading.Event()
        with contextlib.ExitStack() as on_failure:
            self._listener = on_failure.enter_context(_listen(options))
            host, self.port = self._listener.getsockname()[:2]
            self.url = f"http://{f'[{host}]' if ':' in host else host}:{self.port}/v1"
            self._load(workspace, step, options)
            on_failure.pop_all()

    def _load(self, workspace: Workspace, step: Any, options: ServerOptions) -> None:
        model, path = workspace.loader.one(step), workspace.directory.path
        if reason := _why_not_served(model):
            raise UsageError(f"This model cannot be served, since {reason}. Use predict.")
        draft = workspace.draft(options.defaults.get("draft"))
        inputs = InputProcessor(model, {**options.defaults, "draft": draft}, options.languages)
        decoder = engine.OnlineEngine(model, options.slots, draft, options.prefix_cache_bytes)
        outputs = ""
        if inputs.default:
            inputs.default.params.announce()
            decoder.warm_up(inputs.default.params.beam_size)
            outputs = f" and outputs of up to {inputs.max_new_tokens:,}"

        name = options.served_model_name or os.path.basename(os.path.abspath(path))
        self._greeting = (
            f"Serving {name!r} at {self.url}, for prompts of up to "
            f"{model.spec.plan.lengths.inputs:,} tokens{outputs}."
        )
        self._engine = AsyncEngine(decoder, on_failure=self._begin_to_drain)
        app = create_app(inputs, self._engine, name, options)
        self._http = HttpServer(app, options.drain_seconds)

    def run(self, background: bool) -> Self:
        """Starts serving, and waits until the server stops unless it is in the `background`."""
        settle_for_serving()
        with contextlib.nullcontext() if background else self._stopping_on_signals():
            log.info(self._greeting)
            # The event loop gets a thread, since a notebook's main thread already runs a loop.
            threading.Thread(target=self._serve, name="server", daemon=True).start()
            if not background:
                self.wait()
        return self

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def stop(self) -> None:
        """Takes no more requests, and then does as `wait` while those in progress are answered."""
        self._begin_to_drain()
        self.wait()

    def wait(self) -> None:
        """Returns once the server has stopped. If a fault stopped the server, this raises it."""
        # With no timeout, a signal that lands on another thread would not wake this one.
        while not self._has_stopped.wait(0.5):
            pass
        if failure := self._engine.failure or self._failure:
            raise failure

    def _serve(self) -> None:
        try:
            with quiet_loggers(), self._listener, contextlib.closing(self._engine):
                self._http.run([self._listener])
        except Exception as error:
            self._failure = error
        finally:
            self._has_stopped.set()

    def _begin_to_drain(self) -> None:
        self._http.should_exit = True

    @contextlib.contextmanager
    def _stopping_on_signals(self) -> Iterator[None]:
        """Makes SIGTERM and Ctrl-C drain the server. A second Ctrl-C stops it without draining."""
        with contextlib.ExitStack() as restoring:
            if threading.current_thread() is threading.main_thread():
                for number in (signal.SIGTERM, signal.SIGINT):
                    previous = signal.signal(number, self._http.handle_exit)
                    restoring.callback(signal.signal, number, previous or signal.SIG_DFL)
            yield


def _listen(options: ServerOptions) -> socket.socket:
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


def _why_not_served(model: LoadedModel) -> str | None:
    if hosts.count() > 1:
        return "it is spread over several hosts, and a server runs on one"
    return engine.why_no_engine(model)
