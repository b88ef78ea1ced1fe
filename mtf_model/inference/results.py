"""Writes an evaluation's files: the original's, a table of every example, and the mistakes."""

import collections
import contextlib
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

from mtf_model.data.metrics import answers_in, closest_answer
from mtf_model.inference.evaluation import TaskResult
from mtf_model.system import spreadsheets, storage, strict_json
from mtf_model.system.summaries import Summaries
from mtf_model.system.text import write_lines, write_text

_WORST = 50
_SHOWN_CHARACTERS = 1000


class _Row(NamedTuple):
    """A line of the table. `score` is the target's log-likelihood, in nats."""

    input: str
    target: str
    prediction: str | None
    score: float
    correct: bool | None


def table_path(folder: str, task: str, step: int) -> str:
    return os.path.join(folder, f"{task}_{step}_table.csv")


def write_results(folder: str, step: int, results: Sequence[TaskResult]) -> None:
    storage.make_directory(folder)
    with contextlib.closing(Summaries(folder)) as summaries:
        for result in results:
            examples, name = result.examples, result.examples.task.name
            start = os.path.join(folder, name)
            write_lines(f"{start}_inputs", examples.inputs)
            write_lines(f"{start}_targets", examples.processed_targets())
            if result.outputs:
                write_lines(f"{start}_{step}_outputs", result.outputs)
                write_lines(f"{start}_{step}_predictions", result.predictions)
            record = strict_json.dumps({"step": step, **result.metrics})
            write_lines(f"{start}_{step}_metrics.json", [record])
            rows = _rows(result)
            write_text(table_path(folder, name, step), spreadsheets.as_csv([_Row._fields, *rows]))
            mistakes = {"worst": _worst(rows, result.counts), "confusion": _confusion(result)}
            write_lines(f"{start}_{step}_mistakes.json", [strict_json.dumps(mistakes)])
            summaries.write(step, {f"eval/{name}/{k}": v for k, v in result.metrics.items()})


def _rows(result: TaskResult) -> list[_Row]:
    examples = result.examples
    outputs: list[Any] = [None] * len(result.scores)
    correct: list[Any] = outputs
    if result.is_decoded:
        pairs = zip(result.predictions, examples.processed_targets(), strict=True)
        correct = [str(said) in map(str, answers_in(target)) for said, target in pairs]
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
        map(str, result.predictions), examples.processed_targets(), strict=True
    ):
        right = closest_answer(said, [str(answer) for answer in answers_in(target)])
        counts[right, said if said in examples.labels else None] += 1
    return [[*pair, count] for pair, count in counts.items()]
