"""Plots a run's curves from its `metrics.jsonl`."""

import io
import math
import os
from typing import Any

from mtf_model.checkpoint import layout
from mtf_model.errors import UsageError, one_of
from mtf_model.system import confinement, overwrites, storage
from mtf_model.training.metrics_file import FILE, read_metrics

_CURVES = ("learning_rate", "gradient_norm", "tokens_per_second")
_COLUMNS = 3


def report(model_dir: str, output_file: str | None = None) -> Any:
    """Returns a matplotlib Figure of the run, and writes it if there is an `output_file`."""
    if output_file:
        overwrites.refuse("output_file", [output_file], layout.files_in(model_dir))
        if confinement.is_inside(output_file, model_dir):
            confinement.refuse_links(output_file, "choose another output_file")
    records = read_metrics(model_dir)
    if not records:
        raise _nothing_to_plot(model_dir)
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise UsageError("A report needs matplotlib. Install the `plots` extra.") from None

    class ShownInNotebooks(Figure):  # type: ignore[misc]
        def _repr_png_(self) -> bytes:
            return _rendered(self, "png")

    validated = {name for record in records for name in record if name.startswith("validation_")}
    panels = [
        ["loss", "validation_loss"],
        *([name] for name in [*sorted(validated - {"validation_loss"}), *_CURVES]),
    ]
    rows = math.ceil(len(panels) / _COLUMNS)
    figure = ShownInNotebooks(figsize=(4 * _COLUMNS, 3 * rows), layout="constrained")
    for place, names in enumerate(panels, 1):
        axes = figure.add_subplot(
            rows, _COLUMNS, place, xlabel="step", title=names[0].replace("_", " ")
        )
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
    if output_file:
        kind = one_of(
            "output_file's ending",
            os.path.splitext(output_file)[1][1:].lower(),
            ("png", "svg", "pdf"),
        )
        storage.write(output_file, _rendered(figure, kind))
    return figure


def _nothing_to_plot(model_dir: str) -> UsageError:
    path = os.path.join(model_dir, FILE)
    if not storage.exists(path):
        return UsageError(
            f"{model_dir!r} has no {FILE} to plot. Train there first, or check the path."
        )
    state = "is cut short or damaged" if storage.read_bytes(path).strip() else "is empty"
    return UsageError(f"{path} {state}, and has no whole line to plot. Restore it from a copy.")


def _rendered(figure: Any, kind: str) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format=kind)
    return buffer.getvalue()
