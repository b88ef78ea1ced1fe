"""The files that paths and globs name."""

import dataclasses
import os
from collections.abc import Sequence
from typing import Any

from mtf_model.data.files.in_memory import is_in_memory
from mtf_model.errors import UsageError
from mtf_model.io import storage
from mtf_model.io.text import no_such_file

# A path or a glob; or a tuple of two, parallel files of inputs and of targets; or a list of these.
Files = storage.PathLike | Sequence["Files"]


@dataclasses.dataclass(frozen=True)
class Parallel:
    """Two text files with one example across each pair of lines."""

    inputs: str
    targets: str


def list_files(files: Any) -> list[str | Parallel]:
    """Expands globs, and refuses a path that names no file. Data in memory has none."""
    return [] if is_in_memory(files) else _expanded(files)


def paths_in(files: Any) -> list[str]:
    """Returns the path of every file that `read_examples` would open."""
    sources = list_files(files)
    return [p for s in sources for p in ((s,) if isinstance(s, str) else (s.inputs, s.targets))]


def _expanded(files: Any) -> list[str | Parallel]:
    if isinstance(files, tuple) and len(files) == 2:
        inputs, targets = map(_expanded, files)
        if len(inputs) != len(targets):
            raise UsageError(f"The parallel files {files} must match as many files on each side.")
        return [Parallel(str(a), str(b)) for a, b in zip(inputs, targets, strict=True)]
    if isinstance(files, list | tuple):
        return [path for item in files for path in _expanded(item)]
    if not isinstance(files, str | os.PathLike):
        raise UsageError(
            f"{files!r} is not a file. Give a path, a glob or a list of them; or data in memory, "
            "such as a list of pairs or of dicts."
        )
    path = storage.as_path(files)
    if path == "-" or storage.exists(path):
        return [path]
    if matches := storage.glob(path):
        return list(matches)
    sides = path.split(",")
    if len(sides) == 2 and any(map(storage.glob, sides)):
        return _expanded(tuple(sides))
    raise no_such_file(path)
