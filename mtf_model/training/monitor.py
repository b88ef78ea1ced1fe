"""Follows a run step by step: logs, validates, saves, and decides when to stop."""

import collections
import contextlib
import dataclasses
import math
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from mtf_model.checkpoint.weights import Weights
from mtf_model.data.stream import TrainingBatch
from mtf_model.errors import TrainingError
from mtf_model.graph.outline import Outline
from mtf_model.graph.program import Batch
from mtf_model.notices import log
from mtf_model.plan.settings import Settings
from mtf_model.progress import Progress
from mtf_model.runtime import hosts
from mtf_model.runtime.interface import Runtime, Training
from mtf_model.training.interruption import Interruption
from mtf_model.training.metrics_log import MetricsLog
from mtf_model.training.saver import Saver
from mtf_model.training.validation import Validation

# A profile covers these steps of a run, counted from its first, once it has warmed up.
_PROFILED = (2, 5)

Profiling = Callable[[], contextlib.AbstractContextManager[object]]


@dataclasses.dataclass(frozen=True)
class RunFacts:
    """What does not change during a run.

    Attributes:
        record: What is saved beside every checkpoint.
        stream: The identity of the data stream, if the run has one of ours.
        epoch_size: The examples in an epoch, if that is known.
    """

    first_step: int
    last_step: int
    flops_per_step: int
    record: Mapping[str, Any]
    stream: str | None = None
    epoch_size: int | None = None


class Monitor:
    """The runtime's `Observer`. Train inside `watching`, which ends once all is written."""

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
        self._profiling = profiling
        self._profile = contextlib.ExitStack()
        self._interruption = Interruption()
        self._progress = Progress("Training", facts.last_step, "step", facts.first_step)
        self._fed: collections.deque[TrainingBatch] = collections.deque()
        self._batch: TrainingBatch | None = None
        self._line: dict[str, Any] = {}
        self._paused_at = facts.first_step
        self._speed = _Speed()

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._interruption.deferred(lambda: bool(self._line or self._fed)))
            stack.callback(self._saver.close)
            stack.callback(self._metrics.close)
            if self._validation:
                stack.callback(self._validation.close)
            stack.enter_context(self._profile)
            stack.enter_context(self._progress)
            yield

    def train(
        self,
        runtime: Runtime,
        outline: Outline,
        state: Weights,
        batches: Iterator[TrainingBatch],
        seed: int,
    ) -> None:
        """Takes the run's steps. A run with none saves the state as it is."""
        first, last = self._facts.first_step, self._facts.last_step
        if first == last:
            self._save_untrained(state)
        else:
            runtime.train(Training(outline, state, self._feed(batches), first, last, seed, self))

    def _feed(self, batches: Iterator[TrainingBatch]) -> Iterator[Batch]:
        """Yields the features, and remembers each batch until its step is done."""
        for batch in batches:
            self._fed.append(batch)
            self._speed.start()
            yield batch.features

    def step_done(self, step: int, outputs: Mapping[str, float]) -> None:
        self._saver.check()
        for name, meaning in (("objective", "loss"), ("gradient_norm", "gradient")):
            if not math.isfinite(outputs[name]):
                self._saver.wait()
                raise TrainingError(
                    f"The {meaning} is {outputs[name]} at step {step}, so training has stopped. "
                    f"{self._saver.what_is_safe} Lower the learning rate, set clip_gradient_norm, "
                    "or use precision='float32'."
                )
        self._batch = self._fed.popleft() if self._fed else None
        self._line = self._describe(step, outputs)
        speed = self._line["tokens_per_second"]
        self._progress.update(step, f"loss {self._line['loss']:.4f}, {speed:,.0f} tokens/s")
        is_due = step % self._settings.log_every == 0 or step == self._facts.last_step
        if is_due and not self._validates_at(step):
            self._log()

    def wants_state(self, previous_step: int, step: int) -> bool:
        self._interruption.poll(step)
        is_profile_edge = self._profiling is not None and step - self._facts.first_step in _PROFILED
        return (
            self._saves_between(previous_step, step) or self._validates_at(step) or is_profile_edge
        )

    def paused(self, step: int, state: Weights) -> bool:
        validation, began = self._validation, time.perf_counter()
        self._profile.close()
        previous, self._paused_at = self._paused_at, step
        is_best = has_stalled = False
        if validation and self._validates_at(step):
            self._line.update(validation.run(step, state))
            self._log()
            is_best = validation.best is not None and validation.best["step"] == step
            has_stalled = validation.has_stalled(step)
        is_interrupted = self._interruption.signal is not None
        if self._saves_between(previous, step) or is_best or has_stalled:
            self._save(step, state)
        if has_stalled:
            log.info(f"Stopping early at step {step}: {self._settings.best_metric} has stalled.")
        if is_interrupted:
            log.info(f"Interrupted. Saving step {step}: run the same command again to go on.")
        if self._profiling and step - self._facts.first_step == _PROFILED[0]:
            self._profile.enter_context(self._profiling())
        self._speed.leave_out(time.perf_counter() - began)
        return not (has_stalled or is_interrupted)

    def _save_untrained(self, state: Weights) -> None:
        """Saves the state of a run of no steps."""
        self._save(self._facts.first_step, state)

    def _saves_between(self, previous_step: int, step: int) -> bool:
        every = self._settings.save_checkpoints_steps
        is_last = step >= self._facts.last_step or self._interruption.signal is not None
        return is_last or step // every > previous_step // every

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
        if not hosts.is_chief():
            return
        try:
            self._metrics.write(self._line)
        except OSError as error:
            self._saver.wait()
            raise TrainingError(
                f"The metrics of step {self._line['step']} could not be written: {error}. "
                f"{self._saver.what_is_safe} Free some space, and run again."
            ) from None
        for callback in self._settings.callbacks:
            callback(dict(self._line))

    def _save(self, step: int, state: Weights) -> None:
        record = dict(self._facts.record)
        if self._batch:
            record["data"] = {"stream": self._facts.stream, **dataclasses.asdict(self._batch.after)}
        if self._validation:
            record["best"] = self._validation.best
        self._saver.save(step, state, record, keep=(record.get("best") or {}).get("step"))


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
