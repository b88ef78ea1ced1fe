"""The log-likelihood of given targets."""

import dataclasses
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from mtf_model import storage
from mtf_model.data.text import read_lines, write_lines
from mtf_model.data.tokenizing import Tokenizer, Tokens, checked_text
from mtf_model.errors import UsageError
from mtf_model.graph.decode import UserPrediction
from mtf_model.graph.score import Score
from mtf_model.inference import batching
from mtf_model.inference.loaded import Job, Loaded
from mtf_model.progress import Progress

Texts = storage.PathLike | Sequence[str]


@dataclasses.dataclass(frozen=True)
class Scored:
    """For each example, its score in nats, its targets' text and their number of tokens."""

    scores: list[float]
    targets: list[Any]
    lengths: list[int]

    def write(self, prefix: str) -> None:
        write_lines(f"{prefix}.scores", map(format_score, self.scores))
        write_lines(f"{prefix}.targets", self.targets)
        write_lines(f"{prefix}.lengths", self.lengths)


def format_score(score: float) -> str:
    return f"{score:.6f}"


def pair_up(inputs: Texts | None, targets: Texts) -> list[tuple[str | None, str]]:
    """Pairs files or lists. One target goes with every input, or k in a row with each input."""
    right = _texts("targets", targets)
    if inputs is None:
        return [(None, target) for target in right]
    left = _texts("inputs", inputs)
    if len(right) == 1:
        right *= len(left)
    if bool(left) != bool(right) or (left and len(right) % len(left)):
        raise UsageError(
            f"There are {len(left)} inputs and {len(right)} targets. Give as many of each, one "
            "target for all, or the same number of targets for each input."
        )
    return [(left[place * len(left) // len(right)], target) for place, target in enumerate(right)]


def score_texts(model: Loaded, pairs: Sequence[tuple[str | None, str]]) -> Scored:
    tokenizer = Tokenizer(model.prepared.vocabularies)
    # As in the original, a plain language model's text is scored with no end-of-sequence token.
    end_targets = model.prepared.network.model_type != "lm"
    examples = [tokenizer.encode(inputs, targets, end_targets) for inputs, targets in pairs]
    tokenizer.report_unknown_characters("the text to score")
    return score_tokens(model, examples, [targets for _, targets in pairs])


def score_tokens(model: Loaded, examples: Sequence[Tokens], targets: list[Any]) -> Scored:
    shaper = model.prepared.shaper()
    shaped = [shaper.shape(example) for example in examples]
    shaper.report_cuts("the text to score")
    scores, lengths = log_likelihoods(model, shaped, use_predict_fn=True)
    return Scored(scores, targets, lengths)


def log_likelihoods(
    model: Loaded, examples: Sequence[Tokens], use_predict_fn: bool = False
) -> tuple[list[float], list[int]]:
    """Returns the score of each shaped example, and the number of tokens that it covers."""
    if not examples:
        return [], []
    prepared = model.prepared
    predict_fn = prepared.settings.predict_fn if use_predict_fn else None
    program = (
        UserPrediction(prepared.network, predict_fn, "scores")
        if predict_fn
        else Score(prepared.network)
    )
    # A prompt, which shaping has made negative, lengthens a language model's rows.
    has_inputs = any("inputs" in each or (each["targets"] < 0).any() for each in examples)
    lengths = prepared.shaper().row_lengths(has_inputs)
    scores = np.zeros(len(examples))
    groups, done = batching.groups(prepared, examples, lengths), 0
    jobs = (Job(program, group.features(), number) for number, group in enumerate(groups))
    with Progress("Scoring", len(examples), "example") as progress:
        for group, outputs in zip(groups, model.run_all(jobs), strict=True):
            scores[group.places] = outputs["scores"][: len(group.places)]
            progress.update(done := done + len(group.places))
    return scores.tolist(), [int(np.sum(example["targets"] > 0)) for example in examples]


def _texts(name: str, given: Texts) -> list[str]:
    return (
        read_lines(given)
        if isinstance(given, str | os.PathLike)
        else [checked_text(name, t) for t in given]
    )
