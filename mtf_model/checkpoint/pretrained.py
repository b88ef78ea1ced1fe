"""Finds the model that a run starts from: a directory, a checkpoint, or a name on the Hub."""

import contextlib
import dataclasses
import functools
import os
from typing import Any

from mtf_model.checkpoint import huggingface, peft
from mtf_model.checkpoint.directory import ModelDirectory
from mtf_model.checkpoint.steps import DEFAULT_STEP
from mtf_model.checkpoint.trained_model import TrainedModel
from mtf_model.config.precedence import SavedConfig
from mtf_model.errors import UsageError, suggestion
from mtf_model.io import hub, storage
from mtf_model.tokenizers.vocabularies import is_hub_name


def open_pretrained(
    source: storage.PathLike, step: int | str = DEFAULT_STEP, refresh: bool = False
) -> TrainedModel:
    """Opens a model directory at a step, a `model.ckpt-N` prefix, or a Hugging Face or PEFT model.

    With `refresh`, the Hub is asked for its latest revision even if the cache has one.
    """
    name = storage.as_path(source)
    directory = ModelDirectory(name)
    if directory.steps():
        model = directory.open(found := directory.nearest(step), pretrained=True)
        with contextlib.suppress(UsageError):  # The weights are of use without their record.
            model = dataclasses.replace(model, base=directory.record(found).get("base"))
        return model
    if step not in (DEFAULT_STEP, -1, 0):
        raise UsageError(
            f"pretrained_checkpoint_step={step} needs a model directory with checkpoints, and "
            f"{name!r} is not one. Leave the step out."
        )
    prefix = name.removesuffix(".index")
    if storage.exists(f"{prefix}.index"):
        return ModelDirectory(os.path.dirname(prefix) or ".").open_prefix(prefix, pretrained=True)
    if peft.is_in(name):  # An adapter may have its base's config.json beside it.
        return peft.open_peft(name, name, refresh)
    if storage.exists(directory.file(huggingface.CONFIG)):
        return dataclasses.replace(huggingface.open_huggingface(name, name), base=origin_name(name))
    if storage.exists(name):
        raise UsageError(
            f"The pretrained model {name!r} has neither model.ckpt-N files nor a Hugging Face "
            f"{huggingface.CONFIG}. Name the folder that holds them."
        )
    if not isinstance(source, str) or not is_hub_name(name):
        folder, last = os.path.split(name)
        nearest = suggestion(last, storage.names_in(folder))
        raise UsageError(
            f"The pretrained model {name!r} does not exist.{nearest} Give a model directory, a "
            f"checkpoint, or a Hub name such as {hub.T5_SMALL!r}."
        )
    if adapter := peft.download(name, refresh):
        return peft.open_peft(adapter, name, refresh)
    model = huggingface.open_huggingface(huggingface.download(name, refresh), name)
    return dataclasses.replace(model, base=name)


def origin_name(source: storage.PathLike) -> str:
    """Returns a name for a pretrained model that is the same however its path is spelt."""
    name = storage.as_path(source)
    is_here = storage.is_local(name) and (os.path.exists(name) or os.path.exists(f"{name}.index"))
    return os.path.realpath(name) if is_here else name.rstrip("/")


class PretrainedDirectory(ModelDirectory):
    """Shows a Hugging Face or PEFT model as a read-only model directory with one checkpoint.

    The weights are read from the model's own files, so running it makes no second copy of them.
    Its `path` is the user's name for the model, which may be a name on the Hub.
    """

    def __init__(self, source: storage.PathLike) -> None:
        super().__init__(source)
        self._source = source

    @functools.cached_property
    def _model(self) -> TrainedModel:
        return open_pretrained(self._source)

    def steps(self) -> list[int]:
        return [self._model.step]

    def open(self, step: int, pretrained: bool = False) -> TrainedModel:
        return self._model

    def config(self, pretrained: bool = False) -> SavedConfig | None:
        return self._model.config

    def record(self, step: int) -> dict[str, Any]:
        """Returns what an import of the model would record."""
        base = {"base": self._model.base} if self._model.base else {}
        return {"run_start": 0, "origin": origin_name(self._source), **base}

    def check_writable(self) -> None:
        raise UsageError(
            f"{self.path} was opened with from_pretrained, which gives it no folder to save in. To "
            f"train it, call MtfModel(FOLDER).finetune(task, pretrained={self.path!r}, epochs=N)."
        )


def directory_of(source: storage.PathLike) -> ModelDirectory:
    """Returns a directory that runs anything which `open_pretrained` opens."""
    if not isinstance(source, str | os.PathLike) or not os.fspath(source):
        raise UsageError(
            f"pretrained={source!r} must be a folder, or a Hub name such as {hub.T5_SMALL!r}."
        )
    directory = ModelDirectory(source)
    return directory if directory.steps() else PretrainedDirectory(source)
