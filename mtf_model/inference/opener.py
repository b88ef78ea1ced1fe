"""Opens a directory's checkpoints for inference, and skips that while nothing has changed."""

import dataclasses
from collections.abc import Iterator
from typing import Any

from mtf_model.checkpoint.directory import ModelDirectory
from mtf_model.inference.loaded import Loaded, Runners
from mtf_model.preparer import Preparer


class Opener:
    def __init__(self, directory: ModelDirectory, preparer: Preparer) -> None:
        self._directory, self._preparer = directory, preparer
        self._runners = Runners(directory.path)
        self._last: tuple[object, Loaded] | None = None

    def one(self, checkpoint_step: Any, vocabulary: Any = None) -> Loaded:
        return self._open(self._directory.nearest(checkpoint_step), vocabulary, None)

    def each(
        self, checkpoint_steps: Any, vocabulary: Any = None, task: Any = None
    ) -> Iterator[Loaded]:
        steps = self._directory.select(checkpoint_steps)
        return (self._open(step, vocabulary, task) for step in steps)

    def close(self) -> None:
        self._last = None
        self._runners.close()

    def _open(self, step: int, vocabulary: Any, task: Any) -> Loaded:
        given = (self._preparer.given.request(), type(vocabulary), vocabulary, task)
        key, last = (step, self._directory.contents(step), given), self._last
        if last and last[0] == key:
            return last[1]
        trained = self._directory.open(step)
        if task is None and trained.config:
            trained = dataclasses.replace(trained, config=trained.config.for_the_model_alone())
        prepared = self._preparer.prepare(trained, vocabulary, task)
        loaded = Loaded(prepared, trained.weights, step, self._runners)
        self._last = (key, loaded)
        return loaded
