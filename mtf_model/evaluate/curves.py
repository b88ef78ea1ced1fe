"""Plots a run's curves from the records of its `metrics.jsonl`."""

import io
import math
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

from mtf_model.errors import UsageError

try:
    from matplotlib.figure import Figure
except ImportError:
    raise UsageError("Plotting a run needs matplotlib. Install the `plots` extra.") from None

_OF_GRPO = ("reward_std", "output_length", "cut_outputs", "objective/kl")
_CURVES = ("learning_rate", "gradient_norm", "tokens_per_second")
_COLUMNS = 3
_TITLE_WIDTH = 130


class Curves(Figure):  # type: ignore[misc]
    """A figure that a notebook shows with no set-up, and as the whole report if it has a `page`."""

    page: str | None = None

    def rendered(self, kind: str) -> bytes:
        buffer = io.BytesIO()
        self.savefig(buffer, format=kind)
        return buffer.getvalue()

    def _repr_png_(self) -> bytes:
        return self.rendered("png")

    def _repr_html_(self) -> str | None:
        return self.page


def plot(records: Sequence[Mapping[str, Any]], title: str) -> Curves:
    validated = {name for record in records for name in record if name.startswith("validation_")}
    sampled = [name for name in _OF_GRPO if any(name in record for record in records)]
    main = "reward" if "reward_std" in sampled else "loss"
    others = [*sorted(validated - {f"validation_{main}"}), *sampled, *_CURVES]
    panels = [[main, f"validation_{main}"], *([name] for name in others)]
    rows = math.ceil(len(panels) / _COLUMNS)
    figure = Curves(figsize=(4 * _COLUMNS, 3 * rows), layout="constrained")
    figure.suptitle(textwrap.shorten(title, _TITLE_WIDTH), parse_math=False)
    for place, names in enumerate(panels, 1):
        axes = figure.add_subplot(rows, _COLUMNS, place, xlabel="step")
        axes.set_title(names[0].replace("_", " "), parse_math=False)
        for name in names:
            points = [(r["step"], r[name]) for r in records if isinstance(r.get(name), int | float)]
            if points:
                is_sparse = len(points) < 30
                axes.plot(
                    *zip(*points, strict=True),
                    marker="o" if is_sparse else None,
                    markersize=3,
                    label=name,
                )
        if len(axes.lines) > 1:
            axes.legend(["training", "validation"])
        axes.grid(alpha=0.3)
    return figure
