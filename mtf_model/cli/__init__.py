"""The `mtf-model` command. Results go to standard output, and all else to standard error."""

import importlib
import os
import sys
from collections.abc import Sequence

from mtf_model.cli import legacy_flags, streams
from mtf_model.cli.parser import build_parser
from mtf_model.compat import process, tensorflow_api
from mtf_model.compat.quiet import is_verbose, quiet_native_code
from mtf_model.errors import HostLostError, TrainingError, UsageError

_MISTAKE, _FAILURE, _INTERRUPTED, _PIPE_CLOSED = 2, 1, 130, 141


def main(argv: Sequence[str] | None = None) -> int:
    """Runs one command, and returns the exit status. With no `argv`, the process is its alone."""
    streams.prepare()
    if argv is None:
        quiet_native_code()
        process.take_over()
        tensorflow_api.load_on_demand()
    try:
        _run(list(sys.argv[1:] if argv is None else argv))
    except BrokenPipeError:  # As in `mtf-model data FILE | head`.
        return _PIPE_CLOSED
    except (UsageError, TrainingError, OSError) as error:
        if is_verbose():
            raise
        print(f"mtf-model: error: {error}", file=sys.stderr)
        if isinstance(error, HostLostError):
            sys.stderr.flush()
            os._exit(_FAILURE)  # A normal exit would wait for the lost host to exit too.
        return _MISTAKE if isinstance(error, UsageError) else _FAILURE
    except KeyboardInterrupt:
        return _INTERRUPTED
    return 0


def _run(arguments: list[str]) -> None:
    if (
        arguments
        and arguments[0].startswith("-")
        and arguments[0] not in ("-h", "--help", "--version")
    ):
        flags = legacy_flags.parse(["--help" if a == "--helpfull" else a for a in arguments])
        importlib.import_module("mtf_model.cli.legacy").run(flags)
    else:
        flags = build_parser().parse_args(arguments)
        flags.run(flags)
