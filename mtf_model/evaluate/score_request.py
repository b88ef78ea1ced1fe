"""A call of `score`: scores texts, a data file or a task with each checkpoint that it names."""

import dataclasses
import json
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
from mtf_model.errors import UsageError, check_flag
from mtf_model.evaluate import evaluation
from mtf_model.generate import checkpoint_templates, resumable
from mtf_model.generate.outputs import Token
from mtf_model.generate.resumable import MAX_WINDOW, Destination, OutputFile, Row, Rows
from mtf_model.generate.sampling_params import checked
from mtf_model.io import json_files, storage, text
from mtf_model.loader.loaded_model import LoadedModel
from mtf_model.loader.workspace import Workspace
from mtf_model.score.scorer import Scorer, Texts, pair_up
from mtf_model.tokenizers.token_bytes import spelling_of

_ENDINGS = ("scores", "targets", "lengths")
# A row's score, its number of tokens and, with `logprobs`, the fields of each `Token`.
_Result = Sequence[Any]


@dataclasses.dataclass(frozen=True)
class ScoreOptions:
    """The keywords of `MtfModel.score` that say what a score covers, and in how much detail."""

    logprobs: int | None = None
    add_special_tokens: bool = True

    def __post_init__(self) -> None:
        checked({"logprobs": self.logprobs})
        check_flag("add_special_tokens", self.add_special_tokens)


@dataclasses.dataclass(frozen=True)
class ScoreRequest:
    """What `MtfModel.score` is to score, and where the scores go."""

    inputs: Texts | None
    targets: Texts | None
    task: Any
    split: str | None
    scores_file: storage.PathLike | None
    reading: ReadOptions
    options: ScoreOptions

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
        provider = task and checkpoint_templates.for_task(
            directory, task, split, request.reading, step, is_verbatim=True
        )
        if provider is None:
            texts = checkpoint_templates.for_scoring(
                directory, inputs, targets, request.reading, step
            )
            rows = [Row(pair, pair[1]) for pair in pair_up(*texts)]
        model = workspace.loader.at(step, vocabulary, provider)
        stem = f"{prefix}-{model.step}" if prefix and not is_one_step(steps) else prefix
        endings = _ENDINGS if request.options.logprobs is None else (*_ENDINGS, "tokens")
        paths = [f"{stem}.{ending}" for ending in endings] if stem else []
        workspace.guard.check("scores_file", paths, request.files, vocabulary, provider, split)
        if provider is not None:
            rows = list(_rows_of_task(model, provider, split, request.options))
        results = _results_of(model, rows, request.options, paths)
        found = [result[0] for result in results], [row.record for row in rows]
        if request.options.logprobs is None:
            return found
        return *found, [tuple(map(_as_token, result[2])) for result in results]

    results = workspace.loader.for_each(steps, score)
    return results[0] if is_one_step(steps) else results


def write_scores_of_task(
    workspace: Workspace,
    step: Any,
    task: Any,
    split: str | None,
    options: ScoreOptions,
    destination: Destination,
) -> None:
    """Writes the scores of a task or mixture, with no list of its examples in memory."""
    split = split or "validation"

    def score(step: int) -> None:
        provider = checkpoint_templates.for_task(
            workspace.directory.path, find_task(task), split, step=step, is_verbatim=True
        )
        model = workspace.loader.at(step, task=provider)
        rows = Rows(_rows_of_task(model, provider, split, options), MAX_WINDOW)
        write_scores(model, rows, options, destination)

    workspace.loader.for_each(step, score)


def _rows_of_task(
    model: LoadedModel, provider: Any, split: str, options: ScoreOptions
) -> Iterator[Row]:
    if not options.add_special_tokens:
        raise UsageError(
            "add_special_tokens=False applies to texts, and a task's examples have their special "
            "tokens already. Give inputs and targets, or a whole file of them as --data."
        )
    for _, _, examples in evaluation.examples_by_task(model.spec, provider, split):
        yield from (Row(tokens_in(record), targets) for record, _, targets in examples)


def write_scores(
    model: LoadedModel, rows: Rows, options: ScoreOptions, destination: Destination
) -> None:
    """Writes a line for each row: its score or nan, or with `logprobs` a JSON object."""
    line_of = _score_line if options.logprobs is None else _json_line
    _write(model, rows, options, [OutputFile(destination, line_of)])


def _write(
    model: LoadedModel, rows: Rows, options: ScoreOptions, outputs: Sequence[OutputFile]
) -> None:
    scorer = Scorer(model, shows_progress=False, add_special_tokens=options.add_special_tokens)

    def work(windows: Iterator[dict[int, Any]], _: int) -> Iterator[dict[int, Any]]:
        for window in windows:
            results = _scored(model, scorer, list(window.values()), options.logprobs)
            yield dict(zip(window, results, strict=True))
        scorer.report()

    given = {k: v for k, v in vars(options).items() if v is not getattr(ScoreOptions, k)}
    resumable.refuse_failures(resumable.run(model, rows, work, outputs, "Scoring", given))


def _score_line(_: Row, result: _Result | None) -> str:
    return f"{result[0] if result else math.nan:.6f}\n"


def _json_line(_: Row, result: _Result | None) -> str:
    score, tokens = (result[0], result[2]) if result else (None, [])
    return f"{json_files.dumps({'score': score, 'tokens': tokens})}\n"


def _results_of(
    model: LoadedModel, rows: list[Row], options: ScoreOptions, paths: Sequence[str]
) -> list[_Result]:
    """Returns the rows' results, and writes their files if there are paths for them."""
    if not paths:
        scorer = Scorer(model, add_special_tokens=options.add_special_tokens)
        results = _scored(model, scorer, [row.inputs for row in rows], options.logprobs)
        scorer.report()
        return results
    exact: list[str] = []
    lines = (
        _score_line,
        lambda row, _: f"{text.one_line(row.record)}\n",
        lambda _, result: f"{result[1]}\n",
        _json_line,
    )
    outputs = [
        *map(OutputFile, paths, lines),
        OutputFile(exact.extend, lambda _, result: json.dumps(result)),
    ]
    _write(model, Rows(rows, MAX_WINDOW), options, outputs)
    return hosts.broadcast("results", lambda: list(map(json.loads, exact)))


def _scored(
    model: LoadedModel, scorer: Scorer, examples: list[Any], logprobs: int | None
) -> list[_Result]:
    """Scores examples that are each tokens, or a pair of texts."""
    examples = [each if isinstance(each, Mapping) else scorer.encode(*each) for each in examples]
    if logprobs is None:
        return list(zip(*scorer.tokens(examples), strict=True))
    spelling = spelling_of(model.spec.vocabularies.targets, "logprobs")

    def token(id: int, logprob: float, top: Sequence[tuple[int, float]] = ()) -> dict[str, Any]:
        fields = {"id": id, "text": spelling[id].decode(errors="replace"), "logprob": logprob}
        return {**fields, "top": [token(*pair) for pair in top]} if top else fields

    return [
        (sum(each.log_probs), len(each.ids), list(map(token, each.ids, each.log_probs, each.top)))
        for each in scorer.token_scores(examples, logprobs)
    ]


def _as_token(fields: Mapping[str, Any]) -> Token:
    return Token(**{**fields, "top": tuple(map(_as_token, fields.get("top", ())))})
