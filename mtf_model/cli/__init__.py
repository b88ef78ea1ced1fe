"""The `mtf-model` command. Results go to standard output, and all else to standard error."""

import io
import os
import sys
from collections.abc import Sequence

from mtf_model.cli.parser import build_parser
from mtf_model.errors import TrainingError, UsageError

_MISTAKE, _FAILURE, _INTERRUPTED, _PIPE_CLOSED = 2, 1, 130, 141


def main(argv: Sequence[str] | None = None) -> int:
    """Runs one command, and returns the exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")
    flags = build_parser().parse_args(argv)
    try:
        flags.run(flags)
        sys.stdout.flush()
    except BrokenPipeError:  # As in `mtf-model data FILE | head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _PIPE_CLOSED
    except (UsageError, TrainingError, OSError) as error:
        if os.environ.get("MTF_MODEL_VERBOSE", "0") != "0":
            raise
        print(f"mtf-model: error: {error}", file=sys.stderr)
        return _MISTAKE if isinstance(error, UsageError) else _FAILURE
    except KeyboardInterrupt:
        return _INTERRUPTED
    return 0
