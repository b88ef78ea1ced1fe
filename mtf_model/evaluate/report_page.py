"""The report as one HTML page, with the results that `eval` has left. `_tag` escapes all text."""

import base64
import collections
import dataclasses
import html
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from mtf_model.data.metrics import PER_CLASS
from mtf_model.errors import is_number
from mtf_model.io import json_files, path_guards, storage
from mtf_model.io.json_files import Kind
from mtf_model.io.messages import log

_METRICS = re.compile(r"(?P<task>.+)_(?P<step>\d+)_metrics\.json")
_MAX_LABELS = 200
_MAX_PAIRS = 15
_NO_LABEL = "(no known label)"
_STYLE = """
.mtf { font: 14px/1.4 system-ui, sans-serif; margin: 1.5em; }
.mtf img { max-width: 100%; }
.mtf div { overflow-x: auto; }
.mtf table { border-collapse: collapse; margin-bottom: 1em; }
.mtf th, .mtf td { border: 1px solid #8884; padding: 2px 8px; text-align: left; }
.mtf td { white-space: pre-wrap; overflow-wrap: anywhere; vertical-align: top; }
.mtf .matrix { font-size: 11px; }
.mtf .matrix td { padding: 0 2px; text-align: center; white-space: nowrap; }
.mtf .matrix th { font-weight: normal; padding: 0 2px; white-space: nowrap; }
.mtf .matrix tr:first-child th { writing-mode: vertical-rl; text-align: right; }
"""


def _rows_of(*types: Any) -> Kind:
    def accepts(rows: Any) -> bool:
        return isinstance(rows, list) and all(
            isinstance(row, list) and len(row) == len(types) and all(map(isinstance, row, types))
            for row in rows
        )

    return Kind(f"a list of rows of {len(types)} values", accepts)


_TEXT_OR_NULL = (str, type(None))
_SAMPLES = _rows_of(str, str, (int, float))
_MISTAKES = {
    "worst": _rows_of(str, str, _TEXT_OR_NULL, (int, float, type(None))),
    "confusion": _rows_of(str, _TEXT_OR_NULL, int),
}


@dataclasses.dataclass(frozen=True)
class Evaluation:
    """One task's results on one split.

    Attributes:
        metrics: The metrics of each step that was evaluated, in order.
        worst: The last step's worst examples: input, target, prediction and score.
        confusion: Its count of each pair of target and prediction. None is no known label.
    """

    task: str
    split: str
    metrics: dict[int, dict[str, Any]]
    worst: list[list[Any]]
    confusion: list[list[Any]]


def read_evaluations(model_dir: str) -> list[Evaluation]:
    found = []
    for folder in storage.names_in(model_dir):
        if not folder.endswith("_eval"):
            continue
        tasks: dict[str, dict[int, dict[str, Any]]] = {}
        for file in map(_METRICS.fullmatch, storage.names_in(os.path.join(model_dir, folder))):
            if file and (metrics := _read(model_dir, f"{folder}/{file[0]}", {})):
                tasks.setdefault(file["task"], {})[int(file["step"])] = metrics
        for task, steps in tasks.items():
            mistakes = _read(model_dir, f"{folder}/{task}_{max(steps)}_mistakes.json", _MISTAKES)
            worst, confusion = (mistakes.get(name, []) for name in _MISTAKES)
            split = folder.removesuffix("_eval")
            found.append(Evaluation(task, split, dict(sorted(steps.items())), worst, confusion))
    return found


def _read(model_dir: str, name: str, kinds: dict[str, Kind]) -> dict[str, Any]:
    """Returns a file's fields, or none if it is missing or damaged."""
    path = path_guards.to_read(model_dir, name)
    if not storage.exists(path):
        return {}
    try:
        fields = json_files.read_object(path)
        json_files.check_fields(fields, kinds, required=True)
    except ValueError as error:
        log.warning(f"{path} is damaged, so the report leaves it out: {error}. Run eval again.")
        return {}
    return fields


class _Markup(str):
    """HTML that this module has made, as against text."""


def _tag(name: str, *children: object, **attributes: str) -> _Markup:
    written = "".join(f' {k.rstrip("_")}="{html.escape(v)}"' for k, v in attributes.items())
    inner = "".join(c if isinstance(c, _Markup) else html.escape(str(c)) for c in children)
    return _Markup(f"<{name}{written}>" if name == "img" else f"<{name}{written}>{inner}</{name}>")


def document(title: str, content: str) -> bytes:
    """Returns a whole HTML file around what `body` has made."""
    head = f'<!DOCTYPE html>\n<meta charset="utf-8">\n{_tag("title", title)}\n'
    return f"{head}{content}\n".encode(errors="xmlcharrefreplace")


def body(
    title: str,
    facts: Mapping[str, str],
    curves: bytes | None,
    evaluations: Sequence[Evaluation],
    records: Sequence[Mapping[str, Any]],
) -> str:
    """Returns the page's content, which a notebook can also show.

    `curves` is a PNG file, and `records` are the lines of the run's log.
    """
    parts = [_tag("h1", title)]
    if facts:
        rows = (_tag("tr", _tag("th", label), _tag("td", text)) for label, text in facts.items())
        parts += [_tag("h2", "The run"), _tag("table", *rows)]
    if curves:
        source = f"data:image/png;base64,{base64.b64encode(curves).decode()}"
        parts += [_tag("h2", "Training"), _tag("img", src=source, alt="The run's curves")]
    sampled = [line for line in records if _SAMPLES.accepts(line.get("samples"))]
    for line in sampled[:1] + sampled[1:][-1:]:
        heading = _tag("h2", f"Samples at step {line['step']}")
        parts += [heading, _table(("prompt", "output", "reward"), line["samples"])]
    for evaluation in evaluations:
        parts += _section(evaluation)
    return _tag("style", _Markup(_STYLE)) + _tag("section", *parts, class_="mtf")


def _section(evaluation: Evaluation) -> Iterator[_Markup]:
    yield _tag("h2", f"Evaluation of {evaluation.task} ({evaluation.split})")
    steps = evaluation.metrics
    names = list({n: None for found in steps.values() for n, v in found.items() if is_number(v)})
    yield _table(names, ([found.get(name) for name in names] for found in steps.values()))
    step = max(steps)
    by_class = {
        name.removesuffix(PER_CLASS): values
        for name, values in steps[step].items()
        if name.endswith(PER_CLASS) and isinstance(values, dict)
    }
    if by_class:
        yield _tag("h3", f"Each class at step {step}, the weakest first")
        yield _class_table(by_class)
    if evaluation.confusion:
        yield from _confusion(step, {(t, p): count for t, p, count in evaluation.confusion})
    if evaluation.worst:
        yield _tag("h3", f"The worst examples at step {step}")
        yield _tag(
            "p", "The score is the target's log-likelihood. The lowest for its length is first."
        )
        yield _table(("input", "target", "prediction", "score"), evaluation.worst)


def _class_table(metrics: Mapping[str, Mapping[str, Any]]) -> _Markup:
    first = next(iter(metrics.values()))
    labels = sorted(first, key=lambda label: first[label] if is_number(first[label]) else 0)
    rows = ([label, *(values.get(label) for values in metrics.values())] for label in labels)
    return _table(("class", *metrics), rows)


def _confusion(step: int, counts: Mapping[tuple[str, str | None], int]) -> Iterator[_Markup]:
    wrong = collections.Counter({pair: n for pair, n in counts.items() if pair[0] != pair[1]})
    if wrong:
        yield _tag("h3", f"The commonest mistakes at step {step}")
        pairs = wrong.most_common(_MAX_PAIRS)
        rows = ([t, _NO_LABEL if p is None else p, count] for (t, p), count in pairs)
        yield _table(("target", "prediction", "examples"), rows)

    labels = sorted({label for pair in counts for label in pair if label is not None})
    if len(labels) > _MAX_LABELS:
        yield _tag("p", f"A confusion matrix shows at most {_MAX_LABELS} labels.")
        return
    columns: dict[str | None, str] = {label: label for label in labels}
    if any(prediction is None for _, prediction in counts):
        columns[None] = _NO_LABEL
    lines = [_tag("tr", _tag("th"), *(_tag("th", name) for name in columns.values()))]
    for label in labels:
        found = {column: counts.get((label, column), 0) for column in columns}
        total = max(1, sum(found.values()))
        cells = (
            _shaded(count, count / total, column == label, f"{label} as {columns[column]}")
            for column, count in found.items()
        )
        lines.append(_tag("tr", _tag("th", label), *cells))
    yield _tag("h3", f"Confusion matrix at step {step}")
    yield _tag("p", "Each row is a target, and each column a prediction.")
    yield _tag("div", _tag("table", *lines, class_="matrix"))


def _shaded(count: int, share: float, is_right: bool, meaning: str) -> _Markup:
    if not count:
        return _tag("td")
    color = "40 120 220" if is_right else "230 110 20"
    return _tag(
        "td", count, title=meaning, style=f"background: rgb({color} / {0.2 + share / 2:.2f})"
    )


def _table(header: Iterable[str], rows: Iterable[Iterable[Any]]) -> _Markup:
    def cell(value: Any) -> _Markup:
        return _tag(
            "td", f"{value:.4g}" if isinstance(value, float) else "" if value is None else value
        )

    lines = (_tag("tr", *map(cell, row)) for row in rows)
    return _tag("div", _tag("table", _tag("tr", *(_tag("th", name) for name in header)), *lines))
