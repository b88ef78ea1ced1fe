"""Finds the results that `eval` has left in a model directory."""

import dataclasses
import os
import re
from typing import Any

from mtf_model.system import confinement, json_files, storage
from mtf_model.system.json_files import Kind
from mtf_model.system.notices import log

_METRICS = re.compile(r"(?P<task>.+)_(?P<step>\d+)_metrics\.json")


def _rows_of(*types: Any) -> Kind:
    def accepts(rows: Any) -> bool:
        return isinstance(rows, list) and all(
            isinstance(row, list) and len(row) == len(types) and all(map(isinstance, row, types))
            for row in rows
        )

    return Kind(f"a list of rows of {len(types)} values", accepts)


_TEXT_OR_NULL = (str, type(None))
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
    """Returns a file's fields, or none if it is missing, as release 0.1.0 left it, or damaged."""
    path = confinement.to_read(model_dir, name)
    if not storage.exists(path):
        return {}
    try:
        fields = json_files.read_object(path)
        json_files.check_fields(fields, kinds, required=True)
    except ValueError as error:
        log.warning(f"{path} is damaged, so the report leaves it out: {error}. Run eval again.")
        return {}
    return fields
