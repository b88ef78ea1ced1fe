"""Lets Ctrl-C and SIGTERM end a run at the end of a step, once it is saved."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class Interruption:
    def __init__(self) -> None:
        self.signal: int | None = None

    @contextlib.contextmanager
    def deferred(self, has_begun: Callable[[], bool]) -> Iterator[None]:
        """Holds back the first signal until the context ends, if there is any work to lose."""

        def note(number: int, _: Any) -> None:
            if self.signal is not None or not has_begun():
                _stop(number)
            self.signal = number

        # Python lets only the main thread handle signals.
        is_main = threading.current_thread() is threading.main_thread()
        previous = {number: signal.signal(number, note) for number in _SIGNALS if is_main}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler or signal.SIG_DFL)
        if self.signal is not None:
            _stop(self.signal)


def _stop(number: int) -> NoReturn:
    raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)
