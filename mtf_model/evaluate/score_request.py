"""A call of `score`: scores texts, a data file or a task with each checkpoint that it names."""

import dataclasses
import math
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from mtf_model.backends import hosts
from mtf_model.checkpoint.directory import is_one_step
from mtf_model.data.files.in_memory import looks_like_a_path
from mtf_model.data.files.read_options import ReadOptions
from mtf_model.data.tasks import find_task, tokens_in
from mtf_model.errors import UsageError
from mtf_model.evaluate import evaluation
from mtf_model.generate import resumable, templating
from mtf_model.generate.resumable import MAX_WINDOW, Destination, OutputFile, Row, Rows
from mtf_model.io import storage, text
from mtf_model.loader.loaded_model import LoadedModel
from mtf_model.loader.workspace import Workspace
from mtf_model.score.scorer import Scorer, Texts, pair_up

_ENDINGS = ("scores", "targets", "lengths")


@dataclasses.dataclass(frozen=True)
class ScoreRequest:
    """What `MtfModel.score` is to score, and where the scores go."""

    inputs: Texts | None
    targets: Texts | None
    task: Any
    split: str | None
    scores_file: storage.PathLike | None
    reading: ReadOptions

    def __post_init__(self) -> None:
        has_task = self.task is not None
        if has_task == (self.targets is not None) or (has_task and self.inputs is not None):
            raise UsageError("Give score either inputs and targets, or mixture_or_task_name.")

    @property
    def files(self) -> list[Any]:
        return list(filter(self._is_a_file, (self.inputs, self.targets)))

    def texts_in(self, side: Any) -> Any:
        """Returns the inputs or the targets in a form that each step can read anew."""
        if self._is_a_file(side):
            return text.read_lines(side)
        if isinstance(side, str):
            return [side]
        return list(side) if isinstance(side, Iterator) else side

    def _is_a_file(self, side: Any) -> bool:
        """A string that is spelt like a path is one, so that a wrong path is never scored."""
        if not isinstance(side, str):
            return isinstance(side, os.PathLike)
        is_one_path = side == "-" or re.fullmatch(r"\S*/\S*", side) or looks_like_a_path(side)
        return bool(self.scores_file or is_one_path or os.path.isfile(storage.as_path(side)))


def score_checkpoints(
    workspace: Workspace, steps: Any, vocabulary: Any, request: ScoreRequest
) -> Any:
    directory, split = workspace.directory.path, request.split or "validation"
    task = None if request.task is None else find_task(request.task)
    inputs, targets = map(request.texts_in, (request.inputs, request.targets))
    prefix = storage.as_path(request.scores_file) if request.scores_file else None
    if prefix:
        text.check_writable(f"{prefix}.scores")

    def score(step: int) -> Any:
        provider = task and templating.for_task(
            directory, task, split, request.reading, step, is_verbatim=True
        )
        if provider is None:
            texts = templating.for_scoring(directory, inputs, targets, request.reading, step)
            rows = [Row(pair, pair[1]) for pair in pair_up(*texts)]
        model = workspace.loader.at(step, vocabulary, provider)
        stem = f"{prefix}-{model.step}" if prefix and not is_one_step(steps) else prefix
        paths = [f"{stem}.{ending}" for ending in _ENDINGS] if stem else []
        workspace.guard.check("scores_file", paths, request.files, vocabulary, provider, split)
        if provider is not None:
            rows = list(_rows_of_task(model, provider, split))
        return _scores_of(model, rows, paths), [row.record for row in rows]

    results = workspace.loader.for_each(steps, score)
    return results[0] if is_one_step(steps) else results


def write_scores_of_task(
    workspace: Workspace, step: Any, task: Any, split: str | None, destination: Destination
) -> None:
    """Writes the scores of a task or mixture, with no list of its examples in memory."""
    split = split or "validation"

    def score(step: int) -> None:
        provider = templating.for_task(
            workspace.directory.path, find_task(task), split, step=step, is_verbatim=True
        )
        model = workspace.loader.at(step, task=provider)
        write_scores(model, Rows(_rows_of_task(model, provider, split), MAX_WINDOW), destination)

    workspace.loader.for_each(step, score)


def _rows_of_task(model: LoadedModel, provider: Any, split: str) -> Iterator[Row]:
    for _, _, examples in evaluation.examples_by_task(model.spec, provider, split):
        yield from (Row(tokens_in(record), targets) for record, _, targets in examples)


def write_scores(
    model: LoadedModel,
    rows: Rows,
    destination: Destination,
    others: Sequence[OutputFile] = (),
) -> None:
    """Writes a line with each row's score, or nan. A result is a score and its number of tokens."""
    scorer = Scorer(model, shows_progress=False)

    def work(windows: Iterator[dict[int, Any]], _: int) -> Iterator[dict[int, Any]]:
        for window in windows:
            results = zip(*_scored(scorer, list(window.values())), strict=True)
            yield dict(zip(window, results, strict=True))
        scorer.report()

    scores = OutputFile(destination, lambda _, result: f"{result[0] if result else math.nan:.6f}\n")
    outputs = [scores, *others]
    resumable.refuse_failures(resumable.run(model, rows, work, outputs, "Scoring", {}))


def _scores_of(model: LoadedModel, rows: list[Row], paths: Sequence[str]) -> list[float]:
    """Returns the rows' scores, and writes the files of `_ENDINGS` if there are paths for them."""
    if not paths:
        scorer = Scorer(model)
        scores, _ = _scored(scorer, [row.inputs for row in rows])
        scorer.report()
        return scores
    exact: list[str] = []
    others = [
        OutputFile(paths[1], lambda row, _: f"{text.one_line(row.record)}\n"),
        OutputFile(paths[2], lambda _, result: f"{result[1]}\n"),
        OutputFile(exact.extend, lambda _, result: repr(result[0])),
    ]
    write_scores(model, Rows(rows, MAX_WINDOW), paths[0], others)
    return hosts.broadcast("results", lambda: list(map(float, exact)))


def _scored(scorer: Scorer, examples: list[Any]) -> tuple[list[float], list[int]]:
    """Scores examples that are all tokens, or all pairs of texts."""
    are_tokens = examples and isinstance(examples[0], Mapping)
    return scorer.tokens(examples) if are_tokens else scorer.texts(examples)
