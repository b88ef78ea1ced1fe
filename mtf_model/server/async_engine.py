"""Drives the engine on a thread of its own, and passes its outputs to the event loop."""

import asyncio
import collections
import contextlib
import queue
import threading
from collections.abc import Callable

from mtf_model.errors import UsageError
from mtf_model.generate.engine import Engine
from mtf_model.generate.outputs import RequestOutput
from mtf_model.server.input_processor import ProcessedRequest, ScoringJob


class OutputCollector:
    """Holds an HTTP request's outputs for the event loop. A slow reader gets only the newest."""

    def __init__(self, processed: ProcessedRequest) -> None:
        self.processed = processed
        self.loop = asyncio.get_running_loop()
        self._unfinished = processed.parts
        self._updates: dict[int, RequestOutput] = {}
        self._error: Exception | None = None
        self._has_updates = asyncio.Event()

    @property
    def is_done(self) -> bool:
        return not self._unfinished

    @property
    def has_failed(self) -> bool:
        return self._error is not None

    def post(self, place: int, update: RequestOutput) -> None:
        self._updates[place] = update
        self._error = self._error or update.error
        self._has_updates.set()

    def fail(self, error: Exception) -> None:
        self._error = self._error or error
        self._has_updates.set()

    async def updates(self) -> dict[int, RequestOutput]:
        """Waits for new outputs, and returns them by their places in the HTTP request."""
        await self._has_updates.wait()
        if self._error:
            raise self._error
        self._has_updates.clear()
        updates, self._updates = self._updates, {}
        self._unfinished -= sum(update.is_final for update in updates.values())
        return updates


class AsyncEngine:
    """Takes requests from the event loop, and steps the engine for as long as any is unfinished.

    It also runs one scoring job between each two steps, since only one thread at a time may build a
    graph. A fault in the engine may have spoiled what all sequences share. So a fault fails every
    request and calls `on_failure`, and no more requests are taken.
    """

    def __init__(self, engine: Engine, on_failure: Callable[[], None]) -> None:
        self.engine = engine
        self.failure: Exception | None = None
        self._on_failure = on_failure
        self._calls: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._owners: dict[int, tuple[OutputCollector, int]] = {}
        self._request_ids: dict[OutputCollector, list[int]] = {}
        self._jobs: collections.deque[tuple[OutputCollector, ScoringJob]] = collections.deque()
        self._thread = threading.Thread(target=self._run, name="engine", daemon=True)
        self._thread.start()

    def submit(self, collector: OutputCollector) -> None:
        self._calls.put(lambda: self._submit(collector))

    def release(self, collector: OutputCollector) -> None:
        """Aborts whatever an HTTP request still has running. Each is released in the end."""
        self._calls.put(lambda: self._release(collector))

    def close(self) -> None:
        self._calls.put(None)
        self._thread.join()

    def _run(self) -> None:
        while True:
            has_work = (self._owners or self._jobs) and not self.failure and self._calls.empty()
            call = self._step if has_work else self._calls.get()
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
        self._jobs.extend((collector, job) for job in collector.processed.jobs)
        try:
            for place, request in enumerate(collector.processed.requests):
                request_ids.append(self.engine.add_request(request))
                self._owners[request_ids[-1]] = (collector, place)
        except UsageError as error:
            _tell(collector, collector.fail, error)

    def _release(self, collector: OutputCollector) -> None:
        self._jobs = collections.deque(pair for pair in self._jobs if pair[0] is not collector)
        for request_id in self._request_ids.pop(collector):
            if self._owners.pop(request_id, None) and not self.failure:
                self.engine.abort_request(request_id)

    def _step(self) -> None:
        if self._jobs:
            self._score(*self._jobs.popleft())
        for update in self.engine.step():
            collector, place = self._owners[update.request_id]
            if update.is_final or update.error:
                del self._owners[update.request_id]
            _tell(collector, collector.post, place, update)

    def _score(self, collector: OutputCollector, job: ScoringJob) -> None:
        try:
            for place, update in job().items():
                _tell(collector, collector.post, place, update)
        except UsageError as error:
            _tell(collector, collector.fail, error)


def _tell(collector: OutputCollector, method: Callable[..., None], *arguments: object) -> None:
    with contextlib.suppress(RuntimeError):  # The loop has closed, after the time to drain.
        collector.loop.call_soon_threadsafe(method, *arguments)
