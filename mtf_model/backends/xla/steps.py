"""The training loop. Dispatch is asynchronous, so the host runs ahead of the devices."""

import collections
import time
from collections.abc import Callable, Mapping
from typing import Any, Protocol

from mtf_model.backends.interface import Training
from mtf_model.models.program import Batch
from mtf_model.models.weights import Weights

# A save or a stop waits for the steps that have been started, so slow steps must not queue up.
_SECONDS_AHEAD, _MIN_STEPS_AHEAD = 5.0, 2


class Trainer(Protocol):
    """Holds a model's state on the devices, and runs its training steps."""

    def step(self, batch: Batch, step: int, seed: int) -> Mapping[str, Any]:
        """Starts one update, and returns its outputs, which may not be ready yet."""

    def weights(self, step: int) -> Weights:
        """Returns the state after the last update that was started."""


def take_steps(
    trainer: Trainer, training: Training, iterations_per_loop: int, after_step: Callable[[], None]
) -> None:
    """Trains, with up to `iterations_per_loop` steps started and not yet reported."""
    observer = training.observer
    in_flight: collections.deque[tuple[int, Any]] = collections.deque()
    report_times: collections.deque[float] = collections.deque(maxlen=iterations_per_loop)

    def report(allowed: int) -> None:
        """Reports the steps that are ready, and waits until at most `allowed` are left."""
        while len(in_flight) > allowed or (in_flight and _is_ready(in_flight[0][1])):
            done, outputs = in_flight.popleft()
            observer.step_done(done, {name: float(value) for name, value in outputs.items()})
            report_times.append(time.monotonic())

    def steps_ahead() -> int:
        """Returns how many steps may be left running: as many as have lately been finished."""
        while report_times and report_times[0] < time.monotonic() - _SECONDS_AHEAD:
            report_times.popleft()
        return min(iterations_per_loop - 1, max(_MIN_STEPS_AHEAD, len(report_times)))

    step = training.first_step
    steps = range(step + 1, training.last_step + 1)
    for step, batch in zip(steps, training.batches, strict=False):
        try:
            in_flight.append((step, trainer.step(batch, step - 1, training.seed)))
        except Exception:
            # The failed step may have destroyed the state, but the earlier steps are still
            # reported.
            report(0)
            raise
        after_step()
        report(steps_ahead())
        if step == training.last_step or observer.wants_state(step - 1, step):
            report(0)
            if not observer.paused(step, trainer.weights(step)):
                return
    if step < training.last_step:
        report(0)
        observer.cut_short(step, trainer.weights(step))


def _is_ready(outputs: Mapping[str, Any]) -> bool:
    return all(value.is_ready() for value in outputs.values())
