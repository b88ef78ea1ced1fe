"""The log-likelihood of given targets."""

import dataclasses
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from mtf_model.data.packing import FeatureConverter
from mtf_model.errors import UsageError
from mtf_model.io import storage
from mtf_model.io.progress import Progress
from mtf_model.io.text import read_lines
from mtf_model.layers.hardware import LONGEST_DENSE_ROW
from mtf_model.loader import batching
from mtf_model.loader.batching import explaining_memory
from mtf_model.loader.loaded_model import Job, LoadedModel
from mtf_model.loader.spec import ModelSpec
from mtf_model.models.decoding.decode import UserPrediction
from mtf_model.models.network import Network
from mtf_model.models.score import PackedScore, Score, keeps_examples_apart, learned_positions
from mtf_model.parallel.batch import Lengths
from mtf_model.score.packing import packed_groups
from mtf_model.tokenizers.tokenizing import Tokenizer, Tokens, checked_text
from mtf_model.tokenizers.vocabularies import EOS_ID

Texts = storage.PathLike | Sequence[str]
_UNLIMITED = 2**31 - 1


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


class Scorer:
    """Scores any number of batches with one model, and warns once of what they all lost.

    Each method returns the score of each example, and the number of tokens that the score covers.
    """

    def __init__(self, model: LoadedModel, shows_progress: bool = True) -> None:
        self._model, self._shows_progress = model, shows_progress
        self._tokenizer, self._converter = (
            Tokenizer(model.spec.vocabularies),
            converter_for(model.spec),
        )

    def encode(self, inputs: str | None, targets: str) -> Tokens:
        # As in the original, a plain language model's text is scored with no end-of-sequence token.
        return self._tokenizer.encode(inputs, targets, self._model.spec.network.model_type != "lm")

    def texts(self, pairs: Sequence[tuple[str | None, str]]) -> tuple[list[float], list[int]]:
        return self.tokens([self.encode(*pair) for pair in pairs])

    def tokens(self, examples: Sequence[Tokens]) -> tuple[list[float], list[int]]:
        shaped = [self._converter.shape(example) for example in examples]
        return log_likelihoods(self._model, shaped, True, shows_progress=self._shows_progress)

    def token_log_probs(self, examples: Sequence[Tokens]) -> list[list[float]]:
        """Returns the log-probability of each token that `tokens` scores, for each example."""
        if self._model.spec.settings.predict_fn:
            raise UsageError(
                "predict_fn gives one score for a whole text, and none for its tokens. Leave out "
                "predict_fn."
            )
        shaped = [self._converter.shape(example) for example in examples]
        rows, owners, lengths = _rows(self._model.spec, shaped)
        of_rows: dict[int, np.ndarray] = {}
        with explaining_memory(self._model.spec.plan):
            for places, found in _batches(self._model, rows, lengths, per_token=True):
                of_rows.update(zip(places, found, strict=True))
        log_probs: list[list[float]] = [[] for _ in examples]
        for place, owner in enumerate(owners):
            log_probs[owner] += of_rows[place].tolist()
        return log_probs

    def report(self) -> None:
        """Warns of unknown characters and of cuts, in all that was scored since the last report."""
        self._tokenizer.report_unknown_characters("the text to score")
        self._converter.report_cuts("the text to score")


def converter_for(spec: ModelSpec) -> FeatureConverter:
    """Returns the converter of examples to be scored. It cuts nothing from a language model's."""
    if _scores_in_windows(spec):
        return FeatureConverter(spec.network.model_type, Lengths(_UNLIMITED, _UNLIMITED))
    return _converter_of_a_row(spec)


def log_likelihoods(
    model: LoadedModel,
    examples: Sequence[Tokens],
    use_predict_fn: bool = False,
    as_decoded: bool = False,
    shows_progress: bool = True,
) -> tuple[list[float], list[int]]:
    """Returns the score of each converted example, and the number of tokens that it covers.

    A language model scores an example that is longer than its context in overlapping windows.
    """
    if not examples:
        return [], []
    spec = model.spec
    rows, owners, lengths = _rows(spec, examples)
    scores, done = np.zeros(len(examples)), 0
    with explaining_memory(spec.plan), Progress("Scoring", len(rows), "example") as progress:
        for places, found in _batches(model, rows, lengths, use_predict_fn, as_decoded):
            np.add.at(scores, [owners[place] for place in places], found)
            if shows_progress:
                progress.update(done := done + len(places))
    first = 0 if spec.network.scores_first_tokens else 1
    return scores.tolist(), [int(np.sum(example["targets"][first:] > 0)) for example in examples]


def _rows(
    spec: ModelSpec, examples: Sequence[Tokens]
) -> tuple[Sequence[Tokens], Sequence[int], Mapping[str, int]]:
    """Returns the examples or their windows, the example that each is of, and a row's lengths."""
    # A prompt, which shaping has made negative, lengthens a language model's rows.
    has_inputs = any("inputs" in each or (each["targets"] < 0).any() for each in examples)
    lengths = _converter_of_a_row(spec).row_lengths(has_inputs)
    if not _scores_in_windows(spec):
        return examples, range(len(examples)), lengths
    size = min(lengths["targets"], spec.plan.lengths.context or _UNLIMITED)
    windows = [list(_windows(example["targets"], size)) for example in examples]
    rows = [{"targets": ids} for each in windows for ids in each]
    return rows, [place for place, each in enumerate(windows) for _ in each], {"targets": size}


def _scores_in_windows(spec: ModelSpec) -> bool:
    """A user's `predict_fn` may return any score, which need not be a sum over tokens."""
    return spec.network.model_type == "lm" and spec.settings.predict_fn is None


def _converter_of_a_row(spec: ModelSpec) -> FeatureConverter:
    lengths = spec.plan.lengths
    lengths = dataclasses.replace(lengths, targets=lengths.max_targets or lengths.targets)
    return FeatureConverter(spec.network.model_type, lengths)


def _windows(ids: np.ndarray, size: int) -> Iterator[np.ndarray]:
    """Yields windows of at most `size` ids, which between them score each positive id once.

    A window scores at most `size // 2` new tokens, unless it is the start of the text, so every
    token is predicted from at least half a window. The ids before the new ones are made negative,
    which means that they are read and not scored.
    """
    if len(ids) <= size:
        yield ids
        return
    done = int(np.argmax(ids > 0))
    while done < len(ids):
        end = min(len(ids), max(size, done + max(1, size // 2)))
        yield np.concatenate([-np.abs(ids[end - size : done]), ids[done:end]])
        done = end


def _batches(
    model: LoadedModel,
    examples: Sequence[Tokens],
    lengths: Mapping[str, int],
    use_predict_fn: bool = False,
    as_decoded: bool = False,
    per_token: bool = False,
) -> Iterator[tuple[Sequence[int], Any]]:
    """Yields the places and the scores of examples that all fit in rows of these lengths.

    With `per_token`, an example's score is an array of its tokens' log-probabilities.
    """
    spec, network = model.spec, model.spec.network
    predict_fn, options = spec.settings.predict_fn, network.options[-1]
    as_decoded = as_decoded and bool(options.forced_first_token)
    program = (
        UserPrediction(network, predict_fn, "scores")
        if predict_fn and use_predict_fn
        else Score(network, as_decoded, per_token)
    )
    packs = predict_fn is None and not as_decoded and keeps_examples_apart(network)
    positions = learned_positions(network)
    is_packed = [packs and _can_share_a_row(network, each, positions) for each in examples]
    packed = [place for place, shares in enumerate(is_packed) if shares]
    alone = [place for place, shares in enumerate(is_packed) if not shares]
    yield from _one_to_a_row(model, examples, lengths, alone, program)
    yield from _packed(model, examples, lengths, packed, per_token)


def _can_share_a_row(network: Network, example: Tokens, positions: int | None) -> bool:
    """Returns whether packing an example with others leaves its score unchanged."""
    sizes = [len(ids) for ids in example.values()]
    # Alone, one with more tokens than there are positions is refused. Packed, it would lack them.
    if positions and (sum(sizes) if network.continues_prompts else max(sizes)) > positions:
        return False
    # Alone, id 0 is padding that nothing attends to. An aligned model never reads its targets.
    read = [example["inputs"]] if network.model_type == "aligned" else list(example.values())
    if not all(len(ids) and ids.all() for ids in read):
        return False
    # A delimited model tells inputs from targets by counting a row's end-of-sequence tokens.
    return network.model_type != "delimited_lm" or all(
        np.flatnonzero(ids == EOS_ID).tolist() == [len(ids) - 1] for ids in read
    )


def _one_to_a_row(
    model: LoadedModel,
    examples: Sequence[Tokens],
    lengths: Mapping[str, int],
    places: list[int],
    program: Score | UserPrediction,
) -> Iterator[tuple[Sequence[int], Any]]:
    """Yields the places of each batch's examples, and their scores."""
    if not places:
        return
    groups = batching.groups(model.spec, examples, lengths, places)
    jobs = (Job(program, group.features(), number) for number, group in enumerate(groups))
    for group, outputs in zip(groups, model.run_all(jobs), strict=True):
        found = outputs.get("scores")
        if found is None:
            rows = zip(outputs["nats"], outputs["counts"], strict=True)
            yield group.places, [-nats[counts > 0] for nats, counts in rows][: len(group.places)]
        else:
            yield group.places, found[: len(group.places)]


def _packed(
    model: LoadedModel,
    examples: Sequence[Tokens],
    lengths: Mapping[str, int],
    places: list[int],
    per_token: bool,
) -> Iterator[tuple[Sequence[int], Any]]:
    """Yields the places of each row's examples, and their scores."""
    if not places:
        return
    spec = model.spec
    usual = frugal = PackedScore(spec.network)
    if spec.plan.lengths.max_targets:  # A user who gives the lengths chooses the `Layers` too.
        frugal = PackedScore(spec.with_hardware(long_rows=True, chunked_logits=True).network)
    groups = packed_groups(spec, examples, lengths, places)
    jobs = (
        Job(frugal if max(group.lengths.values()) > LONGEST_DENSE_ROW else usual, group.features())
        for group in groups
    )
    for group, outputs in zip(groups, model.run_all(jobs), strict=True):
        rows = zip(group.places, outputs["segments"], outputs["nats"], strict=False)
        for row, segments, nats in rows:
            if per_token:
                yield row, [-nats[segments == number + 1] for number in range(len(row))]
            else:
                yield row, -np.bincount(segments, nats, len(row) + 1)[1:]


def _texts(name: str, given: Texts) -> list[str]:
    return (
        read_lines(given)
        if isinstance(given, str | os.PathLike)
        else [checked_text(name, t) for t in given]
    )
