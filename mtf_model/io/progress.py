"""Progress on standard error: a bar in a terminal or notebook, and an occasional line in a log."""

import contextlib
import logging
import threading
import time
from collections.abc import Iterator
from typing import Self

from tqdm import tqdm

from mtf_model.io.messages import is_watched, log

_SECONDS_BETWEEN_LINES = 15.0
# Work that is over sooner than this shows nothing, unless it has figures to report.
_SECONDS_UNSEEN = 2.0
_BAR = "{desc} {n}/{total} |{bar}| {elapsed}{postfix}"
_COUNT = "{desc} {n} {elapsed}{postfix}"


@contextlib.contextmanager
def waiting(activity: str) -> Iterator[None]:
    """Logs what the user is waiting for, if the block takes long enough to notice."""
    timer = threading.Timer(_SECONDS_UNSEEN, log.info, [f"{activity}."])
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


class Progress:
    """Counts from `start` to `total`, if known. The time left ignores the slow first unit."""

    def __init__(self, activity: str, total: int | None, unit: str, start: int = 0) -> None:
        self._activity, self._total, self._unit = activity, total, unit
        self._first: tuple[float, int] | None = None
        self._last_line = time.monotonic()
        self._is_live = is_watched()
        self._bar = tqdm(
            desc=activity,
            total=total,
            initial=start,
            disable=not (self._is_live and log.isEnabledFor(logging.INFO)),
            delay=_SECONDS_UNSEEN,
            dynamic_ncols=True,
            leave=False,
            # A bar inside another would take a line of its own, with codes that notebooks print.
            position=0,
            bar_format=_COUNT if total is None else _BAR,
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.close()

    def update(self, done: int, figures: str = "") -> None:
        now, is_first = time.monotonic(), self._first is None
        self._first = since, done_then = self._first or (now, done)
        details = [figures] if figures else []
        if self._total is not None and done > done_then:
            left = (now - since) / (done - done_then) * (self._total - done)
            details.append(f"{tqdm.format_interval(left)} left")
        self._bar.set_postfix_str(", ".join(details), refresh=False)
        self._bar.update(done - self._bar.n)

        is_due = now - self._last_line > _SECONDS_BETWEEN_LINES and done != self._total
        if (figures and done == self._total) or (
            not self._is_live and (is_due or (figures and is_first))
        ):
            self._last_line = now
            count = done if self._total is None else f"{done}/{self._total}"
            log.info(", ".join([f"{self._activity} {self._unit} {count}", *details]))
