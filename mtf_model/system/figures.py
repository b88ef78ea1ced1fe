"""How figures are written for a person."""

from collections.abc import Sequence


def gibibytes(count: float) -> str:
    return f"{count / 2**30:,.2f} GiB" if count >= 2**26 else f"{count / 2**20:,.2f} MiB"


def duration(seconds: float) -> str:
    units = (("days", 86400, 2), ("hours", 3600, 2), ("minutes", 60, 2), ("s", 1, 1))
    unit, size = next(((u, s) for u, s, fewest in units if seconds >= fewest * s), ("ms", 1e-3))
    return f"{seconds / size:,.{1 if seconds < 100 * size else 0}f} {unit}"


def aligned(rows: Sequence[Sequence[str]], gap: str = "  ") -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [gap.join(map(str.ljust, row, widths)).rstrip() for row in rows]
