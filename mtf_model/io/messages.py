"""What users read on standard error: the logger, and how texts and figures are written in it."""

import functools
import logging
import sys
from collections.abc import Sequence

_MAX_CHARACTERS = 100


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


def quoted(value: object) -> str:
    """Returns a value's repr, which has no line break or control character, cut to fit a line."""
    if isinstance(value, str):
        return repr(value[:_MAX_CHARACTERS]) + ("..." if len(value) > _MAX_CHARACTERS else "")
    shown = " ".join(repr(value).splitlines())
    return shown if len(shown) <= 3 * _MAX_CHARACTERS else f"{shown[: 3 * _MAX_CHARACTERS]}..."


def gibibytes(count: float) -> str:
    return f"{count / 2**30:,.2f} GiB" if count >= 2**26 else f"{count / 2**20:,.2f} MiB"


def duration(seconds: float) -> str:
    units = (("days", 86400, 2), ("hours", 3600, 2), ("minutes", 60, 2), ("s", 1, 1))
    unit, size = next(((u, s) for u, s, fewest in units if seconds >= fewest * s), ("ms", 1e-3))
    return f"{seconds / size:,.{1 if seconds < 100 * size else 0}f} {unit}"


def aligned(rows: Sequence[Sequence[str]], gap: str = "  ") -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [gap.join(map(str.ljust, row, widths)).rstrip() for row in rows]
