"""Handles one accepted request: queues its work, sends the response, and frees its slots."""

import asyncio
import time
from collections.abc import AsyncIterator

from fastapi import HTTPException, Response
from fastapi.responses import JSONResponse, StreamingResponse
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from mtf_model.errors import UsageError
from mtf_model.io import json_files
from mtf_model.server.async_engine import AsyncEngine, OutputCollector
from mtf_model.server.metrics import Metrics
from mtf_model.server.responses import CompletionResponse, Json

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


class RequestQueue:
    """Counts the sequences that are running or waiting. Only the event loop uses it."""

    def __init__(self, engine: AsyncEngine, metrics: Metrics, capacity: int) -> None:
        self.engine, self.metrics, self._capacity = engine, metrics, capacity
        self.sequences = 0

    def check_capacity(self, sequences: int) -> None:
        if sequences > self._capacity:
            raise UsageError(
                f"The request has {sequences} sequences, and max_queue={self._capacity}. Split it."
            )
        if self.sequences + sequences > self._capacity:
            raise HTTPException(
                429,
                f"The queue is full, at max_queue={self._capacity} sequences. Try again soon.",
                {"Retry-After": "1"},
            )


class RequestHandler(Response):
    """A response that does its work as it is sent, and stops it if the client leaves."""

    def __init__(
        self,
        queue: RequestQueue,
        builder: CompletionResponse,
        reports_usage_last: bool,
        start: float,
    ) -> None:
        super().__init__()
        self._queue, self._builder, self._start = queue, builder, start
        self._reports_usage_last = reports_usage_last

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        queue, processed = self._queue, self._builder.processed
        queue.check_capacity(processed.sequences)
        collector = OutputCollector(processed)
        queue.sequences += processed.sequences
        queue.engine.submit(collector)
        watching = asyncio.create_task(self._watch(receive, collector))
        try:
            response = await self._respond(collector)
            await response(scope, receive, send)
        finally:
            watching.cancel()
            queue.engine.release(collector)
            queue.sequences -= processed.sequences
            queue.metrics.prompt_tokens.inc(processed.prompt_tokens)
            queue.metrics.new_tokens.inc(self._builder.new_tokens)

    async def _watch(self, receive: Receive, collector: OutputCollector) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        if not collector.is_done and not collector.has_failed:
            self._queue.metrics.abandoned.inc()
            collector.fail(ClientDisconnect())

    async def _respond(self, collector: OutputCollector) -> Response:
        """Waits for even a stream's first output, so that an early error has its own status."""
        chunks = self._builder.add(await collector.updates())
        if self._builder.processed.processor.streams:
            self._queue.metrics.first_token_seconds.observe(time.perf_counter() - self._start)
            events = self._events(collector, chunks)
            return StreamingResponse(
                events, 200, {"Cache-Control": "no-cache"}, "text/event-stream"
            )
        while not collector.is_done:
            self._builder.add(await collector.updates())
        return Response(json_files.dumps(self._builder.whole()), media_type="application/json")

    async def _events(self, collector: OutputCollector, chunks: list[Json]) -> AsyncIterator[str]:
        try:
            while not collector.is_done:
                yield _as_events(chunks)
                chunks = self._builder.add(await collector.updates())
        except Exception as error:  # The status has been sent, so the error is an event.
            yield _as_events([status_and_body(error)[1]])
            return
        if self._reports_usage_last:
            chunks.append(self._builder.usage_chunk())
        yield f"{_as_events(chunks)}data: [DONE]\n\n"


def _as_events(chunks: list[Json]) -> str:
    return "".join(f"data: {json_files.dumps(chunk)}\n\n" for chunk in chunks)
