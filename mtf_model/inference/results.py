"""Writes an evaluation's files: the original's, a table of every example, and the mistakes."""

import collections
import contextlib
import itertools
import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from mtf_model.data.metrics import answers_in, as_compared, closest_answer
from mtf_model.inference.evaluation import TaskResult
from mtf_model.system import spreadsheets, storage, strict_json
from mtf_model.system.summaries import Summaries
from mtf_model.system.text import one_line, write_text

_WORST = 50
_SHOWN_CHARACTERS = 1000


class _Row(NamedTuple):
    """A line of the table. `score` is the target's log-likelihood, in nats."""

    input: str
    target: str
    prediction: str | None
    score: float
    correct: bool | None


def write_results(folder: str, step: int, results: Sequence[TaskResult]) -> list[str]:
    """Writes each task's files beside any earlier ones, and returns the paths of the tables."""
    storage.make_directory(folder)
    tables = []
    with contextlib.closing(Summaries(folder)) as summaries:
        for result in results:
            files = _files_of(result, step)
            name = _free_name(folder, result.examples.task.name, files)
            for ending, content in files.items():
                write_text(os.path.join(folder, name + ending), content)
            summaries.write(step, {f"eval/{name}/{k}": v for k, v in result.metrics.items()})
            tables.append(os.path.join(folder, f"{name}_{step}_table.csv"))
    return tables


def _files_of(result: TaskResult, step: int) -> dict[str, str]:
    """Returns the text of each file, by the part of its name that follows the task's."""
    examples, rows = result.examples, _rows(result)
    mistakes = {"worst": _worst(rows, result.counts), "confusion": _confusion(result)}
    lines = {
        "_inputs": examples.inputs,
        "_targets": examples.processed_targets(),
        f"_{step}_outputs": result.outputs,
        f"_{step}_predictions": result.predictions,
        f"_{step}_metrics.json": [strict_json.dumps({"step": step, **result.metrics})],
        f"_{step}_mistakes.json": [strict_json.dumps(mistakes)],
    }
    return {
        **{end: "".join(f"{one_line(v)}\n" for v in each) for end, each in lines.items() if each},
        f"_{step}_table.csv": spreadsheets.as_csv([_Row._fields, *rows]),
    }


def _free_name(folder: str, task: str, files: Mapping[str, str]) -> str:
    """Returns the first of `task`, `task-2` and so on under which no file would be changed."""

    def is_free(path: str, content: str) -> bool:
        if os.path.islink(path) or storage.is_directory(path):
            return False
        return not storage.exists(path) or storage.read_bytes(path) == content.encode()

    names = itertools.chain([task], (f"{task}-{number}" for number in itertools.count(2)))
    return next(
        name
        for name in names
        if all(is_free(os.path.join(folder, name + end), text) for end, text in files.items())
    )


def _rows(result: TaskResult) -> list[_Row]:
    examples = result.examples
    outputs: list[Any] = [None] * len(result.scores)
    correct: list[Any] = outputs
    if result.is_decoded:
        pairs = zip(result.predictions, examples.processed_targets(), strict=True)
        correct = [as_compared(said) in answers_in(target) for said, target in pairs]
        outputs = list(map(str, result.outputs))
    texts = (map(str, side) for side in (examples.inputs, examples.targets))
    scores = (round(score, 6) for score in result.scores)
    return list(map(_Row, *texts, outputs, scores, correct))


def _worst(rows: Sequence[_Row], counts: Sequence[int]) -> list[list[Any]]:
    """Returns the wrong examples whose targets are the least likely for their lengths."""
    wrong = [place for place, row in enumerate(rows) if not row.correct]
    wrong.sort(key=lambda place: rows[place].score / max(1, counts[place]))
    return [[*map(_shortened, rows[place][:3]), rows[place].score] for place in wrong[:_WORST]]


def _shortened(text: str | None) -> str | None:
    return f"{text[:_SHOWN_CHARACTERS]}..." if text and len(text) > _SHOWN_CHARACTERS else text


def _confusion(result: TaskResult) -> list[list[Any]]:
    """Counts each pair of target and prediction, if the targets look like classes."""
    examples = result.examples
    if not result.is_decoded or not examples.has_classes:
        return []
    counts: collections.Counter[tuple[str, str | None]] = collections.Counter()
    for said, target in zip(
        map(as_compared, result.predictions), examples.processed_targets(), strict=True
    ):
        right = closest_answer(said, answers_in(target))
        counts[right, said if said in examples.labels else None] += 1
    return [[*pair, count] for pair, count in counts.items()]
