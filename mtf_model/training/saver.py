"""Writes checkpoints in the background, one at a time."""

import concurrent.futures
import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from mtf_model.checkpoint.directory import ModelDirectory
from mtf_model.checkpoint.weights import Weights, in_memory
from mtf_model.errors import TrainingError
from mtf_model.plan.settings import Settings
from mtf_model.runtime import hosts


class Saver:
    """Saves a run's states. `describe` writes what they need beside them, before the first.

    Attributes:
        last_good: The last step whose checkpoint is known to be whole.
    """

    def __init__(
        self,
        directory: ModelDirectory,
        settings: Settings,
        describe: Callable[[], None],
        last_good: int | None,
    ) -> None:
        self.last_good = last_good
        self._directory = directory
        self._settings = settings
        self._describe = functools.cache(describe)
        self._writer = concurrent.futures.ThreadPoolExecutor(1)
        self._writing: concurrent.futures.Future[None] | None = None

    def save(self, step: int, state: Weights, record: Mapping[str, Any], keep: int | None) -> None:
        """Returns once the state is in host memory. The step `keep` is spared from removal."""
        self.wait()
        arrays = {name: state.read(name) for name in state.shapes}
        if hosts.is_chief():
            self._writing = self._writer.submit(self._write, step, arrays, record, keep)
        else:
            self.last_good = step

    def check(self) -> None:
        """Raises if a save has failed."""
        if self._writing and self._writing.done():
            self.wait()

    def wait(self) -> None:
        writing, self._writing = self._writing, None
        if writing:
            writing.result()

    def close(self) -> None:
        self._writer.shutdown()
        self.wait()

    @property
    def what_is_safe(self) -> str:
        if self.last_good is None:
            return "No checkpoint had been saved yet."
        return f"The last good checkpoint is {self._directory.prefix(self.last_good)}."

    def _write(
        self,
        step: int,
        arrays: Mapping[str, np.ndarray],
        record: Mapping[str, Any],
        keep: int | None,
    ) -> None:
        for name, array in arrays.items():
            if not np.isfinite(array).all():
                raise TrainingError(
                    f"{name} is not finite after step {step}, so that step was not saved. "
                    f"{self.what_is_safe} Lower the learning rate, and run again."
                )
        directory, settings = self._directory, self._settings
        try:
            self._describe()
            directory.save(step, in_memory("", arrays), settings.checkpoint_dtype, record)
            self.last_good = step
            if settings.keep_checkpoint_max:
                directory.keep_only(settings.keep_checkpoint_max, step, keep)
        except OSError as error:
            raise TrainingError(
                f"Step {step} could not be saved in {directory.path}: {error}. {self.what_is_safe} "
                "Free some space or set keep_checkpoint_max, and run again."
            ) from None
