"""From a call of `train` or `finetune` to a run."""

import contextlib
import dataclasses
import functools
from typing import Any

from mtf_model.backends import hosts
from mtf_model.backends.machine import new_input_workers
from mtf_model.data.tasks import find_task
from mtf_model.errors import UsageError
from mtf_model.io.messages import log
from mtf_model.io.storage import PathLike
from mtf_model.loader import context_length
from mtf_model.loader.spec import ModelSpec
from mtf_model.loader.surgery import with_added_tokens
from mtf_model.loader.workspace import Workspace
from mtf_model.train import lease
from mtf_model.train.defaults import choose_defaults, fitted_to_long_rows
from mtf_model.train.history import follow_history
from mtf_model.train.result import TrainResult
from mtf_model.train.run import Run, RunLength
from mtf_model.train.start import Pretrained, Start, find_start


def train(
    workspace: Workspace, task: Any, split: str, length: RunLength, pretrained: Pretrained | None
) -> TrainResult:
    provider, directory = find_task(task), workspace.directory
    directory.check_writable()
    workspace.builder.join_hosts()
    hosts.broadcast("lease", lambda: lease.refuse_if_held(directory.path))
    start = find_start(directory, pretrained).with_layers(workspace.builder.settings().keep_layers)
    if start.model and not start.is_resumed:
        build = functools.partial(workspace.builder.build, task=provider)
        grown = with_added_tokens(start.model, workspace.builder.settings().add_tokens, build)
        start = dataclasses.replace(start, model=grown)
    provider, history = follow_history(start, provider, split)
    spec = workspace.builder.build(start.model, task=provider)
    workspace.guard.check_saving(spec.vocabularies, provider, split)
    workspace.loader.close()
    start = _noting_given_lengths(start, spec)
    is_finetuning = length.extra or start.is_import
    weights = start.model.weights if start.model else None
    with contextlib.closing(new_input_workers()) as workers:
        if (not start.is_resumed or start.is_import) and (
            defaults := choose_defaults(spec, provider, split, is_finetuning, weights, workers)
        ):
            spec = workspace.builder.build(start.model, task=provider, defaults=defaults.bindings)
            log.info(defaults.notice)
        if not start.noted[context_length.LENGTHS_GIVEN]:
            spec = fitted_to_long_rows(spec)
        spec = dataclasses.replace(spec, history=history)
        return Run(directory, spec, start).train(provider, split, length, workers)


def _noting_given_lengths(start: Start, spec: ModelSpec) -> Start:
    """Records whether the run's lengths are the user's, since only those bind inference."""
    are_given = "sequence_length" in spec.configuration.given
    if start.is_resumed and not start.is_import:
        are_given = context_length.lengths_were_given(spec, start.record)
    return dataclasses.replace(start, noted={context_length.LENGTHS_GIVEN: are_given})


def initial_checkpoint(workspace: Workspace, given: PathLike | None) -> Pretrained | None:
    """Returns the call's `init_checkpoint`, or else the model's, if either has one."""
    source = given or workspace.builder.settings().init_checkpoint
    return Pretrained(source) if source else None


def model_to_finetune(source: PathLike | None, step: int | str) -> Pretrained:
    if source is None:
        raise UsageError("finetune needs pretrained_model_dir. Use train to start from scratch.")
    return Pretrained(source, step)
