"""Takes a run's last steps again, to get back a state that the devices no longer hold.

A step writes over the weights that it reads, so one that fails or diverges leaves nothing to save.
A spare copy would cost every run memory or time. But training is deterministic, so the last
checkpoint and the same batches give the same state again.
"""

import collections
from collections.abc import Callable, Iterator, Mapping

from mtf_model.data.stream import Position, TrainingBatch
from mtf_model.io.progress import Progress
from mtf_model.models.program import Batch
from mtf_model.models.weights import Weights
from mtf_model.train.interruption import Interruption


class Repetition:
    """An `Observer` that logs nothing, and saves the last step, or sooner on a signal."""

    def __init__(
        self,
        save: Callable[[int, Weights, Position | None], None],
        interruption: Interruption,
        progress: Progress,
    ) -> None:
        self._save, self._interruption, self._progress = save, interruption, progress
        self._fed: collections.deque[Position] = collections.deque()
        self._position: Position | None = None

    def feed(self, batches: Iterator[TrainingBatch]) -> Iterator[Batch]:
        for batch in batches:
            self._fed.append(batch.after)
            yield batch.features

    def step_done(self, step: int, outputs: Mapping[str, float]) -> None:
        self._position = self._fed.popleft()
        self._progress.update(step)

    def wants_state(self, previous_step: int, step: int) -> bool:
        self._interruption.poll(step)
        return self._interruption.signal is not None

    def paused(self, step: int, state: Weights) -> bool:
        self.cut_short(step, state)
        return False

    def cut_short(self, step: int, state: Weights) -> None:
        if self._position:
            self._save(step, state, self._position)
