"""What `generate` returns in place of a text, when it is asked for scores."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Hypothesis:
    """An output, with its scores.

    Attributes:
        text: The output.
        score: The log-likelihood of its tokens in nats, the end-of-sequence token included.
        normalized_score: `score` over the length penalty. Beam search ranks by this.
    """

    text: str
    score: float
    normalized_score: float


@dataclasses.dataclass(frozen=True)
class Token:
    """A token of an output. Its `logprob` is the model's own, before any control or temperature.

    Attributes:
        id: Its id in the model directory's vocabulary.
        text: What it adds to the output. The end-of-sequence token adds nothing.
        top: The likeliest tokens in its place, best first.
    """

    id: int
    text: str
    logprob: float
    top: tuple["Token", ...] = ()


@dataclasses.dataclass(frozen=True)
class HypothesisWithTokens(Hypothesis):
    tokens: tuple[Token, ...]
