"""Opens a directory's checkpoints for inference, and reuses the last while nothing has changed."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, TypeVar

from mtf_model.assembly import context_length
from mtf_model.assembly.loaded_model import LoadedModel, ProgramCache
from mtf_model.assembly.spec_builder import SpecBuilder
from mtf_model.checkpoint.bundle import DamagedCheckpointError
from mtf_model.checkpoint.directory import ModelDirectory, is_open_ended
from mtf_model.runtime import hosts
from mtf_model.system.notices import log

_Result = TypeVar("_Result")


class ModelLoader:
    def __init__(self, directory: ModelDirectory, builder: SpecBuilder) -> None:
        self._directory, self._builder = directory, builder
        self._programs = ProgramCache(directory.path)
        self._last: tuple[object, LoadedModel] | None = None

    def one(self, checkpoint_step: Any, vocabulary: Any = None) -> LoadedModel:
        self._builder.join_hosts()
        step = hosts.broadcast("checkpoint", lambda: self._directory.nearest(checkpoint_step))
        return self.at(step, vocabulary)

    def for_each(self, checkpoint_steps: Any, work: Callable[[int], _Result]) -> list[_Result]:
        """Calls `work` on each step as the chief finds it, since a trainer may be saving meanwhile.

        If the trainer removes a step that is not yet read, "all" and None go on without it.
        """
        self._builder.join_hosts()
        found = functools.cache(lambda: self._directory.select(checkpoint_steps))
        results = []
        while (step := hosts.broadcast("checkpoint", lambda: next(found(), None))) is not None:
            try:
                if not self._is_removed(step):
                    results.append(work(step))
                    continue
            except DamagedCheckpointError:
                # Other hosts may have read their slices in time, and be inside a step.
                if hosts.count() > 1 or not self._is_removed(step):
                    raise
            problem = f"Step {step} was removed from {self._directory.path} before it was read"
            advice = "To keep it, raise the trainer's keep_checkpoint_max."
            if not is_open_ended(checkpoint_steps):
                raise DamagedCheckpointError(f"{problem}. {advice}")
            log.warning(f"{problem}, so it is left out. {advice}")
        return results

    def close(self) -> None:
        self._last = None
        self._programs.close()

    def at(self, step: int, vocabulary: Any = None, task: Any = None) -> LoadedModel:
        given = (self._builder.given.request(), type(vocabulary), vocabulary, task)
        key, last = (step, self._directory.contents(step), given), self._last
        if last and last[0] == key:
            return last[1]
        trained = self._directory.open(step)
        if task is None and trained.config:
            trained = dataclasses.replace(trained, config=trained.config.for_the_model_alone())
        spec = self._builder.build(trained, vocabulary, task)
        spec = context_length.for_inference(spec, self._directory, step)
        loaded = LoadedModel(spec, trained.weights, step, self._programs)
        self._last = (key, loaded)
        return loaded

    def _is_removed(self, step: int) -> bool:
        return hosts.broadcast("checkpoint", lambda: step not in self._directory.steps())
