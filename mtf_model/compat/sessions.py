"""Reaches a session that is closing after an error, when Estimator calls none of its hooks."""

from collections.abc import Callable
from typing import Any


def before_closing(session: Any, action: Callable[[], None]) -> None:
    """Has the first call of a `tf.Session`'s `close` do `action` while it can still be run."""

    def close() -> None:
        del session.close
        try:
            action()
        finally:
            session.close()

    session.close = close
