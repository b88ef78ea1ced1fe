"""The errors that users are meant to read, and the pieces their messages share."""

import difflib
import numbers
from collections.abc import Iterable
from typing import Any


class UsageError(ValueError):
    """A setting, file or directory that cannot be used. The message says what to change."""


class TrainingError(RuntimeError):
    """A run that started well and could not go on. Its saved checkpoints are intact."""


class HostLostError(TrainingError):
    """A run on several hosts that lost one. The process cannot use JAX again, and should exit."""

    def __str__(self) -> str:
        return (
            "Another host of this run has stopped, so this one stops too. Give every host the "
            "same command again, and the run goes on from its last checkpoint."
        )


def suggestion(name: str, known: Iterable[str]) -> str:
    """Returns " Did you mean ...?" if `name` looks like a slip for a known name, else ""."""
    nearest = difflib.get_close_matches(name, list(known), n=1)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""


def whole_number(setting: str, value: Any, minimum: int = 1) -> int:
    """Returns `value` as an int, or raises a UsageError that names the setting."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < minimum:
        raise UsageError(f"{setting}={value!r} must be a whole number, {minimum} or more.")
    return int(value)


def one_of(setting: str, value: Any, known: Iterable[str]) -> str:
    """Returns `value` if it is a known choice, or raises a UsageError that lists them."""
    choices = list(known)
    if value not in choices:
        raise UsageError(
            f"{setting}={value!r} is unknown. Use one of: {', '.join(choices)}."
            + suggestion(str(value), choices)
        )
    return str(value)
