"""The one thread that drives the engine, and the tickets by which requests follow their work."""

import asyncio
import collections
import contextlib
import queue
import threading
from collections.abc import Callable

from mtf_model.errors import UsageError
from mtf_model.generate.engine import Engine, Update
from mtf_model.server.orders import Order, ScoringJob


class Ticket:
    """An order's progress, for the event loop. A slow reader gets only the newest updates."""

    def __init__(self, order: Order) -> None:
        self.order = order
        self.loop = asyncio.get_running_loop()
        self._unfinished = order.parts
        self._news: dict[int, Update] = {}
        self._error: Exception | None = None
        self._has_news = asyncio.Event()

    @property
    def is_done(self) -> bool:
        return not self._unfinished

    @property
    def has_failed(self) -> bool:
        return self._error is not None

    def post(self, place: int, update: Update) -> None:
        self._news[place] = update
        self._error = self._error or update.error
        self._has_news.set()

    def fail(self, error: Exception) -> None:
        self._error = self._error or error
        self._has_news.set()

    async def news(self) -> dict[int, Update]:
        """Waits for updates, and returns them by their requests' places."""
        await self._has_news.wait()
        if self._error:
            raise self._error
        self._has_news.clear()
        news, self._news = self._news, {}
        self._unfinished -= sum(update.is_final for update in news.values())
        return news


class Worker:
    """Takes tickets from the event loop, and steps the engine while it has any.

    It also runs the jobs that score, one between each two steps, since only one thread at a time
    may build a graph. A fault in the engine may have spoiled what all sequences share. So it fails
    them all and calls `on_failure`, and the worker takes no more.
    """

    def __init__(self, engine: Engine, on_failure: Callable[[], None]) -> None:
        self.engine = engine
        self.failure: Exception | None = None
        self._on_failure = on_failure
        self._calls: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._owners: dict[int, tuple[Ticket, int]] = {}
        self._numbers: dict[Ticket, list[int]] = {}
        self._jobs: collections.deque[tuple[Ticket, ScoringJob]] = collections.deque()
        self._thread = threading.Thread(target=self._run, name="engine", daemon=True)
        self._thread.start()

    def submit(self, ticket: Ticket) -> None:
        self._calls.put(lambda: self._submit(ticket))

    def release(self, ticket: Ticket) -> None:
        """Frees the slots that a ticket still has. Every ticket is released in the end."""
        self._calls.put(lambda: self._release(ticket))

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
                for ticket in self._numbers:
                    _tell(ticket, ticket.fail, error)
                self._on_failure()

    def _submit(self, ticket: Ticket) -> None:
        numbers = self._numbers[ticket] = []
        if self.failure:
            raise self.failure
        self._jobs.extend((ticket, job) for job in ticket.order.jobs)
        try:
            for place, request in enumerate(ticket.order.requests):
                numbers.append(self.engine.submit(request))
                self._owners[numbers[-1]] = (ticket, place)
        except UsageError as error:
            _tell(ticket, ticket.fail, error)

    def _release(self, ticket: Ticket) -> None:
        self._jobs = collections.deque(pair for pair in self._jobs if pair[0] is not ticket)
        for number in self._numbers.pop(ticket):
            if self._owners.pop(number, None) and not self.failure:
                self.engine.cancel(number)

    def _step(self) -> None:
        if self._jobs:
            self._score(*self._jobs.popleft())
        for update in self.engine.step():
            ticket, place = self._owners[update.ticket]
            if update.is_final or update.error:
                del self._owners[update.ticket]
            _tell(ticket, ticket.post, place, update)

    def _score(self, ticket: Ticket, job: ScoringJob) -> None:
        try:
            for place, update in job().items():
                _tell(ticket, ticket.post, place, update)
        except UsageError as error:
            _tell(ticket, ticket.fail, error)


def _tell(ticket: Ticket, method: Callable[..., None], *arguments: object) -> None:
    with contextlib.suppress(RuntimeError):  # The loop has closed, after the time to drain.
        ticket.loop.call_soon_threadsafe(method, *arguments)
