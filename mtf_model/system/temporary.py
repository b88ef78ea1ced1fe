"""Temporary files, whose errors name the folder that they are in."""

import contextlib
import tempfile
from collections.abc import Iterable
from typing import IO

from mtf_model.errors import UsageError


def temporary_copy(chunks: Iterable[bytes], purpose: str, named: bool = False) -> IO[bytes]:
    """Returns a file of the chunks, which lasts until it is closed. `purpose` is for messages."""
    try:
        with contextlib.ExitStack() as on_failure:
            make = tempfile.NamedTemporaryFile if named else tempfile.TemporaryFile
            file: IO[bytes] = on_failure.enter_context(make())
            for chunk in chunks:
                file.write(chunk)
            file.flush()
            on_failure.pop_all()
            return file
    except OSError as error:
        folder = f" {tempfile.tempdir}" if tempfile.tempdir else ""
        raise UsageError(
            f"The temporary folder{folder} cannot hold a copy of {purpose}: {error.strerror}. Make "
            "room there, or set TMPDIR to another folder."
        ) from None
