"""Holds back a signal or an error until the run has finished its step and saved it."""

import collections
import contextlib
import signal
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, NoReturn, TypeVar

from mtf_model.backends import hosts

# Hosts confer at whichever of these comes first. A spot TPU has 30 seconds from its notice.
_STEPS_BETWEEN_CONFERRING = 10
_SECONDS_BETWEEN_CONFERRING = 1.0
_SIGNALS = (signal.SIGINT, signal.SIGTERM)
# A terminal that closes sends the first, and cluster schedulers the others. Each is held back only
# where it would end the process.
_OTHER_SIGNALS = (signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)

_Item = TypeVar("_Item")


class Interruption:
    """A signal or error that ends a run early. All hosts agree on one step to stop and save at.

    Attributes:
        signal: The signal that had come to any host when they last conferred.
        has_failed: Whether any host had an error by then.
        is_save_due: Whether any host found at the last poll that it was time for a save.
        errors: This host's errors, in order.
        is_forced: Whether a signal is ending the run at once, with nothing more saved.
    """

    def __init__(self) -> None:
        self._received: int | None = None
        self._next_poll = 0
        self._last_poll: tuple[int, float] | None = None
        self.signal: int | None = None
        self.has_failed = self.is_save_due = False
        self.errors: list[BaseException] = []
        self.is_forced = False

    @property
    def is_due(self) -> bool:
        return self.signal is not None or self.has_failed

    def poll(self, step: int, wants_to_save: bool = False) -> None:
        """Confers: at every step on one host, and on several as often as is cheap."""
        if hosts.count() == 1:
            self._confer(0, wants_to_save)
        elif step >= self._next_poll:
            self._next_poll = step + self._confer(self._steps_to_next_poll(step), wants_to_save)

    def confer(self) -> None:
        """Shares `signal` and `has_failed` among the hosts. All must call this at one step."""
        self._confer(0, wants_to_save=False)

    def _confer(self, steps: int, wants_to_save: bool) -> int:
        """Also returns the fewest steps that any host has given."""
        own = (self._received or 0, bool(self.errors), -steps, wants_to_save)
        number, has_failed, fewest, is_save_due = hosts.all_reduce_max(*own)
        self.is_save_due = bool(is_save_due)
        if number or has_failed:
            self.has_failed = bool(has_failed)
        if number:
            self.signal = self._received or number
        return -fewest

    def _steps_to_next_poll(self, step: int) -> int:
        last, now = self._last_poll, time.monotonic()
        self._last_poll = (step, now)
        if last is None:
            return 1
        steps = int(_SECONDS_BETWEEN_CONFERRING * (step - last[0]) / max(now - last[1], 1e-6))
        # Dispatch is asynchronous, so one interval may look shorter than its steps really were.
        return max(1, min(steps, 2 * (step - last[0]), _STEPS_BETWEEN_CONFERRING))

    @contextlib.contextmanager
    def holding_errors(self) -> Iterator[None]:
        """Adds to `errors` whatever is raised in the context, a call of `sys.exit` included."""
        try:
            yield
        except BaseException as error:
            if self.is_forced:
                raise
            self.errors.append(error)

    def until_an_error(self, batches: Iterator[_Item]) -> Iterator[_Item]:
        """Yields batches, and ends with the error held if one cannot be read.

        One of several hosts reads ahead, so that it can take every step until they next confer.
        """
        margin = _STEPS_BETWEEN_CONFERRING if hosts.count() > 1 else 0
        ahead: collections.deque[_Item] = collections.deque()
        while True:
            count = len(ahead)
            with self.holding_errors(), contextlib.suppress(StopIteration):
                ahead.append(next(batches))
            if len(ahead) == count:
                break
            if len(ahead) > margin:
                yield ahead.popleft()
        yield from ahead

    @contextlib.contextmanager
    def deferred(self, has_begun: Callable[[], bool]) -> Iterator[None]:
        """Holds back the first signal until the context ends, if there is any work to lose."""

        def note(number: int, _: Any) -> None:
            # A terminal and its shell each send SIGHUP, so only the usual two count as a second.
            if (self._received is not None and number in _SIGNALS) or not has_begun():
                self.is_forced = True
                _stop(number)
            self._received = self._received or number

        fatal = [number for number in _OTHER_SIGNALS if signal.getsignal(number) == signal.SIG_DFL]
        # Python lets only the main thread handle signals.
        is_main = threading.current_thread() is threading.main_thread()
        previous = {
            number: signal.signal(number, note) for number in (*_SIGNALS, *fatal) if is_main
        }
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler or signal.SIG_DFL)
        if pending := self.signal or self._received:
            _stop(pending)


def _stop(number: int) -> NoReturn:
    raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)
