"""The interface that both runtimes implement, and the one that they report to."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping
from typing import Protocol

import numpy as np

from mtf_model.models.program import Batch, TracedGraph
from mtf_model.models.weights import Weights


class Observer(Protocol):
    """Follows a training run. "Step N" means that N updates have been made in all."""

    def step_done(self, step: int, outputs: Mapping[str, float]) -> None:
        """Receives the outputs of every step, in order, though perhaps late."""

    def wants_state(self, previous_step: int, step: int) -> bool:
        """Whether training should pause at `step`, having last been asked at `previous_step`."""

    def paused(self, step: int, state: Weights) -> bool:
        """Receives the state, after all outputs up to `step`. Returns whether to go on.

        The state can be read only until this returns.
        """

    def cut_short(self, step: int, state: Weights) -> None:
        """Receives the last state, as `paused` does, when a run ends before its last step.

        That happens if the batches run out, or if something fails between two steps.
        """


@dataclasses.dataclass(frozen=True)
class Training:
    """Training from `first_step`, where the variables hold `state`, up to `last_step`."""

    traced: TracedGraph
    state: Weights
    batches: Iterator[Batch]
    first_step: int
    last_step: int
    seed: int
    observer: Observer


class CompiledProgram(Protocol):
    """A program that changes no variable, compiled for one signature."""

    def __call__(
        self, weights: Weights, batch: Batch, step: int, seed: int
    ) -> Mapping[str, np.ndarray]:
        """Returns the program's outputs. The weights stay loaded while their identity holds."""

    def close(self) -> None:
        """Frees what the program holds."""


class Runtime(Protocol):
    @property
    def max_programs(self) -> int:
        """The number of compiled programs that may be open at once."""

    @property
    def batches_at_once(self) -> int:
        """The number of batches to decode at a time. Above 1, threads may share a program."""

    def train(self, training: Training) -> None:
        """Trains until the last step or the last batch, and always hands over the final state."""

    def profiling(self, folder: str) -> contextlib.AbstractContextManager[object]:
        """Returns a context whose steps are written to a folder as a TensorBoard profile."""

    def compile(self, traced: TracedGraph) -> CompiledProgram:
        """Prepares a program for any number of calls."""
