"""A call of `eval`: evaluates each checkpoint that it names, and writes the results."""

import collections
import contextlib
import dataclasses
import functools
import itertools
import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from mtf_model.backends import hosts
from mtf_model.checkpoint.directory import is_one_step
from mtf_model.checkpoint.history import read_history
from mtf_model.checkpoint.steps import DEFAULT_STEP
from mtf_model.data.metrics import answers_in, as_compared, closest_answer
from mtf_model.data.tasks import find_task, is_mixture
from mtf_model.errors import UsageError, whole_number
from mtf_model.evaluate import choices, evaluation
from mtf_model.evaluate.evaluation import TaskExamples, TaskResult
from mtf_model.evaluate.significance import with_significance
from mtf_model.generate import checkpoint_templates
from mtf_model.io import json_files, path_guards, spreadsheets, storage
from mtf_model.io.messages import log, say_once
from mtf_model.io.tensorboard import Summaries
from mtf_model.io.text import one_line, write_text
from mtf_model.loader.loaded_model import LoadedModel
from mtf_model.loader.workspace import Workspace

_WORST = 50
_SHOWN_CHARACTERS = 1000


class _Row(NamedTuple):
    """A line of the table. `score` is the target's log-likelihood, in nats."""

    input: str
    target: str
    prediction: str | None
    score: float
    correct: bool | None


@dataclasses.dataclass(frozen=True)
class EvalRequest:
    """The options of `MtfModel.eval`. `options` has keywords of `generate`."""

    split: str
    summary_dir: storage.PathLike | None
    with_score: bool
    raises_lengths: bool
    limit: int | None
    options: Mapping[str, Any]
    draft: Any
    choice_columns: Any = None
    baseline: Any = None

    def __post_init__(self) -> None:
        if self.limit is not None:
            whole_number("limit", self.limit)
        if self.choice_columns is not None and self.with_score:
            raise UsageError("eval_with_score cannot apply with choice_columns. Leave it out.")


def evaluate_checkpoints(workspace: Workspace, task: Any, steps: Any, request: EvalRequest) -> Any:
    directory, task = workspace.directory.path, find_task(task)
    workspace.builder.join_hosts()
    folder, obstacle = hosts.broadcast("results", lambda: _results_folder(workspace, task, request))
    options = {**request.options, "draft": workspace.draft(request.draft)}
    history, provider, examples = None, None, None
    baselines: Sequence[TaskResult | None] = ()

    def evaluate(step: int) -> dict[str, Any]:
        nonlocal history, provider, examples, baselines
        # Steps of different runs may have other templates, and other held-out rows.
        if history != (history := read_history(directory, step)):
            provider, examples = (
                checkpoint_templates.for_task(directory, task, request.split, step=step),
                None,
            )
        if examples is None:
            examples = _read(workspace.loader.at(step, task=provider), provider, request, options)
            baselines = [None] * len(examples)
            if request.baseline is not None:
                baselines = _of_the_baseline(workspace, provider, request, options, examples)
        model = workspace.loader.at(step, task=provider)
        found = _evaluated(model, examples, request, options)
        with model.spec.network.bindings.active():  # For the task's `postprocess_fn`.
            results = list(map(with_significance, found, baselines))
        if folder is None:
            say_once("The examples' results are not saved. To save them, give a summary_dir.")
        elif obstacle:
            log.warning(f"The results are not saved, since {obstacle}. Give a summary_dir.")
        else:
            with model.spec.network.bindings.active():  # For the task's `postprocess_fn`.
                write = functools.partial(_write_results, folder, model.step, results)
                tables = ", ".join(hosts.broadcast("results", write))
            log.info(f"The examples, with their predictions and scores, are in {tables}.")
        metrics = evaluation.combined(results, is_mixture(provider))
        if not is_one_step(steps):
            log.info(f"Step {model.step}: {evaluation.in_brief(metrics)}")
        return {"step": model.step, **metrics}

    all_metrics = workspace.loader.for_each(steps, evaluate)
    return all_metrics[0] if is_one_step(steps) else all_metrics


def _read(
    model: LoadedModel, provider: Any, request: EvalRequest, options: Mapping[str, Any]
) -> list[TaskExamples]:
    """Returns the examples of each task, once it is known that the options apply to them."""
    examples = evaluation.read_split(model.spec, provider, request.split)
    if is_ranked := request.choice_columns is not None:
        columns = choices.parse_choice_columns(request.choice_columns)
        examples = [choices.with_choices(each, request.split, columns) for each in examples]
    given = [name for name, value in options.items() if value is not None]
    if given and (is_ranked or request.with_score or not any(e.needs_outputs for e in examples)):
        raise UsageError(
            f"{given[0]} cannot apply, since {examples[0].name} is only scored. Leave it out."
        )
    return [each.sample(request.limit) for each in examples] if request.limit else examples


def _evaluated(
    model: LoadedModel,
    examples: Sequence[TaskExamples],
    request: EvalRequest,
    options: Mapping[str, Any],
) -> list[TaskResult]:
    if request.raises_lengths:
        model = evaluation.with_room_for(model, examples)
    if request.choice_columns is not None:
        return [choices.rank(model, each) for each in examples]
    return [evaluation.evaluate(model, each, request.with_score, **options) for each in examples]


def _of_the_baseline(
    workspace: Workspace,
    provider: Any,
    request: EvalRequest,
    options: Mapping[str, Any],
    ours: Sequence[TaskExamples],
) -> list[TaskResult]:
    """Evaluates another step or another model, on the same inputs and with the same options."""
    given, step = request.baseline, DEFAULT_STEP
    with contextlib.ExitStack() as stack:
        if given == "best" or (isinstance(given, int) and not isinstance(given, bool)):
            other, step = workspace, given
        elif isinstance(given, str | os.PathLike):
            other = stack.enter_context(contextlib.closing(workspace.beside(given)))
        elif not isinstance(other := getattr(given, "_workspace", None), Workspace):  # type: ignore[assignment]
            raise UsageError(
                f"baseline={given!r} must be a step, 'best', a folder, a Hub name or an MtfModel."
            )
        found = hosts.broadcast("checkpoint", lambda: other.directory.nearest(step))
        log.info(f"The baseline is {other.directory.path}, at step {found}.")
        model = other.loader.at(found, task=provider)
        examples = _read(model, provider, request, options)
        if [each.targets for each in examples] != [each.targets for each in ours]:
            raise UsageError(
                f"baseline={given!r} makes other examples of {ours[0].name}, so the two cannot be "
                "paired. Evaluate each on its own."
            )
        # A draft changes no output, and fits only one vocabulary.
        return _evaluated(model, examples, request, {**options, "draft": None})


def _results_folder(
    workspace: Workspace, provider: Any, request: EvalRequest
) -> tuple[str | None, str | None]:
    """Returns the folder for the results, if any, and why it cannot be written, if it cannot.

    A read-only model directory can still be evaluated, but a `summary_dir` must take the results.
    """
    directory, guard = workspace.directory, workspace.guard
    if not request.summary_dir and not workspace.has_folder:
        return None, None
    folder = storage.as_path(request.summary_dir or directory.file(f"{request.split}_eval"))
    obstacle = storage.obstacle_to_writing(folder)
    if not obstacle and path_guards.is_inside(folder, directory.path):
        obstacle = guard.link_among_results(folder, provider)
    if obstacle and request.summary_dir:
        raise UsageError(f"summary_dir={folder!r} cannot be written: {obstacle}. Choose another.")
    replaced = guard.results_in(folder, provider)
    guard.check("summary_dir", replaced, task=provider, split=request.split)
    return folder, obstacle


def _write_results(folder: str, step: int, results: Sequence[TaskResult]) -> list[str]:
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
        f"_{step}_metrics.json": [json_files.dumps({"step": step, **result.metrics})],
        f"_{step}_mistakes.json": [json_files.dumps(mistakes)],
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
