"""The one check that no command or method writes over a file that it reads."""

import os
import stat
import sys
from collections.abc import Hashable, Iterable

from mtf_model.errors import UsageError
from mtf_model.system import storage


def refuse(setting: str, outputs: Iterable[str], inputs: Iterable[str]) -> None:
    """Raises if an output is an input, by whatever path or link either is named.

    Args:
        setting: The argument or flag that chose the outputs.
        outputs: The files that would be written.
        inputs: The files that are read, with "-" for standard input. They are gone through only if
            an output exists already.
    """
    existing = {identity: path for path in outputs if (identity := _identity(path))}
    for source in inputs if existing else ():
        if output := existing.get(_standard_input() if source == "-" else _identity(source)):
            name = "on standard input" if source == "-" else source
            raise UsageError(
                f"{setting} would have {output} written, which is the input {name}. Choose another "
                f"{setting}, or move that file."
            )


def _standard_input() -> Hashable:
    try:
        return _identity(sys.stdin.fileno())
    except OSError:  # A notebook's, for one, is no file.
        return None


def _identity(file: str | int) -> Hashable:
    """Returns what is equal for two names of one file, or None if writing it would lose nothing."""
    if isinstance(file, str) and not storage.is_local(file):
        return os.path.normpath(file)
    try:
        status = os.stat(file)
    except (OSError, ValueError):
        return None
    return (status.st_dev, status.st_ino) if stat.S_ISREG(status.st_mode) else None
