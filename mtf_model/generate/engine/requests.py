"""What the engine is asked, and what it answers."""

import dataclasses
from typing import Literal, Protocol

import numpy as np

from mtf_model.errors import UsageError
from mtf_model.generate.decoding import Decoding

Finish = Literal["end", "length", "stop"]


class RequestError(UsageError):
    """A failure that one input alone has caused, such as a dead end. Other requests go on."""


class Constraint(Protocol):
    """What a sequence may go on with. `after` leaves it unchanged, so beams can share one.

    Whatever it says of the end-of-sequence token holds for all of a model's end tokens.
    """

    def allowed(self) -> np.ndarray | None:
        """Returns a boolean for each id, or None to allow all. Ids past its end are barred."""

    def after(self, token: int) -> "Constraint":
        """Returns the constraint on what follows a token. It is never given an end token."""

    @property
    def is_finished(self) -> bool:
        """Whether the sequence ends here with no end-of-sequence token, as at a stop string."""


@dataclasses.dataclass(frozen=True)
class Request:
    """One input to decode. Any of its fields may differ from its neighbours'.

    Attributes:
        inputs: Ids that have been shaped.
        decoding: Of its rules, those that bar tokens apply only through `constraint`.
        draw_key: With the seed, this decides the random draws.
        log_probs: None, or how many of the likeliest tokens to report beside each chosen one.
        streams: Whether to report tokens as they come, which beam search cannot.
    """

    inputs: np.ndarray
    decoding: Decoding
    draw_key: tuple[int, ...] = (0,)
    constraint: Constraint | None = None
    log_probs: int | None = None
    streams: bool = False


@dataclasses.dataclass(frozen=True)
class Output:
    """A sequence, whole or so far.

    Attributes:
        ids: The tokens, with the end token if there is one.
        score: The sum of their log-probabilities, if `log_probs` was asked for. Beam search always
            gives the sum that it ranked by, which includes any repetition penalty.
        log_probs: Each token's log-probability before any constraint, penalty or temperature.
        top: For each token, the likeliest ids in its place, with their log-probabilities.
        finish: Why it ended: at an end token, at the limit, or by its constraint.
    """

    ids: list[int]
    score: float | None = None
    log_probs: list[float] | None = None
    top: list[list[tuple[int, float]]] | None = None
    finish: Finish | None = None


@dataclasses.dataclass(frozen=True)
class Update:
    """News of a request: its tokens so far, its `n_best` outputs at the end, or why it failed."""

    ticket: int
    outputs: list[Output]
    is_final: bool
    error: Exception | None = None
