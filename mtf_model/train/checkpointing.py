"""Saves a run's checkpoints in the background, one at a time, and removes the old ones.

Each host writes the slices that it holds. Once all have, process 0 joins the slices into one
checkpoint. Every host learns the outcome, so all agree on which step is the last good one.
"""

import concurrent.futures
import math
import os
import shutil
import time
from collections.abc import Callable, Mapping, Set
from typing import Any

import numpy as np
import psutil

from mtf_model.backends import hosts
from mtf_model.checkpoint import shards
from mtf_model.checkpoint.bundle import read_bundle
from mtf_model.data.stream import Position
from mtf_model.errors import HostLostError, UsageError
from mtf_model.io import storage
from mtf_model.models.weights import Part, Weights, fitted, whole_box
from mtf_model.parallel.precision import BYTES
from mtf_model.train.failures import DivergedError, RunStoppedError
from mtf_model.train.frozen import FrozenWeights
from mtf_model.train.result import TrainResult
from mtf_model.train.run import Run
from mtf_model.train.validation import best_steps

_TOPIC = "save"

# The slices that one host saves, in groups that go to separate files.
_Groups = list[dict[Part, np.ndarray]]


class Checkpointer:
    """Knows when a run's checkpoints are due, and saves them asynchronously.

    A save that only `save_checkpoints_secs` asked for is temporary: the next save removes it, and
    it does not count toward `keep_checkpoint_max`. A best step is never removed.

    Args:
        run: The run to save.
        before_commit: Is called in the background, just before a checkpoint becomes the latest.

    Attributes:
        result: Describes the last step that was saved.
    """

    def __init__(self, run: Run, before_commit: Callable[[], None]) -> None:
        self.result = TrainResult(run.start.step)
        self._run, self._directory, self._settings = run, run.directory, run.settings
        self._before_commit = before_commit
        self._frozen = run.frozen
        self._has_written_config = False
        self._temporary = set(run.start.record.get("temporary_steps", ()))
        self._positions: dict[int, Position] = {}
        self._last_began, self._seconds_to_write = time.monotonic(), 0.0
        # The last step that was copied to the host, and the last that is known to be on disk.
        self._last_copied: int | None = None
        self._last_written = run.start.step if run.start.is_resumed else None
        self._writer = concurrent.futures.ThreadPoolExecutor(1)
        self._writing: concurrent.futures.Future[None] | None = None

    def is_scheduled(self, previous_step: int, step: int) -> bool:
        """Whether the run has ended, or has passed a multiple of `save_checkpoints_steps`."""
        every = self._settings.save_checkpoints_steps
        return step >= self._run.last_step or step // every > previous_step // every

    @property
    def is_overdue(self) -> bool:
        """Whether a save must begin now, to be on disk `save_checkpoints_secs` after the last."""
        is_busy = self._writing is not None and not self._writing.done()
        seconds = time.monotonic() - self._last_began + self._seconds_to_write
        return not is_busy and seconds >= self._settings.save_checkpoints_secs

    def save(
        self,
        step: int,
        weights: Weights,
        position: Position | None,
        loss: float | None,
        is_temporary: bool,
    ) -> None:
        """Copies this host's slices to its memory, and returns while they are being written.

        Every host must call this. Saving a step again rewrites its record and not its weights.
        `position` is where in the data the step ended.
        """
        self.wait()
        self._temporary = self._temporary - {step} | ({step} if is_temporary else set())
        record, weights = self._record(position, loss), self._frozen.left_out_of(weights)
        self.result = TrainResult.of_record(step, record)
        if position:
            self._positions[step] = position
        copied: concurrent.futures.Future[_Groups] | None = None
        if step != self._last_copied:
            self._last_copied, copied = step, concurrent.futures.Future()
            self._last_began = time.monotonic()
            try:
                copied.set_result(_own_slices(weights))
            except Exception as error:
                copied.set_exception(error)  # The writer raises it, on every host.
        keep = best_steps(record)
        self._writing = self._writer.submit(self._write, step, copied, weights.shapes, record, keep)

    def restore_latest(self) -> tuple[int, Weights, Position] | None:
        """Returns the step, weights and data position of the run's last save, if it made one."""
        run, step = self._run, self._directory.latest_step()
        if step is None or step <= run.start.step:
            return None
        saved, variables = read_bundle(self._directory.prefix(step)).weights, run.traced.variables
        whole = self.frozen_weights().put_into(saved, variables, run.weights)
        return step, fitted(variables, whole, run.seed), self._positions[step]

    def frozen_weights(self) -> FrozenWeights:
        """Returns the frozen weights, from the directory's own copy once that has been written.

        Their first source may be a step that a save has since removed.
        """
        if self._frozen.is_new and self._frozen.saved:
            self.wait()
            if (self._last_written or 0) > self._run.start.step:
                self._frozen = self._frozen.as_written()
        return self._frozen

    def raise_if_failed(self) -> None:
        """Raises the error of a save that has failed, without waiting for one that is under way."""
        if self._writing and self._writing.done():
            self.wait()

    def wait(self) -> None:
        """Waits for the save that is under way, and raises its error if it fails."""
        writing, self._writing = self._writing, None
        if writing:
            writing.result()

    def close(self) -> None:
        self._writer.shutdown()
        self.wait()

    @property
    def what_is_saved(self) -> str:
        """A sentence for an error message, which names the last good checkpoint."""
        if self._last_written is None:
            return "No checkpoint had been saved yet."
        return f"The last good checkpoint is {self._directory.prefix(self._last_written)}."

    def _record(self, position: Position | None, loss: float | None) -> dict[str, Any]:
        run = self._run
        record = dict(run.record)
        if position:
            record["data"] = {"stream": run.data_identity, **position.as_record()}
        record.update(loss=loss, stopped_early=False)
        if run.validator:
            record.update(run.validator.as_record())
        record["temporary_steps"] = sorted(self._temporary)
        return record

    def _write(
        self,
        step: int,
        copied: concurrent.futures.Future[_Groups] | None,
        shapes: shards.Shapes,
        record: Mapping[str, Any],
        keep: Set[int],
    ) -> None:
        """Runs in the writer's thread. With no `copied` slices, only the record is new."""
        directory = self._directory
        if copied:
            if name := max(hosts.all_gather(_TOPIC, lambda: _not_finite(copied.result()))):
                raise DivergedError(
                    f"{name} is not finite after step {step}, so that step was not saved.", step - 1
                )
            self._persist(
                step, lambda: self._write_files(step, copied.result(), shapes, record, keep)
            )
            self._last_written, self._seconds_to_write = step, time.monotonic() - self._last_began
        elif self._last_written == step:  # Or else the step itself could not be saved.
            self._persist(step, lambda: _on_process_0(directory.save_record, step, record))
        if (self._settings.keep_checkpoint_max or self._temporary) and self._last_written == step:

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
            parts = [group.items() for group in groups]
            own_step = step if hosts.is_process_0() else None
            prefix, dtype = directory.prefix(step), settings.checkpoint_dtype
            return shards.write_shards(prefix, parts, shapes, dtype, own_step)

        def commit(written: list[list[str]]) -> None:
            if not self._has_written_config:
                self._run.frozen.write(self._run.plan.precision.checkpoints)
                self._run.write_config()
                self._has_written_config = True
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


def check_capacity(run: Run) -> None:
    """Refuses a run if a host's slices do not fit in its memory, or a checkpoint on the disk."""
    directory, variables = run.directory, run.frozen.to_be_saved(run.traced.variables)
    changing = (variable for variable in variables.values() if not variable.frozen)
    copied = sum(v.size * v.dtype.itemsize for v in changing) // hosts.count()
    memory = psutil.virtual_memory().total + psutil.swap_memory().total
    if copied > memory:
        raise UsageError(
            f"A save copies {_megabytes(copied)} of the model's state to this host, which has "
            f"{_megabytes(memory)} of memory. Use a smaller model, or more or larger hosts."
        )
    if not storage.is_local(directory.path) or not hosts.is_process_0():
        return
    nearest = os.path.abspath(directory.path)
    while not os.path.exists(nearest):
        nearest = os.path.dirname(nearest)
    disk = shutil.disk_usage(nearest)
    needed = sum(v.size for v in variables.values()) * BYTES[run.plan.precision.checkpoints]
    # Some mounted drives report a size of 0.
    if disk.total and needed > disk.free:
        raise UsageError(
            f"A checkpoint takes {_megabytes(needed)}, and the disk of model_dir="
            f"{directory.path!r} has {_megabytes(disk.free)} free. Make room, or choose another."
        )


def _megabytes(count: int) -> str:
    return f"{count / 1e6:,.1f} MB"


def _on_process_0(work: Callable[..., None], *arguments: Any) -> None:
    hosts.broadcast(_TOPIC, lambda: work(*arguments))


def _own_slices(state: Weights) -> _Groups:
    """Copies the slices that this host saves. Unsharded weights are dealt out among the hosts."""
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
    """Returns the name of a variable that has a NaN or an infinity, if there is one."""
    values = (pair for group in groups for pair in group.items())
    return next((part.name for part, value in values if not np.isfinite(value).all()), "")
