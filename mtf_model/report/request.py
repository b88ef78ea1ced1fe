"""A call of `report`: gathers what a directory holds, and writes a picture or a page."""

import functools
import os
from typing import Any

from mtf_model.checkpoint import layout
from mtf_model.checkpoint.metrics_file import FILE, read_metrics
from mtf_model.errors import UsageError, one_of
from mtf_model.report import page
from mtf_model.report.evaluations import read_evaluations
from mtf_model.report.run_summary import summarize_run
from mtf_model.system import confinement, overwrites, storage

_PICTURES = ("png", "svg", "pdf")


class Report:
    """What a model directory says of its run and its evaluations."""

    def __init__(self, model_dir: str) -> None:
        self._model_dir = model_dir
        self.evaluations = read_evaluations(model_dir)
        self.records = read_metrics(model_dir)
        if not self.records and not self.evaluations:
            raise _nothing_to_plot(model_dir)
        self._facts = summarize_run(model_dir, self.records)

    def figure(self) -> Any:
        """Returns the curves. A notebook shows them with the evaluations, if there are any."""
        if self.evaluations:
            self._curves.page = self._body
        return self._curves

    def write(self, path: str) -> None:
        kind = os.path.splitext(path)[1][1:].lower()
        one_of("output_file's ending", kind, ("html", *_PICTURES))
        overwrites.refuse("output_file", [path], layout.files_in(self._model_dir))
        if confinement.is_inside(path, self._model_dir):
            confinement.refuse_links(path, "choose another output_file")
        if kind == "html":
            storage.write(path, page.document(self._model_dir, self._body))
        elif self.records:
            storage.write(path, self._curves.rendered(kind))
        else:
            raise _nothing_to_plot(self._model_dir)

    @functools.cached_property
    def _curves(self) -> Any:
        from mtf_model.report.curves import plot  # Slow to import.

        named = (self._facts[label] for label in ("Model", "Data") if label in self._facts)
        return plot(self.records, f"{self._model_dir}: {', on '.join(named)}".removesuffix(": "))

    @functools.cached_property
    def _body(self) -> str:
        picture = self._curves.rendered("png") if self.records else None
        return page.body(self._model_dir, self._facts, picture, self.evaluations)


def report(model_dir: str, output_file: str | None = None) -> Any:
    """Returns a matplotlib Figure of the run, and writes the report to any `output_file`."""
    found = Report(model_dir)
    if output_file:
        found.write(output_file)
    return found.figure()


def _nothing_to_plot(model_dir: str) -> UsageError:
    path = os.path.join(model_dir, FILE)
    if not storage.exists(path):
        return UsageError(
            f"{model_dir!r} has no {FILE} to plot. Train there first, or check the path."
        )
    state = "is cut short or damaged" if storage.read_bytes(path).strip() else "is empty"
    return UsageError(f"{path} {state}, and has no whole line to plot. Restore it from a copy.")
