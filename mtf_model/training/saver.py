"""Writes checkpoints in the background, one at a time.

Each host writes the slices that it holds. Once all have, the chief joins them into one checkpoint.
Every host learns the outcome, so all agree on which step is the last good one.
"""

import concurrent.futures
import functools
import math
import time
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from mtf_model.checkpoint import shards
from mtf_model.checkpoint.bundle import read_bundle
from mtf_model.checkpoint.directory import ModelDirectory
from mtf_model.errors import HostLostError
from mtf_model.graph.parts import Part, whole_box
from mtf_model.graph.weights import Weights
from mtf_model.plan.settings import Settings
from mtf_model.runtime import hosts
from mtf_model.system import storage
from mtf_model.system.notices import log
from mtf_model.training.failures import DivergedError, RunStoppedError

_TOPIC = "save"

_Groups = list[dict[Part, np.ndarray]]


class Saver:
    """Saves a run's states. `describe` writes what they need beside them, before the first.

    `before_commit` is called in the background, just before each becomes the latest.

    Attributes:
        last_good: The last step whose checkpoint is known to be whole.
    """

    def __init__(
        self,
        directory: ModelDirectory,
        settings: Settings,
        describe: Callable[[], None],
        last_good: int | None,
        before_commit: Callable[[], None],
    ) -> None:
        self.last_good = last_good
        self._before_commit = before_commit
        self._directory = directory
        self._settings = settings
        self._describe = functools.cache(describe)
        self._writer = concurrent.futures.ThreadPoolExecutor(1)
        self._copied: int | None = None
        self._writing: concurrent.futures.Future[None] | None = None

    def save(self, step: int, state: Weights, record: Mapping[str, Any], keep: int | None) -> None:
        """Returns once this host's share is in its memory. The step `keep` is spared from removal.

        Saving a step again changes only its record, and what is kept. Every host must call this.
        """
        self.wait()
        copied: concurrent.futures.Future[_Groups] | None = None
        if step != self._copied:
            self._copied, copied = step, concurrent.futures.Future()
            try:
                copied.set_result(_share_of(state))
            except Exception as error:
                copied.set_exception(error)  # The writer raises it, on every host.
        self._writing = self._writer.submit(self._write, step, copied, state.shapes, record, keep)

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
        copied: concurrent.futures.Future[_Groups] | None,
        shapes: shards.Shapes,
        record: Mapping[str, Any],
        keep: int | None,
    ) -> None:
        directory, most = self._directory, self._settings.keep_checkpoint_max
        if copied:
            if name := max(hosts.each(_TOPIC, lambda: _not_finite(copied.result()))):
                raise DivergedError(
                    f"{name} is not finite after step {step}, so that step was not saved.", step - 1
                )
            self._persist(
                step, lambda: self._write_files(step, copied.result(), shapes, record, keep)
            )
            self.last_good = step
        elif self.last_good == step:  # Or else the step itself could not be saved.
            self._persist(step, lambda: _by_the_chief(directory.save_record, step, record))
        if most and self.last_good == step:
            self._persist(step, lambda: _by_the_chief(directory.keep_only, most, step, keep))

    def _write_files(
        self,
        step: int,
        groups: _Groups,
        shapes: shards.Shapes,
        record: Mapping[str, Any],
        keep: int | None,
    ) -> None:
        directory, settings = self._directory, self._settings

        def write_share() -> list[str]:
            parts, own_step = (
                [group.items() for group in groups],
                step if hosts.is_chief() else None,
            )
            prefix, dtype = directory.prefix(step), settings.checkpoint_dtype
            return shards.write_shards(prefix, parts, shapes, dtype, own_step)

        def commit(written: list[list[str]]) -> None:
            self._describe()
            self._before_commit()
            most = settings.keep_checkpoint_max
            leaving = directory.surplus(most, step, keep) if most else ()
            directory.commit(step, [name for names in written for name in names], record, leaving)

        try:
            _by_the_chief(commit, hosts.each(_TOPIC, write_share))
        except HostLostError:
            raise
        except Exception:
            _by_the_chief(directory.abandon, step)
            raise

    def _persist(self, step: int, write: Callable[[], None]) -> None:
        """Network drives and object stores fail now and then, and this may be the last step."""
        failures: list[OSError] = []
        for seconds in (0, *storage.SECONDS_BETWEEN_ATTEMPTS[:2]):
            time.sleep(seconds)
            try:
                write()
            except OSError as error:
                failures.append(error)
                continue
            if failures:
                log.warning(
                    f"Step {step} was saved at a later attempt. The first gave: {failures[0]}."
                )
            return
        raise RunStoppedError(
            f"Step {step} could not be saved in {self._directory.path}: {failures[-1]}.",
            "Check the connection, or free some space or set keep_checkpoint_max, and run again.",
        )


def _by_the_chief(work: Callable[..., None], *arguments: Any) -> None:
    hosts.decide(_TOPIC, lambda: work(*arguments))


def _share_of(state: Weights) -> _Groups:
    """Copies what this host is to save. Of a state that every host can read, it takes a share."""
    if state.share:
        return state.share(state.shapes)
    loads, mine = [0] * hosts.count(), []
    for name, shape in state.shapes.items():
        writer = loads.index(min(loads))
        loads[writer] += math.prod(shape)
        if writer == hosts.index():
            mine.append(Part(name, whole_box(shape)))
    return [dict(state.parts(mine))]


def _not_finite(groups: _Groups) -> str:
    """Returns the name of a variable that has a NaN or an infinity, or else an empty one."""
    values = (pair for group in groups for pair in group.items())
    return next((part.name for part, value in values if not np.isfinite(value).all()), "")
