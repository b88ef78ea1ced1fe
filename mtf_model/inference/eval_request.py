"""A call of `eval`: evaluates each checkpoint that it names, and saves the results."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

from mtf_model.assembly.workspace import Workspace
from mtf_model.checkpoint.directory import is_one_step
from mtf_model.checkpoint.history import read_history
from mtf_model.data.tasks import find_task, is_mixture
from mtf_model.errors import UsageError, whole_number
from mtf_model.inference import evaluation, templating
from mtf_model.inference.results import write_results
from mtf_model.runtime import hosts
from mtf_model.system import confinement, storage
from mtf_model.system.notices import log, say_once


@dataclasses.dataclass(frozen=True)
class EvalRequest:
    """The options of `MtfModel.eval`. `decoding` has keywords of `generate`."""

    split: str
    summary_dir: storage.PathLike | None
    with_score: bool
    raises_lengths: bool
    limit: int | None
    decoding: Mapping[str, Any]
    draft: Any

    def __post_init__(self) -> None:
        if self.limit is not None:
            whole_number("limit", self.limit)


def evaluate_checkpoints(workspace: Workspace, task: Any, steps: Any, request: EvalRequest) -> Any:
    directory, task = workspace.directory.path, find_task(task)
    workspace.builder.join_hosts()
    folder, obstacle = hosts.broadcast("results", lambda: _results_folder(workspace, task, request))
    decoding = {**request.decoding, "draft": workspace.draft(request.draft)}
    history, provider, examples = None, None, None

    def evaluate(step: int) -> dict[str, Any]:
        nonlocal history, provider, examples
        # Steps of different runs may have other templates, and other held-out rows.
        if history != (history := read_history(directory, step)):
            provider, examples = (
                templating.for_task(directory, task, request.split, step=step),
                None,
            )
        model = workspace.loader.at(step, task=provider)
        if examples is None:
            examples = evaluation.read_split(model.spec, provider, request.split)
            if request.limit:
                examples = [each.sample(request.limit) for each in examples]
            _check_that_controls_apply(decoding, examples, request.with_score)
        if request.raises_lengths:
            model = evaluation.with_room_for(model, examples)
        results = [evaluation.evaluate(model, e, request.with_score, **decoding) for e in examples]
        if folder is None:
            say_once("The examples' results are not saved. To save them, give a summary_dir.")
        elif obstacle:
            log.warning(f"The results are not saved, since {obstacle}. Give a summary_dir.")
        else:
            with model.spec.network.bindings.active():  # For the task's `postprocess_fn`.
                write = functools.partial(write_results, folder, model.step, results)
                tables = ", ".join(hosts.broadcast("results", write))
            log.info(f"The examples, with their predictions and scores, are in {tables}.")
        metrics = evaluation.combined(results, is_mixture(provider))
        if not is_one_step(steps):
            log.info(f"Step {model.step}: {evaluation.in_brief(metrics)}")
        return {"step": model.step, **metrics}

    all_metrics = workspace.loader.for_each(steps, evaluate)
    return all_metrics[0] if is_one_step(steps) else all_metrics


def _check_that_controls_apply(
    decoding: Mapping[str, Any], examples: list[evaluation.TaskExamples], with_score: bool
) -> None:
    given = [name for name, value in decoding.items() if value is not None]
    if given and (with_score or not any(each.needs_outputs for each in examples)):
        raise UsageError(
            f"{given[0]} cannot apply, since {examples[0].name} is only scored. Leave it out."
        )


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
    if not obstacle and confinement.is_inside(folder, directory.path):
        obstacle = guard.link_among_results(folder, provider)
    if obstacle and request.summary_dir:
        raise UsageError(f"summary_dir={folder!r} cannot be written: {obstacle}. Choose another.")
    replaced = guard.results_in(folder, provider)
    guard.check("summary_dir", replaced, task=provider, split=request.split)
    return folder, obstacle
