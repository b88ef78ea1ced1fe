"""From a call of `train` or `finetune` to a run."""

import contextlib
import dataclasses
import functools
from typing import Any

from mtf_model.assembly.added_tokens import with_added_tokens
from mtf_model.assembly.workspace import Workspace
from mtf_model.data.tasks import find_task
from mtf_model.errors import UsageError
from mtf_model.runtime import hosts
from mtf_model.runtime.host_crew import new_crew
from mtf_model.system.notices import log
from mtf_model.system.storage import PathLike
from mtf_model.training import lease
from mtf_model.training.defaults import choose_defaults
from mtf_model.training.history import follow_history
from mtf_model.training.run import Run, RunLength
from mtf_model.training.start import Pretrained, find_start


def train(
    workspace: Workspace, task: Any, split: str, length: RunLength, pretrained: Pretrained | None
) -> None:
    provider, directory = find_task(task), workspace.directory
    directory.check_writable()
    workspace.builder.join_hosts()
    hosts.decide("lease", lambda: lease.refuse_if_held(directory.path))
    start = find_start(directory, pretrained).with_layers(workspace.builder.settings().keep_layers)
    if start.model and not start.is_resumed:
        build = functools.partial(workspace.builder.build, task=provider)
        grown = with_added_tokens(start.model, workspace.builder.settings().add_tokens, build)
        start = dataclasses.replace(start, model=grown)
    provider, history = follow_history(start, provider, split)
    spec = workspace.builder.build(start.model, task=provider)
    workspace.guard.check_saving(spec.vocabularies, provider, split)
    workspace.loader.close()
    is_finetuning = length.extra or start.is_import
    weights = start.model.weights if start.model else None
    with contextlib.closing(new_crew()) as crew:
        if (not start.is_resumed or start.is_import) and (
            defaults := choose_defaults(spec, provider, split, is_finetuning, weights, crew)
        ):
            spec = workspace.builder.build(start.model, task=provider, defaults=defaults.bindings)
            start = start.with_inference_lengths(defaults.inference_lengths)
            log.info(defaults.notice)
        elif "sequence_length" in spec.configuration.given:
            start = start.with_inference_lengths(None)
        Run(directory, spec, start, history).train(provider, split, length, crew)


def initial_checkpoint(workspace: Workspace, given: PathLike | None) -> Pretrained | None:
    """Returns the call's `init_checkpoint`, or else the model's, if either has one."""
    source = given or workspace.builder.settings().init_checkpoint
    return Pretrained(source) if source else None


def model_to_finetune(source: PathLike | None, step: int | str) -> Pretrained:
    if source is None:
        raise UsageError("finetune needs pretrained_model_dir. Use train to start from scratch.")
    return Pretrained(source, step)
