"""The background threads that prefetch a run's input, and the all-gathers between its hosts."""

import collections
import concurrent.futures
import io
import threading
from collections.abc import Iterable, Iterator
from typing import TypeVar

import numpy as np

from mtf_model.parallel.process_group import ProcessGroup

_Item = TypeVar("_Item")


class InputWorkers:
    """Owns a run's input threads, and cancels them when the run ends.

    Args:
        group: The hosts that share the work, as the thread that starts the run knows them. The
            default is this host alone.
    """

    def __init__(self, group: ProcessGroup | None = None) -> None:
        self._group = group or ProcessGroup()
        self.index, self.count = self._group.index, self._group.count
        # Hosts prefetch by different amounts, so one may end the run with more groups than another.
        # Numbering the groups within the run keeps that from confusing the next run.
        self._parent_of_groups = self._group.new_group("input")
        self._is_closed = threading.Event()
        self._threads: list[concurrent.futures.ThreadPoolExecutor] = []

    def all_gather(self, topic: str, value: _Item) -> list[_Item]:
        """All-gathers a small value. Only the thread that started the run may call this."""
        return self._group.all_gather_results(topic, lambda: value)

    def new_group(self, name: str) -> ProcessGroup:
        """Returns a process group for a background thread, which stops waiting at `close`."""
        return self._parent_of_groups.new_group(name, self.check)

    def thread(self) -> concurrent.futures.Executor:
        """Returns a new thread that does its work in order, until `close`."""
        self.check()
        self._threads.append(concurrent.futures.ThreadPoolExecutor(1, "input"))
        return self._threads[-1]

    def prefetch(self, items: Iterator[_Item], count: int) -> Iterator[_Item]:
        """Yields an endless iterator's items, while a thread prefetches up to `count` of them."""
        thread = self.thread()
        coming = collections.deque(thread.submit(next, items) for _ in range(count))
        while True:
            item = coming.popleft().result()
            coming.append(thread.submit(next, items))
            yield item

    def check(self) -> None:
        """Raises `CancelledError` after `close`. Long background work calls this now and then."""
        if self._is_closed.is_set():
            raise concurrent.futures.CancelledError

    def close(self) -> None:
        """Cancels the threads' work, and waits for them to stop."""
        self._is_closed.set()
        # A thread that is stopping may still add another, which the loop then reaches.
        for thread in self._threads:
            thread.shutdown(cancel_futures=True)


class ArrayGroup:
    """A process group whose messages are lists of arrays, in NumPy's file format."""

    def __init__(self, workers: InputWorkers, name: str) -> None:
        self._group = workers.new_group(name)
        self.index, self.count = self._group.index, self._group.count
        self.reporting_failure = self._group.reporting_failure

    def all_gather(self, arrays: Iterable[np.ndarray]) -> list[list[np.ndarray]]:
        """Sends this host's arrays to all, and returns every host's, in order."""
        message = io.BytesIO()
        for array in arrays:
            np.save(message, array)
        return [list(_arrays_in(theirs)) for theirs in self._group.all_gather(message.getvalue())]


def narrowed(ids: np.ndarray) -> np.ndarray:
    """Returns token ids in two bytes each, if they fit."""
    fits = ids.min(initial=0) >= 0 and ids.max(initial=0) < 2**16
    return ids.astype(np.uint16) if fits else ids


def _arrays_in(message: bytes) -> Iterator[np.ndarray]:
    file = io.BytesIO(message)
    while file.tell() < len(message):
        yield np.load(file)
