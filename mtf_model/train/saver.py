"""Writes checkpoints in the background, one at a time.

Each host writes the slices that it holds. Once all have, the chief joins them into one checkpoint.
Every host learns the outcome, so all agree on which step is the last good one.
"""

import concurrent.futures
import functools
import math
import time
from collections.abc import Callable, Mapping, Set
from typing import Any

import numpy as np

from mtf_model.backends import hosts
from mtf_model.checkpoint import shards
from mtf_model.checkpoint.bundle import read_bundle
from mtf_model.checkpoint.directory import ModelDirectory
from mtf_model.config.settings import Settings
from mtf_model.errors import HostLostError
from mtf_model.models.weights import Part, Weights, whole_box
from mtf_model.train.failures import DivergedError, RunStoppedError
from mtf_model.train.start import Start

_TOPIC = "save"

_Groups = list[dict[Part, np.ndarray]]


class Saver:
    """Saves a run's states. `describe` writes what they need beside them, before the first.

    `before_commit` is called in the background, just before each becomes the latest.

    A save that only the clock asked for is temporary: the next one removes it, and it does not
    count toward `keep_checkpoint_max`.

    Attributes:
        last_good: The last step whose checkpoint is known to be whole.
    """

    def __init__(
        self,
        directory: ModelDirectory,
        settings: Settings,
        describe: Callable[[], None],
        start: Start,
        before_commit: Callable[[], None],
    ) -> None:
        self.last_good = start.step if start.is_resumed else None
        self._temporary = set(start.record.get("temporary_steps", ()))
        self._last_began, self._seconds_to_write = time.monotonic(), 0.0
        self._before_commit = before_commit
        self._directory = directory
        self._settings = settings
        self._describe = functools.cache(describe)
        self._writer = concurrent.futures.ThreadPoolExecutor(1)
        self._copied: int | None = None
        self._writing: concurrent.futures.Future[None] | None = None

    @property
    def is_overdue(self) -> bool:
        """Whether a save must begin now, to be on disk `save_checkpoints_secs` after the last."""
        is_busy = self._writing is not None and not self._writing.done()
        seconds = time.monotonic() - self._last_began + self._seconds_to_write
        return not is_busy and seconds >= self._settings.save_checkpoints_secs

    def save(
        self,
        step: int,
        state: Weights,
        record: Mapping[str, Any],
        keep: Set[int],
        is_temporary: bool,
    ) -> None:
        """Returns once this host's share is in its memory. The steps in `keep` are never removed.

        Saving a step again changes only its record, and what is kept. Every host must call this.
        """
        self.wait()
        self._temporary = self._temporary - {step} | ({step} if is_temporary else set())
        record = {**record, "temporary_steps": sorted(self._temporary)}
        copied: concurrent.futures.Future[_Groups] | None = None
        if step != self._copied:
            self._copied, copied = step, concurrent.futures.Future()
            self._last_began = time.monotonic()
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
        keep: Set[int],
    ) -> None:
        directory = self._directory
        if copied:
            if name := max(hosts.all_gather(_TOPIC, lambda: _not_finite(copied.result()))):
                raise DivergedError(
                    f"{name} is not finite after step {step}, so that step was not saved.", step - 1
                )
            self._persist(
                step, lambda: self._write_files(step, copied.result(), shapes, record, keep)
            )
            self.last_good, self._seconds_to_write = step, time.monotonic() - self._last_began
        elif self.last_good == step:  # Or else the step itself could not be saved.
            self._persist(step, lambda: _on_process_0(directory.save_record, step, record))
        if (self._settings.keep_checkpoint_max or self._temporary) and self.last_good == step:

            def remove() -> None:
                directory.remove_steps(self._surplus(step, keep), step)

            self._persist(step, lambda: _on_process_0(remove))
            self._temporary &= {step}

    def _surplus(self, latest: int, keep: Set[int]) -> set[int]:
        """Returns the earlier steps that are temporary, or beyond `keep_checkpoint_max`."""
        earlier = {step for step in self._directory.steps() if step < latest}
        counted = sorted((earlier | {latest}) - self._temporary)
        most = self._settings.keep_checkpoint_max or len(counted)
        return earlier - {*counted[-most:], *keep}

    def _write_files(
        self,
        step: int,
        groups: _Groups,
        shapes: shards.Shapes,
        record: Mapping[str, Any],
        keep: Set[int],
    ) -> None:
        directory, settings = self._directory, self._settings

        def write_share() -> list[str]:
            parts, own_step = (
                [group.items() for group in groups],
                step if hosts.is_process_0() else None,
            )
            prefix, dtype = directory.prefix(step), settings.checkpoint_dtype
            return shards.write_shards(prefix, parts, shapes, dtype, own_step)

        def commit(written: list[list[str]]) -> None:
            self._describe()
            self._before_commit()
            leaving = self._surplus(step, keep)
            directory.commit(step, [name for names in written for name in names], record, leaving)

        try:
            _on_process_0(commit, hosts.all_gather(_TOPIC, write_share))
        except HostLostError:
            raise
        except Exception:
            _on_process_0(directory.abandon, step)
            raise

    def _persist(self, step: int, write: Callable[[], None]) -> None:
        """Stops the run if a write fails. `storage` has retried any transient error by then."""
        try:
            write()
        except OSError as error:
            raise RunStoppedError(
                f"Step {step} could not be saved in {self._directory.path}: {error}.",
                "Check the connection, or free some space or set keep_checkpoint_max, and run "
                "again.",
            ) from None


def _on_process_0(work: Callable[..., None], *arguments: Any) -> None:
    hosts.broadcast(_TOPIC, lambda: work(*arguments))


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
