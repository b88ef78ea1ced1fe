"""Where a command's lines go: to `--output_file`, or else to standard output."""

from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from typing import Any

from mtf_model.cli import streams
from mtf_model.cli.model_flags import import_module, open_model
from mtf_model.inference.resumable import Destination
from mtf_model.system import storage, text


def add_output_file(parser: ArgumentParser, note: str = "") -> None:
    parser.add_argument("--output_file", metavar="FILE", help=f"{note}Default: standard output")


def open_for_output(flags: Namespace, data: list[str], task: Any = None) -> Any:
    """Returns the command's model, once its output is seen to be none of the files it reads."""
    if not flags.output_file:
        streams.require_output()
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
    return flags.output_file or streams.write


def once(writer: Callable[..., None], *arguments: Any) -> None:
    """Writes the results of a run, which may have several hosts, on its chief alone."""
    from mtf_model.runtime import hosts  # It loads JAX, which `--help` does without.

    hosts.broadcast("results", lambda: writer(*arguments))
