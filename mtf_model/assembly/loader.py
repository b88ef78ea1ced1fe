"""Opens a directory's checkpoints for inference, and reuses the last while nothing has changed."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

from mtf_model.assembly.loaded_model import LoadedModel, ProgramCache
from mtf_model.assembly.spec_builder import SpecBuilder
from mtf_model.checkpoint.directory import ModelDirectory
from mtf_model.errors import UsageError
from mtf_model.plan.batch import parse_lengths
from mtf_model.runtime import hosts

# In a checkpoint's record, if the run's lengths were chosen to fit its data: those for other data.
INFERENCE_LENGTHS = "inference_lengths"


class ModelLoader:
    def __init__(self, directory: ModelDirectory, builder: SpecBuilder) -> None:
        self._directory, self._builder = directory, builder
        self._programs = ProgramCache(directory.path)
        self._last: tuple[object, LoadedModel] | None = None

    def one(self, checkpoint_step: Any, vocabulary: Any = None) -> LoadedModel:
        self._builder.join_hosts()
        step = hosts.decide("checkpoint", lambda: self._directory.nearest(checkpoint_step))
        return self._open(step, vocabulary, None)

    def each(
        self, checkpoint_steps: Any, vocabulary: Any = None, task: Any = None
    ) -> Iterator[LoadedModel]:
        return (self._open(step, vocabulary, task) for step in self.steps(checkpoint_steps))

    def steps(self, checkpoint_steps: Any) -> Iterator[int]:
        """Yields the steps as the chief finds them, since a trainer may be saving meanwhile."""
        self._builder.join_hosts()
        found = functools.cache(lambda: self._directory.select(checkpoint_steps))
        while (step := hosts.decide("checkpoint", lambda: next(found(), None))) is not None:
            yield step

    def close(self) -> None:
        self._last = None
        self._programs.close()

    def _open(self, step: int, vocabulary: Any, task: Any) -> LoadedModel:
        given = (self._builder.given.request(), type(vocabulary), vocabulary, task)
        key, last = (step, self._directory.contents(step), given), self._last
        if last and last[0] == key:
            return last[1]
        trained = self._directory.open(step)
        if task is None and trained.config:
            trained = dataclasses.replace(trained, config=trained.config.for_the_model_alone())
        spec = self._builder.build(trained, vocabulary, task)
        if "sequence_length" in spec.configuration.remembered:
            with contextlib.suppress(UsageError):  # Inference can do without a damaged record.
                if lengths := self._directory.record(step).get(INFERENCE_LENGTHS):
                    spec = spec.with_lengths(parse_lengths(lengths))
        loaded = LoadedModel(spec, trained.weights, step, self._programs)
        self._last = (key, loaded)
        return loaded
