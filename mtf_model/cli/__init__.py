"""The `mtf-model` command. Results go to standard output, and all else to standard error."""

import contextlib
import importlib
import os
import sys
import threading
from collections.abc import Sequence

from mtf_model.backends.xla.kernels import object_file
from mtf_model.cli import legacy_flags, output
from mtf_model.cli.parser import build_parser
from mtf_model.compat import lazy_imports, process
from mtf_model.compat.quiet import is_verbose, quiet_native_code
from mtf_model.errors import HostLostError, TrainingError, UsageError

_MISTAKE, _FAILURE, _INTERRUPTED, _PIPE_CLOSED = 2, 1, 130, 141
_SECONDS_TO_EXIT_TOGETHER = 10
_INFERENCE = ("predict", "score", "eval", "serve")


def main(argv: Sequence[str] | None = None) -> int:
    """Runs one command, and returns the exit status.

    With no `argv`, the command owns the process, and tunes it for speed.
    """
    status = _FAILURE
    try:
        status = _run_and_report(argv)
    except SystemExit as stop:
        status = stop.code if isinstance(stop.code, int) else int(stop.code is not None)
        raise
    finally:
        if status and argv is None:
            _limit_wait_for_other_hosts(status)
    return status


def _limit_wait_for_other_hosts(status: int) -> None:
    """Ends a failed process that the other hosts do not follow, so that its heartbeat stops.

    At exit, JAX waits five minutes for the others, which may be blocked in a collective.
    """
    hosts = sys.modules.get("mtf_model.backends.hosts")
    if hosts is None or hosts.count() == 1:
        return
    with contextlib.suppress(OSError, UsageError):
        sys.stdout.flush()
    timer = threading.Timer(_SECONDS_TO_EXIT_TOGETHER, os._exit, [status])
    timer.daemon = True
    timer.start()


def _run_and_report(argv: Sequence[str] | None) -> int:
    output.prepare()
    if argv is None:
        quiet_native_code()
        process.take_over()
        lazy_imports.load_on_demand()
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
        if process.is_ours() and arguments[0] in _INFERENCE:
            object_file.begin()
        flags.run(flags)
