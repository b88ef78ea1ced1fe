"""A call of `score`: scores texts or a task with each checkpoint that it names."""

import dataclasses
import functools
import os
from typing import Any

from mtf_model.assembly.loaded_model import LoadedModel
from mtf_model.assembly.workspace import Workspace
from mtf_model.checkpoint.directory import is_one_step
from mtf_model.data.files.reading import Reading
from mtf_model.data.tasks import find_task
from mtf_model.errors import UsageError
from mtf_model.inference import evaluation, scoring, templating
from mtf_model.runtime import hosts
from mtf_model.system import storage, text


@dataclasses.dataclass(frozen=True)
class ScoreRequest:
    """What `MtfModel.score` is to score, and where the scores go."""

    inputs: scoring.Texts | None
    targets: scoring.Texts | None
    task: Any
    split: str | None
    scores_file: storage.PathLike | None
    reading: Reading

    def __post_init__(self) -> None:
        has_task = self.task is not None
        if has_task == (self.targets is not None) or (has_task and self.inputs is not None):
            raise UsageError("Give score either inputs and targets, or mixture_or_task_name.")

    @property
    def files(self) -> list[storage.PathLike]:
        return [side for side in (self.inputs, self.targets) if isinstance(side, str | os.PathLike)]


def score_checkpoints(
    workspace: Workspace, steps: Any, vocabulary: Any, request: ScoreRequest
) -> Any:
    directory, split = workspace.directory.path, request.split or "validation"
    provider, pairs = None, []
    if request.task is None:
        texts = templating.for_scoring(directory, request.inputs, request.targets, request.reading)
        pairs = scoring.pair_up(*texts)
    else:
        provider = templating.for_task(directory, find_task(request.task), split, request.reading)
    prefix = storage.as_path(request.scores_file) if request.scores_file else None
    if prefix:
        text.check_writable(f"{prefix}.scores")

    def score(step: int) -> Any:
        model = workspace.loader.at(step, vocabulary, provider)
        stem = f"{prefix}-{model.step}" if prefix and not is_one_step(steps) else prefix
        written = [f"{stem}.{end}" for end in ("scores", "targets", "lengths")] if stem else []
        workspace.guard.check("scores_file", written, request.files, vocabulary, provider, split)
        if provider is None:
            scored = scoring.score_texts(model, pairs)
        else:
            scored = _score_task(model, provider, split)
        if stem:
            hosts.decide("results", functools.partial(scored.write, stem))
        return scored.scores, scored.targets

    results = workspace.loader.for_each(steps, score)
    return results[0] if is_one_step(steps) else results


def _score_task(model: LoadedModel, provider: Any, split: str) -> scoring.Scored:
    tasks = evaluation.read_split(model.spec, provider, split)
    tokens = [example for task in tasks for example in task.tokens]
    return scoring.score_tokens(model, tokens, [text for task in tasks for text in task.targets])
