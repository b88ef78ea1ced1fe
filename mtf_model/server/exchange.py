"""Sees one accepted request through: queues its work, sends the reply, and frees its slots."""

import asyncio
import time
from collections.abc import AsyncIterator

from fastapi import HTTPException, Response
from fastapi.responses import JSONResponse, StreamingResponse
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from mtf_model.errors import UsageError
from mtf_model.io import json_files
from mtf_model.server.metrics import Metrics
from mtf_model.server.replies import Json, Reply
from mtf_model.server.worker import Ticket, Worker

_KINDS = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error"}
# nginx's status for a client that has left. Only the metrics see it.
_CLIENT_LEFT = 499


def status_and_body(error: Exception) -> tuple[int, Json]:
    """Returns an error as OpenAI gives one. The cause of a fault stays in the server's log."""
    if isinstance(error, UsageError):
        status, message = 400, str(error)
    elif isinstance(error, ClientDisconnect):
        status, message = _CLIENT_LEFT, "The client has left."
    else:
        status = getattr(error, "status_code", 500)
        message = getattr(error, "detail", "The server failed. Its log has the cause.")
    kind = _KINDS.get(status, "invalid_request_error")
    message = message.encode(errors="replace").decode()
    return status, {"error": {"message": message, "type": kind, "param": None, "code": None}}


def error_response(error: Exception) -> Response:
    status, body = status_and_body(error)
    return JSONResponse(body, status, getattr(error, "headers", None))


class Queue:
    """Counts the sequences that are running or waiting. Only the event loop uses it."""

    def __init__(self, worker: Worker, metrics: Metrics, most: int) -> None:
        self.worker, self.metrics, self._most = worker, metrics, most
        self.sequences = 0

    def check_room(self, sequences: int) -> None:
        if sequences > self._most:
            raise UsageError(
                f"The request has {sequences} sequences, and max_queue={self._most}. Split it."
            )
        if self.sequences + sequences > self._most:
            raise HTTPException(
                429,
                f"The queue is full, at max_queue={self._most} sequences. Try again soon.",
                {"Retry-After": "1"},
            )


class Exchange(Response):
    """A response that does its work as it is sent, and stops it if the client leaves."""

    def __init__(self, queue: Queue, reply: Reply, reports_usage_last: bool, start: float) -> None:
        super().__init__()
        self._queue, self._reply, self._start = queue, reply, start
        self._reports_usage_last = reports_usage_last

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        queue, order = self._queue, self._reply.order
        queue.check_room(order.sequences)
        ticket = Ticket(order)
        queue.sequences += order.sequences
        queue.worker.submit(ticket)
        watching = asyncio.create_task(self._watch(receive, ticket))
        try:
            response = await self._respond(ticket)
            await response(scope, receive, send)
        finally:
            watching.cancel()
            queue.worker.release(ticket)
            queue.sequences -= order.sequences
            queue.metrics.prompt_tokens.inc(order.prompt_tokens)
            queue.metrics.new_tokens.inc(self._reply.new_tokens)

    async def _watch(self, receive: Receive, ticket: Ticket) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        if not ticket.is_done and not ticket.has_failed:
            self._queue.metrics.abandoned.inc()
            ticket.fail(ClientDisconnect())

    async def _respond(self, ticket: Ticket) -> Response:
        """Waits for the first news even of a stream, so that an early error has its own status."""
        chunks = self._reply.take(await ticket.news())
        if self._reply.order.recipe.streams:
            self._queue.metrics.first_token_seconds.observe(time.perf_counter() - self._start)
            events = self._events(ticket, chunks)
            return StreamingResponse(
                events, 200, {"Cache-Control": "no-cache"}, "text/event-stream"
            )
        while not ticket.is_done:
            self._reply.take(await ticket.news())
        return Response(json_files.dumps(self._reply.whole()), media_type="application/json")

    async def _events(self, ticket: Ticket, chunks: list[Json]) -> AsyncIterator[str]:
        try:
            while not ticket.is_done:
                yield _as_events(chunks)
                chunks = self._reply.take(await ticket.news())
        except Exception as error:  # The status has been sent, so the error is an event.
            yield _as_events([status_and_body(error)[1]])
            return
        if self._reports_usage_last:
            chunks.append(self._reply.usage_chunk())
        yield f"{_as_events(chunks)}data: [DONE]\n\n"


def _as_events(chunks: list[Json]) -> str:
    return "".join(f"data: {json_files.dumps(chunk)}\n\n" for chunk in chunks)
