"""Writes checkpoints in the background, one at a time."""

import concurrent.futures
import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from mtf_model.checkpoint.bundle import read_bundle
from mtf_model.checkpoint.directory import ModelDirectory
from mtf_model.graph.weights import Weights, in_memory
from mtf_model.plan.settings import Settings
from mtf_model.runtime import hosts
from mtf_model.system.notices import log
from mtf_model.training.failures import DivergedError, RunStoppedError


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
        self._copied: int | None = None
        self._writing: concurrent.futures.Future[None] | None = None

    def save(self, step: int, state: Weights, record: Mapping[str, Any], keep: int | None) -> None:
        """Returns once the state is in host memory. The step `keep` is spared from removal.

        Saving a step again changes only its record, and what is kept.
        """
        self.wait()
        arrays = None
        if step != self._copied:
            arrays = {name: state.read(name) for name in state.shapes}
            self._copied = step
        self._writing = self._writer.submit(self._write, step, arrays, record, keep)

    def latest(self) -> tuple[int, Weights] | None:
        """Opens the directory's last checkpoint, which is the same one for every host."""
        step = self._directory.latest_step()
        return None if step is None else (step, read_bundle(self._directory.prefix(step)).weights)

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
        arrays: Mapping[str, np.ndarray] | None,
        record: Mapping[str, Any],
        keep: int | None,
    ) -> None:
        if arrays is None and self.last_good != step:
            return  # The step itself could not be saved.
        for name, array in (arrays or {}).items():
            if not np.isfinite(array).all():
                raise DivergedError(
                    f"{name} is not finite after step {step}, so that step was not saved.", step - 1
                )
        if not hosts.is_chief():
            self.last_good = step
            return
        try:
            self._write_files(step, arrays, record, keep)
        except OSError as passing:
            # Network drives and object stores fail now and then, and this may be the last step.
            try:
                self._write_files(step, arrays, record, keep)
            except OSError as error:
                raise RunStoppedError(
                    f"Step {step} could not be saved in {self._directory.path}: {error}.",
                    "Free some space or set keep_checkpoint_max, and run again.",
                ) from None
            log.warning(f"Step {step} was saved at the second attempt. The first gave: {passing}.")

    def _write_files(
        self,
        step: int,
        arrays: Mapping[str, np.ndarray] | None,
        record: Mapping[str, Any],
        keep: int | None,
    ) -> None:
        directory, settings = self._directory, self._settings
        if arrays is None:
            directory.save_record(step, record)
        else:
            self._describe()
            directory.save(step, in_memory("", arrays), settings.checkpoint_dtype, record)
            self.last_good = step
        if settings.keep_checkpoint_max:
            directory.keep_only(settings.keep_checkpoint_max, step, keep)
