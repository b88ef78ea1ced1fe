"""Lets Ctrl-C and SIGTERM end a run at the end of a step, once it is saved."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from mtf_model.runtime import hosts

_STEPS_BETWEEN_CONFERRING = 10
_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class Interruption:
    def __init__(self) -> None:
        self._received: int | None = None
        self.signal: int | None = None

    def poll(self, step: int) -> None:
        """Sets `signal` if one has come to any host. Hosts confer only every few steps."""
        is_due = hosts.count() == 1 or step % _STEPS_BETWEEN_CONFERRING == 0
        if is_due and hosts.any_of(self._received is not None):
            self.signal = self._received or signal.SIGTERM

    @contextlib.contextmanager
    def deferred(self, has_begun: Callable[[], bool]) -> Iterator[None]:
        """Holds back the first signal until the context ends, if there is any work to lose."""

        def note(number: int, _: Any) -> None:
            if self._received is not None or not has_begun():
                _stop(number)
            self._received = number

        # Python lets only the main thread handle signals.
        is_main = threading.current_thread() is threading.main_thread()
        previous = {number: signal.signal(number, note) for number in _SIGNALS if is_main}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler or signal.SIG_DFL)
        if pending := self.signal or self._received:
            _stop(pending)


def _stop(number: int) -> NoReturn:
    raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)
