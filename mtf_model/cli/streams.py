"""The standard streams, any of which may be closed, full, or a pipe that its reader has left."""

import io
import os
import sys
from collections.abc import Iterable

from mtf_model.errors import UsageError


def prepare() -> None:
    """Makes standard output UTF-8, and points a closed stream at the null device.

    Otherwise the next file to be opened would take that stream's number, and get its text.
    """
    for descriptor, name in enumerate(("stdin", "stdout", "stderr")):
        if getattr(sys, name) is None:
            _discard(descriptor)
    if sys.stderr is None:
        sys.stderr = open(os.devnull, "w")  # noqa: SIM115
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")


def require_output() -> None:
    """Refuses, before the work, a command whose results would have nowhere to go."""
    if sys.stdout is None:
        raise UsageError(
            "Standard output is closed, and this command writes its results there. Redirect it to "
            "a file."
        )


def write_lines(lines: Iterable[object]) -> None:
    write(f"{line}\n" for line in lines)


def write(texts: Iterable[str]) -> None:
    """Writes to standard output, unless it is closed. Only a broken pipe is raised as it is."""
    if sys.stdout is None:
        return
    try:
        sys.stdout.writelines(texts)
        sys.stdout.flush()
    except OSError as error:
        _discard(sys.stdout.fileno())  # Python would try the same text again as it exits.
        if isinstance(error, BrokenPipeError):
            raise
        raise OSError(
            f"Standard output cannot be written: {error.strerror}. Redirect it elsewhere."
        ) from None


def _discard(descriptor: int) -> None:
    null = os.open(os.devnull, os.O_RDWR)
    if null != descriptor:
        os.dup2(null, descriptor)
        os.close(null)
