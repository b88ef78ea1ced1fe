"""Writes a command's lines to `--output_file`, or to streams that may be closed or full."""

import io
import os
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterable
from typing import Any

from mtf_model.cli.model_flags import import_module, open_model
from mtf_model.errors import UsageError
from mtf_model.generate.resumable import Destination
from mtf_model.io import storage, text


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


def add_output_file(parser: ArgumentParser, note: str = "") -> None:
    parser.add_argument("--output_file", metavar="FILE", help=f"{note}Default: standard output")


def open_for_output(flags: Namespace, data: list[str], task: Any = None) -> Any:
    """Returns the command's model, after checking that its output is none of its input files."""
    if not flags.output_file:
        require_output()
        return open_model(flags)
    flags.output_file = storage.as_path(flags.output_file)
    text.check_writable(flags.output_file)
    model = open_model(flags)
    modules = [getattr(import_module(name), "__file__", None) for name in flags.module_import]
    files = [*data, *filter(None, modules)]
    split = getattr(flags, "split", None) or "validation"
    model._workspace.guard.check(
        "--output_file", [flags.output_file], files, task=task, split=split
    )
    return model


def destination(flags: Namespace) -> Destination:
    """Returns the path of --output_file, or else a function that prints texts."""
    return flags.output_file or write


def once(writer: Callable[..., None], *arguments: Any) -> None:
    """Calls a function that writes results, on process 0 alone if the run has several hosts."""
    from mtf_model.backends import hosts  # It loads JAX, which `--help` does without.

    hosts.broadcast("results", lambda: writer(*arguments))
