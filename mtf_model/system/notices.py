"""The `mtf_model` logger, which tells users on standard error what a run decided."""

import functools
import logging
import sys


class _StandardError(logging.Handler):
    """Writes above any progress bar, to whatever `sys.stderr` is at the time."""

    def emit(self, record: logging.LogRecord) -> None:
        from tqdm import tqdm  # Imported late, to keep `mtf-model --help` quick.

        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        tqdm.write(prefix + record.getMessage(), file=sys.stderr)


log = logging.getLogger("mtf_model")
log.setLevel(logging.INFO)
log.addHandler(_StandardError())
# absl, which TensorFlow imports, puts a handler on the root logger that would repeat each line.
log.propagate = False


@functools.cache
def say_once(notice: str) -> None:
    log.info(notice)


def is_watched() -> bool:
    """Whether standard error is a terminal or a notebook, where a progress bar can be drawn."""
    return sys.stderr.isatty() or "ipykernel" in sys.modules


def counted(count: int, noun: str) -> str:
    """Returns "1 example" or "1,200 examples"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
