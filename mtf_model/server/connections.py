"""Ends the connections that stall, and those that outlast a drain."""

import asyncio
import socket
import time
from typing import Any

import uvicorn
from fastapi import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from uvicorn.protocols.http.auto import AutoHTTPProtocol

from mtf_model.server import options
from mtf_model.server.errors import error_response, status_and_body
from mtf_model.server.responses import as_events

# After a drain, clients have this long to read their errors.
_SECONDS_FOR_ERRORS = 1.0
_HttpProtocol: Any = AutoHTTPProtocol


class HttpServer(uvicorn.Server):
    """uvicorn's server, whose own timeout would cut streams and answer 500 in plain text."""

    def __init__(self, app: ASGIApp, drain_seconds: float) -> None:
        self._requests, self._drain_seconds = _Interruptible(app), drain_seconds
        config = uvicorn.Config(
            self._requests,
            http=_DroppingStalledReaders,
            lifespan="off",
            ws="none",
            log_config=None,  # uvicorn's own would close every log handler in the process.
        )
        super().__init__(config)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        draining = asyncio.create_task(super().shutdown(sockets))
        deadline = time.monotonic() + self._drain_seconds
        while not (draining.done() or self.force_exit) and time.monotonic() < deadline:
            await asyncio.wait([draining], timeout=0.05)
        self._requests.interrupt()
        await asyncio.wait([draining, *self.server_state.tasks], timeout=_SECONDS_FOR_ERRORS)
        for connection in list(self.server_state.connections):
            connection.transport.abort()
        await asyncio.wait([draining, *self.server_state.tasks])
        draining.result()


class _Interruptible:
    """Middleware that can end all requests in progress, with 503 or with an error event."""

    def __init__(self, app: ASGIApp) -> None:
        self._app, self._timeouts = app, set[asyncio.Timeout]()

    def interrupt(self) -> None:
        for timeout in self._timeouts:
            timeout.reschedule(0)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        last: Message = {}

        async def noting_progress(message: Message) -> None:
            nonlocal last
            await send(message)
            last = message

        try:
            async with asyncio.timeout(None) as timeout:
                self._timeouts.add(timeout)
                await self._app(scope, receive, noting_progress)
        except TimeoutError:
            if not timeout.expired():
                raise
            error = HTTPException(503, "The server has stopped. Send the request again.")
            if not last:
                await error_response(error)(scope, receive, send)
            elif last.get("more_body"):
                event = as_events([status_and_body(error)[1]]).encode()
                await send({"type": "http.response.body", "body": event})
        finally:
            self._timeouts.discard(timeout)


class _DroppingStalledReaders(_HttpProtocol):  # type: ignore[misc]
    """Drops a connection whose client has read nothing of a full buffer for `STALL_SECONDS`."""

    _timer: asyncio.TimerHandle | None = None

    def pause_writing(self) -> None:
        super().pause_writing()
        self._watch()

    def resume_writing(self) -> None:
        self._stop_watching()
        super().resume_writing()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_watching()
        super().connection_lost(exc)

    def _watch(self, unread_before: int | None = None) -> None:
        if (unread := self.transport.get_write_buffer_size()) == unread_before:
            self.transport.abort()
        else:
            loop = asyncio.get_running_loop()
            self._timer = loop.call_later(options.STALL_SECONDS, self._watch, unread)

    def _stop_watching(self) -> None:
        if self._timer:
            self._timer.cancel()
