"""The one channel between a run's hosts: an all-gather of bytes through a key-value store.

No device takes part, so a background thread can use a group while training steps are in flight.

A process that fails sends its error in place of its next message. The others, which are waiting for
that message, raise the error too, so all of them stop at the same call.
"""

import collections
import contextlib
import itertools
import json
from collections.abc import Callable, Iterator, Mapping
from typing import Protocol, TypeVar

from mtf_model.errors import TrainingError, UsageError

# A message's first byte is its error's place in this tuple, or `_SUCCESS`. The last kind also
# stands for every error that is not listed.
_KINDS_OF_ERROR = (UsageError, OSError, TrainingError)
_SUCCESS = len(_KINDS_OF_ERROR)

_Value = TypeVar("_Value")


class Store(Protocol):
    """A key-value store that all the processes can reach. Keys are paths, with "/" in them."""

    def set(self, key: str, value: bytes) -> None: ...

    def poll(self, key: str) -> bool:
        """Waits a fraction of a second for a key, and returns whether the key has been set."""

    def read_folder(self, folder: str) -> Mapping[str, bytes]:
        """Returns every key under a folder, with its value."""

    def delete_folder(self, folder: str) -> None: ...


class ProcessGroup:
    """A run's processes, one for each host. With no arguments, it is this process alone.

    Every process must make the same calls on a group in the same order, from one thread at a time.
    Threads that communicate independently of each other each need a `new_group`.

    Attributes:
        index: This process's number, from 0.
        count: The number of processes.
    """

    def __init__(
        self,
        index: int = 0,
        count: int = 1,
        store: Store | None = None,
        name: str = "",
        check_cancelled: Callable[[], None] = lambda: None,
    ) -> None:
        self.index, self.count = index, count
        self._store, self._name, self._check_cancelled = store, name, check_cancelled
        self._calls = itertools.count()
        self._groups: dict[str, Iterator[int]] = collections.defaultdict(itertools.count)
        self._has_failed = False

    def new_group(
        self, name: str, check_cancelled: Callable[[], None] = lambda: None
    ) -> "ProcessGroup":
        """Returns a group of the same processes, with its own sequence of calls.

        Args:
            name: Every process must create the groups of one name in the same order.
            check_cancelled: Called while the group waits. It raises an error to end the wait.
        """
        unique = f"{self._name}/groups/{name}/{next(self._groups[name])}"
        return ProcessGroup(self.index, self.count, self._store, unique, check_cancelled)

    def all_gather(self, message: bytes) -> list[bytes]:
        """Returns every process's message, in order, or raises an error that one has reported."""
        self._has_failed = True
        received = self._send_and_receive(bytes([_SUCCESS]) + message)
        for index, theirs in enumerate(received):
            if theirs[0] != _SUCCESS:
                raise _KINDS_OF_ERROR[theirs[0]](f"On host {index}: {theirs[1:].decode()}")
        self._has_failed = False
        return [theirs[1:] for theirs in received]

    def all_gather_results(self, topic: str, function: Callable[[], _Value]) -> list[_Value]:
        """Calls a function on every process, and returns all the results, which travel as JSON.

        If the function raises on any process, this raises on all. It also raises if the processes
        give different topics, which shows that their programs have taken different paths.
        """
        if self.count == 1:
            return [function()]
        try:
            message = json.dumps([topic, function()]).encode()
        except Exception as error:
            self._report(error)
            raise
        topics, results = zip(*map(json.loads, self.all_gather(message)), strict=True)
        for index, theirs in enumerate(topics):
            if theirs != topics[0]:
                raise UsageError(
                    f"Host {index} has come to {theirs!r}, and host 0 to {topics[0]!r}. Make the "
                    "same calls on every host, with the same inputs."
                )
        return list(results)

    @contextlib.contextmanager
    def reporting_failure(self) -> Iterator[None]:
        """Reports an error in the context to the processes that are waiting in `all_gather`."""
        try:
            yield
        except Exception as error:
            self._check_cancelled()
            if not self._has_failed:  # Every process already has an error from `all_gather`.
                self._report(error)
            raise

    def _report(self, error: Exception) -> None:
        matches = (n for n, kind in enumerate(_KINDS_OF_ERROR) if isinstance(error, kind))
        text = (str(error) or repr(error)).encode(errors="replace")
        self._send_and_receive(bytes([next(matches, len(_KINDS_OF_ERROR) - 1)]) + text)

    def _send_and_receive(self, message: bytes) -> list[bytes]:
        """Process 0 waits for the others, and they for it, so requests grow linearly with hosts."""
        store, number = self._store, next(self._calls)
        if store is None:
            return [message]
        folder = f"{self._name}/calls/{number}"
        store.set(f"{folder}/messages/{self.index}", message)
        # The keys that are polled are tiny, since a large value might not arrive within one poll.
        if self.index == 0:
            for index in range(1, self.count):
                self._wait_for(store, f"{folder}/ready/{index}")
            # Every process has read the previous call's messages, since it has sent this call's.
            store.delete_folder(f"{self._name}/calls/{number - 1}")
        store.set(f"{folder}/ready/{self.index}", b"1")
        if self.index != 0:
            self._wait_for(store, f"{folder}/ready/0")
        messages = store.read_folder(f"{folder}/messages")
        return [messages[f"{folder}/messages/{index}"] for index in range(self.count)]

    def _wait_for(self, store: Store, key: str) -> None:
        while not store.poll(key):
            self._check_cancelled()
