"""How figures are written for a person."""

from collections.abc import Sequence


def gibibytes(count: float) -> str:
    return f"{count / 2**30:,.2f} GiB" if count >= 2**26 else f"{count / 2**20:,.2f} MiB"


def aligned(rows: Sequence[Sequence[str]], gap: str = "  ") -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [gap.join(map(str.ljust, row, widths)).rstrip() for row in rows]
