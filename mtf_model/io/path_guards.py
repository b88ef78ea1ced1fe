"""Keeps a model's files inside its folder, and keeps every command from writing over its input.

An archive or a repository can hold symbolic links. One is read only if it stays in the folder, and
none is written through. The path of the folder itself is the user's choice, and may have any.
"""

import os
import pathlib
import stat
import sys
from collections.abc import Hashable, Iterable

from mtf_model.errors import UsageError
from mtf_model.io import storage


def to_read(folder: str, name: str) -> str:
    """Returns the path of a file in a folder, or refuses it. The file need not exist."""
    path = os.path.join(folder, name)
    if not is_relative(name):
        raise UsageError(
            f"{folder} names the file {name!r}, which is outside it. A model may name only its own "
            "files. Move that file into the folder, and correct the name."
        )
    if not storage.is_local(path):
        return path
    target = pathlib.Path(os.path.realpath(path))
    if not any(map(target.is_relative_to, _homes_of(folder))):
        raise UsageError(
            f"{path} is a symbolic link to {target}, and a model's files are read only from its "
            "own folder. If you trust that file, copy it in place of the link, as `cp -L` does."
        )
    if os.path.exists(path) and not os.path.isfile(path):
        raise UsageError(f"{path} is not a regular file. Restore it from a copy, or remove it.")
    return path


def link_in(path: str) -> str | None:
    """Says where a path is a symbolic link, or a folder with one anywhere in it."""
    if not storage.is_local(path):
        return None
    if os.path.islink(path):
        return f"{path} is a symbolic link, and none in a model directory is written through"
    if os.path.isdir(path):
        links = (link_in(os.path.join(path, name)) for name in storage.names_in(path))
        return next(filter(None, links), None)
    return None


def refuse_links(path: str, advice: str) -> None:
    """Refuses a file or folder of a model directory that is about to be written."""
    if link := link_in(path):
        raise UsageError(f"{link}. Remove the link, or {advice}.")


def is_relative(name: str) -> bool:
    """Whether a name, joined to a folder's path, can mean only a file in that folder or below."""
    leaves = os.path.isabs(name) or os.pardir in pathlib.PurePath(name).parts
    return name.isprintable() and storage.is_local(name) and not leaves


def is_inside(path: str, folder: str) -> bool:
    """Whether a path, as it is written, is a folder or lies in it."""
    return pathlib.Path(os.path.abspath(path)).is_relative_to(os.path.abspath(folder))


def _homes_of(folder: str) -> list[pathlib.Path]:
    """Returns the places that hold a folder's files.

    In the Hub's cache, `<model>/snapshots/<revision>` is all links to `<model>/blobs`, and those
    may be links to the `blobs` that all models share.
    """
    real = pathlib.Path(os.path.realpath(folder))
    for snapshots in real.parents:
        model = snapshots.parent
        if snapshots.name == "snapshots" and "--" in model.name:
            return [real, model / "blobs", model.parent / "blobs"]
    return [real]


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
    """Returns a key that all names of one file share, or None unless it is an existing file."""
    if isinstance(file, str) and not storage.is_local(file):
        return os.path.normpath(file)
    try:
        status = os.stat(file)
    except (OSError, ValueError):
        return None
    return (status.st_dev, status.st_ino) if stat.S_ISREG(status.st_mode) else None
