"""Handles one accepted request: queues its work, sends the response, and frees its slots."""

import asyncio
import time
from collections.abc import AsyncIterator

from fastapi import HTTPException, Response
from fastapi.responses import StreamingResponse
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from mtf_model.errors import UsageError
from mtf_model.io import json_files
from mtf_model.server.async_engine import AsyncEngine, OutputCollector
from mtf_model.server.errors import FieldError, status_and_body
from mtf_model.server.metrics import Metrics
from mtf_model.server.protocol import Body
from mtf_model.server.responses import Json, ResponseBuilder, as_events

# Formatting outputs gives way to other requests at least this often.
_SECONDS_OF_FORMATTING = 0.005


class RequestQueue:
    """Counts the sequences that are running or waiting. Only the event loop uses it.

    A sequence leaves the count when it finishes, whether or not its client has read it.
    """

    def __init__(self, engine: AsyncEngine, metrics: Metrics, capacity: int) -> None:
        self.engine, self.metrics, self._capacity = engine, metrics, capacity
        self.collectors = set[OutputCollector]()

    def check_capacity(self, sequences: int) -> None:
        if sequences > self._capacity:
            raise FieldError(
                None,
                f"The request has {sequences} sequences, and max_queue={self._capacity}. Split it.",
                "request_too_large",
            )
        if sum(each.sequences for each in self.collectors) + sequences > self._capacity:
            raise HTTPException(
                429,
                f"The queue is full, at max_queue={self._capacity} sequences. Try again soon.",
                {"Retry-After": "1"},
            )


class RequestHandler(Response):
    """A response that does its work as it is sent, and stops it if the client leaves."""

    def __init__(
        self, queue: RequestQueue, body: Body, builder: ResponseBuilder, start: float
    ) -> None:
        super().__init__()
        self._queue, self._request, self._builder, self._start = queue, body, builder, start

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        queue, processed = self._queue, self._builder.processed
        collector = OutputCollector(processed)
        queue.check_capacity(collector.sequences)
        queue.collectors.add(collector)
        watching = asyncio.create_task(self._watch(receive, collector))
        try:
            response = await self._respond(collector)
            await response(scope, receive, send)
        except UsageError as error:
            raise self._request.in_its_terms(error) from None
        finally:
            watching.cancel()
            queue.engine.release(collector)
            queue.collectors.remove(collector)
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
        engine, builder = self._queue.engine, self._builder
        builder.results = await engine.run_jobs(collector)
        engine.submit(collector)
        if builder.streams:
            chunks = await self._next_chunks(collector)
            self._queue.metrics.first_token_seconds.observe(time.perf_counter() - self._start)
            events = self._events(collector, chunks)
            return StreamingResponse(
                events, 200, {"Cache-Control": "no-cache"}, "text/event-stream"
            )
        while not collector.is_done:
            await self._next_chunks(collector)
        return Response(json_files.dumps(builder.whole()), media_type="application/json")

    async def _next_chunks(self, collector: OutputCollector) -> list[Json]:
        """Waits for outputs, and formats as many of them as other requests can wait for."""
        await collector.wait()
        chunks, deadline = [], time.perf_counter() + _SECONDS_OF_FORMATTING
        for place, update in collector.take():
            chunks += self._builder.add({place: update})
            if time.perf_counter() > deadline:
                await asyncio.sleep(0)
                break
        return chunks

    async def _events(self, collector: OutputCollector, chunks: list[Json]) -> AsyncIterator[str]:
        try:
            while not collector.is_done:
                yield as_events(chunks)
                chunks = await self._next_chunks(collector)
        except Exception as error:  # The status has been sent, so the error is an event.
            shown = self._request.in_its_terms(error) if isinstance(error, UsageError) else error
            yield as_events([status_and_body(shown)[1]])
            return
        yield f"{as_events([*chunks, *self._builder.last_chunks()])}data: [DONE]\n\n"
