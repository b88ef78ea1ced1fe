"""A call of `report`: gathers what a directory holds, and writes a picture or a page."""

import contextlib
import functools
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

from mtf_model.checkpoint import layout
from mtf_model.checkpoint.metrics_file import FILE, read_metrics
from mtf_model.checkpoint.steps import SavedSteps
from mtf_model.errors import UsageError, is_number, one_of
from mtf_model.evaluate import report_page
from mtf_model.evaluate.report_page import read_evaluations
from mtf_model.io import path_guards, storage
from mtf_model.io.text import read_text

_PICTURES = ("png", "svg", "pdf")
# A setting of the run in the directory's config. Gin puts a long value on lines of its own.
_SETTING = re.compile(r"^(?:[\w.]+\.)?(?:run|MtfModel)\.(\w+) = (\\\n(?: +.*\n)+|.*)", re.MULTILINE)


def _summarize_run(model_dir: str, metrics: Sequence[Mapping[str, Any]]) -> dict[str, str]:
    """Returns labelled facts about the run. What the directory lacks or has damaged is left out."""
    facts: dict[str, str] = {}
    with contextlib.suppress(UsageError):
        steps = SavedSteps(model_dir)
        if record := steps.record(last := steps.nearest(-1)):
            facts["Model"] = str(record.get("origin") or "Trained from scratch")
            facts |= {label: str(text) for label, text in record.get("summary", {}).items()}
            facts["Steps"] = f"{record.get('run_start', 0)} to {last}"
        if best := record.get("best"):
            facts["Best step"] = f"{best['step']}, by {best['metric']}"
        facts |= {name: str(record[name]) for name in ("teacher", "seed") if name in record}
    if rates := [line["learning_rate"] for line in metrics if is_number(line.get("learning_rate"))]:
        facts["Highest learning rate logged"] = f"{max(rates):.3g}"
    with contextlib.suppress(UsageError):
        if storage.exists(config := path_guards.to_read(model_dir, layout.CONFIG)):
            found = _SETTING.findall(read_text(config))
            facts |= {name: " ".join(value.lstrip("\\").split()) for name, value in found}
    return facts


class Report:
    """What a model directory says of its run and its evaluations."""

    def __init__(self, model_dir: str) -> None:
        self._model_dir = model_dir
        self.evaluations = read_evaluations(model_dir)
        self.records = read_metrics(model_dir)
        if not self.records and not self.evaluations:
            raise _nothing_to_plot(model_dir)
        self._facts = _summarize_run(model_dir, self.records)

    @property
    def has_a_page(self) -> bool:
        """Whether there is more to show than the curves: evaluations, or GRPO's samples."""
        return bool(self.evaluations) or any("samples" in line for line in self.records)

    def figure(self) -> Any:
        """Returns the curves. A notebook shows them with the rest of any page."""
        if self.has_a_page:
            self._curves.page = self._body
        return self._curves

    def write(self, path: str) -> None:
        kind = os.path.splitext(path)[1][1:].lower()
        one_of("output_file's ending", kind, ("html", *_PICTURES))
        path_guards.refuse("output_file", [path], layout.files_in(self._model_dir))
        if path_guards.is_inside(path, self._model_dir):
            path_guards.refuse_links(path, "choose another output_file")
        if kind == "html":
            storage.write(path, report_page.document(self._model_dir, self._body))
        elif self.records:
            storage.write(path, self._curves.rendered(kind))
        else:
            raise _nothing_to_plot(self._model_dir)

    @functools.cached_property
    def _curves(self) -> Any:
        from mtf_model.evaluate.curves import plot  # Slow to import.

        named = (self._facts[label] for label in ("Model", "Data") if label in self._facts)
        return plot(self.records, f"{self._model_dir}: {', on '.join(named)}".removesuffix(": "))

    @functools.cached_property
    def _body(self) -> str:
        picture = self._curves.rendered("png") if self.records else None
        return report_page.body(
            self._model_dir, self._facts, picture, self.evaluations, self.records
        )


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
