"""Drives the engine on a thread of its own, and passes its outputs to the event loop."""

import asyncio
import concurrent.futures
import contextlib
import queue
import threading
from collections.abc import Callable, Iterator
from typing import Any

from mtf_model.compat.process import release_memory
from mtf_model.errors import UsageError
from mtf_model.generate.engine import OnlineEngine
from mtf_model.generate.outputs import RequestOutput
from mtf_model.server.input_processor import ProcessedRequest

# An idle server gives back the memory that its busiest moment took.
_SECONDS_TO_REST = 5


class OutputCollector:
    """Holds an HTTP request's outputs for the event loop. A slow reader gets only the newest.

    Attributes:
        sequences: Its share of the queue: its unfinished sequences, or else its jobs yet to run.
    """

    def __init__(self, processed: ProcessedRequest) -> None:
        self.processed = processed
        self.loop = asyncio.get_running_loop()
        beams = sum(request.params.beam_size for request in processed.requests)
        self.sequences = beams or len(processed.jobs)
        self._unread = len(processed.answers)
        # For each request, the place of its answer and its own place within that.
        self._places = [
            (place, number)
            for place, answer in enumerate(processed.answers)
            for number in range(len(answer.requests))
        ]
        self._updates: dict[int, RequestOutput] = {}
        self._error: Exception | None = None
        self._has_updates = asyncio.Event()

    @property
    def is_done(self) -> bool:
        return not self._unread and not self.sequences

    @property
    def has_failed(self) -> bool:
        return self._error is not None

    def post(self, request: int, update: RequestOutput) -> None:
        """Takes an output of one of the requests, which counts once its answer has grown."""
        place, number = self._places[request]
        answer = self.processed.answers[place]
        self.sequences -= update.is_final * answer.requests[number].params.beam_size
        try:
            grown = answer.add(number, update)
        except Exception as error:  # MBR's utility may be the user's code.
            self.fail(error)
            return
        if grown:
            self._updates[place] = grown
            self._error = self._error or grown.error
            self._has_updates.set()

    def fail(self, error: Exception) -> None:
        self._error = self._error or error
        self._has_updates.set()

    def raise_any_failure(self) -> None:
        if self._error:
            raise self._error

    async def wait(self) -> None:
        """Returns once there is an output to take."""
        while not self._updates and not self._error:
            self._has_updates.clear()
            await self._has_updates.wait()
        self.raise_any_failure()

    def take(self) -> Iterator[tuple[int, RequestOutput]]:
        """Yields new outputs with their places in the HTTP request, the longest unread first."""
        for place in list(self._updates):
            update = self._updates.pop(place)
            self._unread -= update.is_final
            yield place, update


class AsyncEngine:
    """Takes requests from the event loop, and steps the engine for as long as any is unfinished.

    Scoring and embedding are jobs for another thread, so that no step waits for them or for their
    compiles. A fault in the engine may have spoiled what all sequences share. So a fault fails
    every request and calls `on_failure`, and no more requests are taken.
    """

    def __init__(self, engine: OnlineEngine, on_failure: Callable[[], None]) -> None:
        self.engine = engine
        self.failure: Exception | None = None
        self._on_failure = on_failure
        self._calls: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._owners: dict[int, tuple[OutputCollector, int]] = {}
        self._request_ids: dict[OutputCollector, list[int]] = {}
        self._worker = concurrent.futures.ThreadPoolExecutor(1, "jobs")
        self._thread = threading.Thread(target=self._run, name="engine", daemon=True)
        self._thread.start()

    async def run_jobs(self, collector: OutputCollector) -> list[Any]:
        """Returns the joined results of a request's jobs. Requests take turns, a job at a time."""
        results, processed = list[Any](), collector.processed
        for job in processed.jobs:
            collector.raise_any_failure()
            results += await collector.loop.run_in_executor(self._worker, job)
            collector.sequences -= not processed.answers
        return results

    def submit(self, collector: OutputCollector) -> None:
        self._calls.put(lambda: self._submit(collector))

    def release(self, collector: OutputCollector) -> None:
        """Aborts whatever an HTTP request still has running. Each is released in the end."""
        self._calls.put(lambda: self._release(collector))

    def close(self) -> None:
        self._calls.put(None)
        self._thread.join()
        self.engine.close()
        self._worker.shutdown(cancel_futures=True)

    def _run(self) -> None:
        while True:
            has_work = self._owners and not self.failure and self._calls.empty()
            try:
                call = self._step if has_work else self._calls.get(timeout=_SECONDS_TO_REST)
            except queue.Empty:
                call = release_memory
            if call is None:
                return
            try:
                call()
            except Exception as error:
                self.failure = self.failure or error
                for collector in self._request_ids:
                    _tell(collector, collector.fail, error)
                self._on_failure()

    def _submit(self, collector: OutputCollector) -> None:
        request_ids = self._request_ids[collector] = []
        if self.failure:
            raise self.failure
        try:
            for place, request in enumerate(collector.processed.requests):
                request_ids.append(self.engine.add_request(request, collector))
                self._owners[request_ids[-1]] = (collector, place)
        except UsageError as error:
            _tell(collector, collector.fail, error)

    def _release(self, collector: OutputCollector) -> None:
        for request_id in self._request_ids.pop(collector, ()):
            if self._owners.pop(request_id, None) and not self.failure:
                self.engine.abort_request(request_id)

    def _step(self) -> None:
        for update in self.engine.step():
            collector, place = self._owners[update.request_id]
            if update.is_final or update.error:
                del self._owners[update.request_id]
            _tell(collector, collector.post, place, update)


def _tell(collector: OutputCollector, method: Callable[..., None], *arguments: object) -> None:
    with contextlib.suppress(RuntimeError):  # The loop has closed, after the time to drain.
        collector.loop.call_soon_threadsafe(method, *arguments)
