"""What decoding returns: token ids from the engine, and scored texts from `generate`."""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Literal

import numpy as np

FinishReason = Literal["end", "length", "stop"]
_PAIR = np.dtype([("id", np.int32), ("log_prob", np.float32)])


@dataclasses.dataclass(frozen=True, slots=True)
class TopLogProbs:
    """The likeliest ids in one place, best first, each with its log-probability.

    They are packed, since a server may hold millions, and as objects they take ten times the room.
    """

    packed: bytes = b""

    @classmethod
    def of(cls, ids: Any, log_probs: Any) -> "TopLogProbs":
        pairs = np.empty(len(ids), _PAIR)
        pairs["id"], pairs["log_prob"] = ids, log_probs
        return cls(pairs.tobytes())

    def first(self, count: int) -> "TopLogProbs":
        return TopLogProbs(self.packed[: count * _PAIR.itemsize])

    def __iter__(self) -> Iterator[tuple[int, float]]:
        pairs: Any = np.frombuffer(self.packed, _PAIR).tolist()
        return iter(pairs)


@dataclasses.dataclass(frozen=True)
class Output:
    """One output sequence, whole or so far.

    Attributes:
        ids: The tokens, with the end token if there is one.
        score: The sum of their log-probabilities, if `log_probs` was asked for. Beam search always
            gives the sum that it ranked by, which includes any repetition penalty.
        log_probs: Each token's log-probability before any logits processor or temperature.
        top: For each token, the likeliest ids in its place, with their log-probabilities.
        finish: Why it ended: at an end token, at the length limit, or at a stop string.
        text: The whole text, if it has been put together from the outputs of several requests.
    """

    ids: list[int]
    score: float | None = None
    log_probs: list[float] | None = None
    top: Sequence[Iterable[tuple[int, float]]] | None = None
    finish: FinishReason | None = None
    text: str | None = None


@dataclasses.dataclass(frozen=True)
class RequestOutput:
    """A request's tokens so far, or its `n_best` outputs at the end, or the reason it failed."""

    request_id: int
    outputs: list[Output]
    is_final: bool
    error: Exception | None = None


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
    """A token of an output. Its `logprob` is the model's own, before any penalty or temperature.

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
    """What `generate` returns when it is asked for `logprobs`."""

    tokens: tuple[Token, ...]
