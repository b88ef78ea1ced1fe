"""What every runtime offers, and what it expects of the training loop."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping
from typing import Protocol

import numpy as np

from mtf_model.graph.outline import Outline
from mtf_model.graph.program import Batch
from mtf_model.graph.weights import Weights


class Observer(Protocol):
    """Follows a training run. Step N is done once N updates have been made in all."""

    def step_done(self, step: int, outputs: Mapping[str, float]) -> None:
        """Receives the outputs of every step, in order, though perhaps late."""

    def wants_state(self, previous_step: int, step: int) -> bool:
        """Whether training should pause at `step`, having last been asked at `previous_step`."""

    def paused(self, step: int, state: Weights) -> bool:
        """Receives the state, after all outputs up to `step`. Returns whether to go on.

        The state can be read only until this returns.
        """

    def cut_short(self, step: int, state: Weights) -> None:
        """Receives the last state, as `paused` does, of a run that ends early and unasked.

        Its batches ran out, or something failed between two steps.
        """


@dataclasses.dataclass(frozen=True)
class Training:
    """Training from `first_step`, where the variables hold `state`, up to `last_step`."""

    outline: Outline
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
        """Frees what the runner holds."""


class Runtime(Protocol):
    @property
    def max_programs(self) -> int:
        """How many runners may be open at once."""

    @property
    def batches_at_once(self) -> int:
        """How many batches to decode at a time. Above 1, threads may share its runners."""

    def train(self, training: Training) -> None:
        """Trains while there are batches, and pauses at the last step if at no other."""

    def profiling(self, folder: str) -> contextlib.AbstractContextManager[object]:
        """Returns a context whose steps are written to a folder as a TensorBoard profile."""

    def compile(self, outline: Outline) -> CompiledProgram:
        """Prepares a program for any number of calls."""
