"""The threads and hosts that prepare one run's input."""

import collections
import concurrent.futures
import threading
from collections.abc import Callable, Iterator
from typing import TypeVar

_Item = TypeVar("_Item")
# Sends this host's message to all, and returns every host's, in order.
Channel = Callable[[bytes], list[bytes]]


class DismissedError(Exception):
    """Ends background work whose result nobody is waiting for any more."""


class Crew:
    """The crew of a run on one host. A subclass has several."""

    index = 0
    count = 1

    def __init__(self) -> None:
        self._dismissed = threading.Event()
        self._threads: list[concurrent.futures.ThreadPoolExecutor] = []

    def each(self, topic: str, value: _Item) -> list[_Item]:
        """Returns every host's small value. Only the thread that started the run may call this."""
        return [value]

    def channel(self, name: str) -> Channel:
        """Returns a new channel. Every host must ask for the channels of one name in one order."""
        return lambda message: [message]

    def thread(self) -> concurrent.futures.Executor:
        """Returns a thread that does its work in order, until `close`."""
        self.check()
        self._threads.append(concurrent.futures.ThreadPoolExecutor(1, "input"))
        return self._threads[-1]

    def ahead(self, items: Iterator[_Item], count: int) -> Iterator[_Item]:
        """Yields endless items, which another thread makes up to `count` ahead."""
        thread = self.thread()
        coming = collections.deque(thread.submit(next, items) for _ in range(count))
        while True:
            item = coming.popleft().result()
            coming.append(thread.submit(next, items))
            yield item

    def check(self) -> None:
        """Long work calls this now and then."""
        if self._dismissed.is_set():
            raise DismissedError

    def close(self) -> None:
        """Stops the threads, and waits for them."""
        self._dismissed.set()
        # A thread that is stopping may still add another, which the loop then reaches.
        for thread in self._threads:
            thread.shutdown(cancel_futures=True)
