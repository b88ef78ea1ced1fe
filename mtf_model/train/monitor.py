"""Follows a run step by step: logs, validates, saves, and decides when to stop."""

import collections
import contextlib
import dataclasses
import itertools
import math
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from mtf_model.backends import hosts
from mtf_model.backends.interface import Runtime, Training
from mtf_model.config.settings import Settings
from mtf_model.data.stream import Position, TrainingBatch
from mtf_model.errors import TrainingError
from mtf_model.io.messages import log
from mtf_model.io.progress import Progress
from mtf_model.models.program import Batch, TracedGraph
from mtf_model.models.weights import Weights, fitted
from mtf_model.train.failures import DivergedError, RunStoppedError
from mtf_model.train.frozen import Frozen
from mtf_model.train.interruption import Interruption
from mtf_model.train.metrics_log import MetricsLog
from mtf_model.train.repetition import Repetition
from mtf_model.train.result import TrainResult
from mtf_model.train.saver import Saver
from mtf_model.train.validation import Validation, best_steps

# A profile covers these steps of a run, counted from its first, once it has warmed up.
_PROFILED = (2, 5)

Profiling = Callable[[], contextlib.AbstractContextManager[object]]
BatchesFrom = Callable[[Position], Iterator[TrainingBatch]]


@dataclasses.dataclass(frozen=True)
class RunFacts:
    """What does not change during a run.

    Attributes:
        record: What is saved beside every checkpoint.
        stream: The identity of the data stream, if the run has one of ours.
        epoch_size: The examples in an epoch, if that is known.
        seconds_at_the_peak: A step's time at an MFU of 100%, if the devices' peak rate is known.
    """

    first_step: int
    last_step: int
    flops_per_step: int
    record: Mapping[str, Any]
    frozen: Frozen
    stream: str | None = None
    epoch_size: int | None = None
    seconds_at_the_peak: float | None = None


class Monitor:
    """The runtime's `Observer`. Train inside `watching`, which ends once all is written.

    No error leaves its methods while the devices hold steps that are not saved. Each is held back,
    the run is stopped and saved as for a signal, and `watching` raises the first.

    Attributes:
        result: Describes the last step that was saved.
    """

    def __init__(
        self,
        facts: RunFacts,
        settings: Settings,
        saver: Saver,
        metrics: MetricsLog,
        validation: Validation | None = None,
        profiling: Profiling | None = None,
    ) -> None:
        self._facts, self._settings = facts, settings
        self._saver, self._metrics, self._validation = saver, metrics, validation
        self._profiling, self._frozen = profiling, facts.frozen
        self._profile = contextlib.ExitStack()
        self._interruption = Interruption()
        self._holding_errors = self._interruption.holding_errors
        self._progress = Progress("Training", facts.last_step, "step", facts.first_step)
        self._fed: collections.deque[TrainingBatch] = collections.deque()
        self._batch: TrainingBatch | None = None
        self._line: dict[str, Any] = {}
        self._paused_at = self._last_done = facts.first_step
        self._saved_positions: dict[int, Position] = {}
        self._speed = _Speed()
        self.result = TrainResult(facts.first_step)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with self._interruption.deferred(lambda: bool(self._line or self._fed)):
            try:
                with self._progress:
                    yield
            except BaseException as error:
                self._interruption.errors.insert(0, error)
            validation = [self._validation.close] if self._validation else []
            for close in (self._profile.close, *validation, self._metrics.close, self._saver.close):
                with self._holding_errors():
                    close()
            self._raise_first_error()

    def train(
        self,
        runtime: Runtime,
        traced: TracedGraph,
        state: Weights,
        batches: Iterator[TrainingBatch],
        seed: int,
        position: Position,
        batches_from: BatchesFrom,
    ) -> None:
        """Takes the run's steps, on `batches` from `position`. A run with none saves the state."""
        first, last = self._facts.first_step, self._facts.last_step
        if first == last:
            self._save(first, state, None)
            return
        training = Training(traced, state, self._feed(batches), first, last, seed, self)
        interruption, is_lost = self._interruption, True
        # Once a step has failed on one of several hosts, they can do nothing more together.
        with self._holding_errors() if hosts.count() == 1 else contextlib.nullcontext():
            runtime.train(training)
            is_lost = False
        with self._holding_errors():
            self._saver.wait()
        interruption.confer()
        if (is_lost or self._sound_step < self._last_done) and interruption.signal is None:
            with self._holding_errors():
                self._repeat(runtime, training, position, batches_from)

    def _feed(self, batches: Iterator[TrainingBatch]) -> Iterator[Batch]:
        """Yields the features, and remembers each batch until its step is done."""
        needed = itertools.islice(batches, self._facts.last_step - self._facts.first_step)
        for batch in self._interruption.until_an_error(needed):
            self._fed.append(batch)
            self._speed.start()
            yield batch.features

    def step_done(self, step: int, outputs: Mapping[str, float]) -> None:
        self._last_done = step
        self._batch = self._fed.popleft() if self._fed else None
        with self._holding_errors():
            self._saver.check()
        for name, meaning in (("objective", "loss"), ("gradient_norm", "gradient")):
            if not math.isfinite(outputs[name]) and self._sound_step == step:
                cause = f"The {meaning} is {outputs[name]} at step {step}, so training has stopped."
                # The weights that gave this are those of the step before.
                self._interruption.errors.append(DivergedError(cause, step - 2))
        if self._sound_step < step:
            return
        with self._holding_errors():
            self._line = self._describe(step, outputs)
            speed = f"{self._line['tokens_per_second']:,.0f} tokens/s"
            speed += f", MFU {self._line['mfu']:.0%}" if "mfu" in self._line else ""
            self._progress.update(step, f"loss {self._line['loss']:.4f}, {speed}")
        ends = (self._facts.record.get("run_start", 0) + 1, self._facts.last_step)
        is_due = step % self._settings.log_every == 0 or step in ends
        if is_due and not self._validates_at(step):
            self._log()

    def wants_state(self, previous_step: int, step: int) -> bool:
        self._interruption.poll(step, wants_to_save=self._saver.is_overdue)
        is_profile_edge = self._profiling is not None and step - self._facts.first_step in _PROFILED
        return (
            self._interruption.is_due
            or self._interruption.is_save_due
            or self._saves_between(previous_step, step)
            or self._validates_at(step)
            or is_profile_edge
        )

    def paused(self, step: int, state: Weights) -> bool:
        interruption, began = self._interruption, time.perf_counter()
        with self._holding_errors():
            self._profile.close()
        previous, self._paused_at = self._paused_at, step
        validation = self._validation if self._validates_at(step) else None
        if validation:
            validation.begin()
        # The save comes first, since validation may be what gets the process killed.
        is_kept = self._saves_between(previous, step) or interruption.is_due
        if is_kept or interruption.is_save_due:
            self._save(step, state, self._position, is_temporary=not is_kept)
        interruption.is_save_due = is_best = has_stalled = False
        if validation:
            self._validate(validation, step, state)
            is_best = validation.best is not None and validation.best.step == step
            has_stalled = validation.has_stalled
        interruption.confer()
        goes_on = not (has_stalled or interruption.is_due)
        if is_best or not goes_on:
            self._save(step, state, self._position)
        with self._holding_errors():
            if has_stalled:
                log.info(f"Stopping early at step {step}: {self.result.best_metric} has stalled.")
            if interruption.signal is not None and self._sound_step == step:
                log.info(f"Interrupted. Saving step {step}: run the same command again to go on.")
            if goes_on and self._profiling and step - self._facts.first_step == _PROFILED[0]:
                self._profile.enter_context(self._profiling())
        self._speed.leave_out(time.perf_counter() - began)
        return goes_on

    def cut_short(self, step: int, state: Weights) -> None:
        if step > self._facts.first_step and not self._interruption.is_forced:
            self._save(step, state, self._position)

    @property
    def _position(self) -> Position | None:
        return self._batch.after if self._batch else None

    @property
    def _sound_step(self) -> int:
        """The last step whose weights gave a finite loss, and which may therefore be saved."""
        diverged = (e for e in self._interruption.errors if isinstance(e, DivergedError))
        return min([self._last_done, *(error.sound_step for error in diverged)])

    def _validate(self, validation: Validation, step: int, state: Weights) -> None:
        self._interruption.confer()
        if not self._interruption.has_failed:
            with self._holding_errors():
                self._line.update(validation.run(step, self._readable().for_inference(state)))
        if self._sound_step == step:
            self._log()

    def _readable(self) -> Frozen:
        """Returns the frozen weights. After a save, their source may be a step that is removed."""
        if self._frozen.is_new and self._frozen.saved:
            self._saver.wait()
            if (self._saver.last_good or 0) > self._facts.first_step:
                self._frozen = self._frozen.as_written()
        return self._frozen

    def _repeat(
        self, runtime: Runtime, training: Training, position: Position, batches_from: BatchesFrom
    ) -> None:
        """Recovers and saves `_sound_step`, by training again from the last checkpoint."""
        first, state, last = training.first_step, training.state, self._sound_step
        if (latest := self._saver.latest()) and latest[0] > first:
            first, position = latest[0], self._saved_positions[latest[0]]
            saved = self._readable().put_into(latest[1], training.traced.variables, state)
            state = fitted(training.traced.variables, saved, training.seed)
        if last <= first:
            return
        for error in self._interruption.errors:
            traceback.clear_frames(error.__traceback__)  # They hold the devices' memory.
        log.warning(
            f"Training has failed, and step {last} is the last good one. Repeating steps "
            f"{first + 1} to {last} to save it, unless you press Ctrl-C."
        )
        with Progress("Repeating", last, "step", first) as progress:
            observer = Repetition(self._save, self._interruption, progress)
            batches = observer.feed(batches_from(position))
            runtime.train(
                Training(training.traced, state, batches, first, last, training.seed, observer)
            )

    def _raise_first_error(self) -> None:
        interruption, what_is_safe = self._interruption, self._saver.what_is_safe
        if not interruption.errors:
            if interruption.has_failed:
                raise TrainingError(f"An error on another host has stopped the run. {what_is_safe}")
            return
        first, *later = interruption.errors
        with contextlib.suppress(OSError):  # The first error may be that nobody reads these.
            for error in later[-1:]:
                log.warning(f"While the run was stopping: {error}")
            if self._line and not isinstance(first, RunStoppedError):
                log.info(f"Training has stopped at step {self._last_done}. {what_is_safe}")
        if isinstance(first, RunStoppedError):
            raise first.saying(what_is_safe) from None
        raise first

    def _saves_between(self, previous_step: int, step: int) -> bool:
        every = self._settings.save_checkpoints_steps
        return step >= self._facts.last_step or step // every > previous_step // every

    def _validates_at(self, step: int) -> bool:
        validation = self._validation
        return validation is not None and (
            step % validation.every == 0 or step == self._facts.last_step
        )

    def _describe(self, step: int, outputs: Mapping[str, float]) -> dict[str, Any]:
        batch = self._batch
        steps_per_second, tokens_per_second = self._speed.add(
            batch.tokens if batch else outputs["target_tokens"]
        )
        line = {
            "step": step,
            "loss": outputs["cross_entropy"] / max(1.0, outputs["target_tokens"]),
            **{name: outputs[name] for name in ("objective", "learning_rate", "gradient_norm")},
            "tokens_per_second": round(tokens_per_second, 1),
            "flops_per_second": round(steps_per_second * self._facts.flops_per_step),
        }
        if least := self._facts.seconds_at_the_peak:
            line["mfu"] = float(f"{steps_per_second * least:.4g}")
        line.update({name: outputs[name] for name in outputs if name.startswith("objective/")})
        if "loss_scale" in outputs:
            line.update(loss_scale=outputs["loss_scale"], skipped=bool(outputs["skipped"]))
        if batch:
            line.update(
                padding=round(1 - batch.tokens / batch.places, 4), examples=batch.after.examples
            )
            if self._facts.epoch_size:
                line["epoch"] = round(batch.after.examples / self._facts.epoch_size, 4)
        return line

    def _log(self) -> None:
        if not hosts.is_process_0():
            return
        with self._holding_errors():
            try:
                self._metrics.write(self._line)
            except OSError as error:
                raise RunStoppedError(
                    f"The metrics of step {self._line['step']} could not be written: {error}.",
                    "Free some space, and run again.",
                ) from None
            for callback in () if self._interruption.errors else self._settings.callbacks:
                callback(dict(self._line))

    def _save(
        self, step: int, state: Weights, position: Position | None, is_temporary: bool = False
    ) -> None:
        """Saves a step, unless it has diverged. `position` is where its data ended."""
        with self._holding_errors():
            self._saver.wait()
        if self._sound_step < step:
            return
        record, state = dict(self._facts.record), self._frozen.left_out_of(state)
        if position:
            record["data"] = {"stream": self._facts.stream, **position.as_record()}
            self._saved_positions[step] = position
        record["loss"] = self._line.get("loss") if self._line.get("step") == step else None
        record["stopped_early"] = False
        if self._validation:
            record.update(self._validation.as_record())
        self.result = TrainResult.of_record(step, record)
        with self._holding_errors():
            self._saver.save(step, state, record, best_steps(record), is_temporary)


class _Speed:
    """Steps and tokens a second over the last few steps, with pauses left out."""

    def __init__(self) -> None:
        self._marks: collections.deque[tuple[float, float]] = collections.deque(maxlen=128)
        self._paused = 0.0
        self._steps = 0

    def start(self) -> None:
        if not self._marks:
            self._marks.append((time.perf_counter(), 0))

    def leave_out(self, seconds: float) -> None:
        self._paused += seconds

    def add(self, tokens: float) -> tuple[float, float]:
        self.start()
        self._steps += 1
        if self._steps == 2:
            self._marks.popleft()  # The first step includes start-up.
        self._marks.append((time.perf_counter() - self._paused, self._marks[-1][1] + tokens))
        (began, tokens_then), (now, tokens_now) = self._marks[0], self._marks[-1]
        seconds = max(now - began, 1e-6)
        return (len(self._marks) - 1) / seconds, (tokens_now - tokens_then) / seconds
