"""The log-likelihood of given targets."""

import collections
import dataclasses
import math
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
from mtf_model.loader.loaded_model import Job, LoadedModel, Outputs
from mtf_model.loader.spec import ModelSpec
from mtf_model.models.decoding.decode import UserPrediction
from mtf_model.models.network import DECODER_INPUTS, Network
from mtf_model.models.score import PackedScore, Score, keeps_examples_apart, learned_positions
from mtf_model.models.shared_prompts import longest_shared_row
from mtf_model.parallel.batch import Lengths
from mtf_model.score import continuations
from mtf_model.score.continuations import Likelihood
from mtf_model.score.packing import packed_groups
from mtf_model.tokenizers.byte_level import ByteLevelVocabulary
from mtf_model.tokenizers.chat import Conversation
from mtf_model.tokenizers.language_codes import languages_of
from mtf_model.tokenizers.languages import Marks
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


@dataclasses.dataclass(frozen=True)
class TokenScores:
    """The scored tokens of an example.

    Attributes:
        top: For each token, the likeliest ids in its place and their log-probabilities, best first.
    """

    ids: list[int]
    log_probs: list[float]
    top: list[list[tuple[int, float]]]


class Scorer:
    """Scores any number of batches with one model, and warns once of what they all lost.

    `texts` and `tokens` return the score of each example, and the number of tokens that it covers.
    Without `add_special_tokens`, a target text gets no token before or after it, and a language
    model reads no start token. An example's first token is then only read, as in transformers.
    """

    def __init__(
        self, model: LoadedModel, shows_progress: bool = True, add_special_tokens: bool = True
    ) -> None:
        spec = model.spec
        if not add_special_tokens and spec.settings.predict_fn:
            raise UsageError(
                "predict_fn scores whole examples in its own way, so add_special_tokens=False "
                "cannot apply. Leave out one or the other."
            )
        self._model, self._shows_progress = model, shows_progress
        self._tokenizer, self._converter = Tokenizer(spec.vocabularies), converter_for(spec)
        self._adds_special_tokens, is_lm = add_special_tokens, spec.network.model_type == "lm"
        # As in the original, a plain language model's text is scored with no end-of-sequence token.
        self._ends_targets = add_special_tokens and not is_lm
        self._reads_start = add_special_tokens or not is_lm
        self._has_encoded = False

    def encode(self, inputs: str | None, targets: str) -> Tokens:
        if inputs is not None and not self._has_encoded:
            self._start_from_the_language_of(inputs)
        self._has_encoded = True
        tokenizer, vocabulary = self._tokenizer, self._model.spec.vocabularies.targets
        if not self._adds_special_tokens and isinstance(tokenizer.as_read(inputs), Conversation):
            raise UsageError(
                "add_special_tokens=False cannot apply to messages, whose chat template writes "
                "the special tokens. Leave it out, or give texts."
            )
        tokens = tokenizer.encode(inputs, targets, self._ends_targets)
        if self._reads_start or not isinstance(vocabulary, ByteLevelVocabulary):
            return tokens
        # The tokenizer would add a start token, or drop one that the text spells.
        prompt, ids = (vocabulary.encode_verbatim(text or "") for text in (inputs, targets))
        return {"targets": np.array([*(-n for n in prompt), *ids], np.int32)}

    def _start_from_the_language_of(self, inputs: str) -> None:
        """mBART's decoder starts from the target language's token, which is part of its graph."""
        if start := self._tokenizer.marks(languages_of(inputs)).start_token:
            spec = self._model.spec.with_decoder_tokens(Marks(start_token=start))
            self._model = dataclasses.replace(self._model, spec=spec)
            self._tokenizer = Tokenizer(spec.vocabularies)

    def texts(self, pairs: Sequence[tuple[str | None, str]]) -> tuple[list[float], list[int]]:
        return self.tokens([self.encode(*pair) for pair in pairs])

    def tokens(self, examples: Sequence[Tokens]) -> tuple[list[float], list[int]]:
        if not self._reads_start:
            log_probs = self.token_log_probs(examples)
            return list(map(math.fsum, log_probs)), list(map(len, log_probs))
        shaped = [self._converter.shape(example) for example in examples]
        return log_likelihoods(self._model, shaped, True, shows_progress=self._shows_progress)

    def token_log_probs(self, examples: Sequence[Tokens]) -> list[list[float]]:
        """Returns the log-probability of each token that `tokens` scores, for each example."""
        return [each.log_probs for each in self.token_scores(examples)]

    def token_scores(self, examples: Sequence[Tokens], top: int = 0) -> list[TokenScores]:
        """Returns the tokens that `tokens` scores, each with the `top` likeliest in its place."""
        return self._token_scores([self._converter.shape(example) for example in examples], top)

    def _token_scores(self, shaped: Sequence[Tokens], top: int) -> list[TokenScores]:
        spec = self._model.spec
        if spec.settings.predict_fn:
            raise UsageError(
                "predict_fn gives one score for a whole text, and none for its tokens. Leave out "
                "predict_fn."
            )
        rows, owners, lengths = _rows(spec, shaped, self._reads_start)
        top = min(top, spec.vocabularies.targets.vocab_size - 1)
        of_rows: dict[int, Outputs] = {}
        with explaining_memory(spec.plan), Progress("Scoring", len(rows), "example") as progress:
            for places, found in _batches(self._model, rows, lengths, per_token=True, top=top):
                of_rows.update(zip(places, found, strict=True))
                if self._shows_progress:
                    progress.update(len(of_rows))
        results = [TokenScores([], [], []) for _ in shaped]
        for place, owner in enumerate(owners):
            _extend(results[owner], rows[place]["targets"], of_rows[place])
        return results

    def likelihoods(self, examples: Sequence[Tokens]) -> list[Likelihood]:
        """As `tokens`, but a prompt that several examples share is read only once."""
        spec, network = self._model.spec, self._model.spec.network
        longest = 0 if spec.settings.predict_fn else longest_shared_row(network)
        shaped = [self._converter.shape(example) for example in examples]
        rows, owners, _ = _rows(spec, shaped, self._reads_start)
        windows, positions = collections.Counter(owners), learned_positions(network)
        shared = {
            owner: row
            for owner, row in zip(owners, rows, strict=True)
            if windows[owner] == 1
            and max(map(len, row.values())) <= longest
            and _can_share_a_row(network, row, positions)
        }
        others, results = [n for n in range(len(examples)) if n not in shared], {}
        with explaining_memory(spec.plan), Progress("Scoring", len(shared), "example") as progress:
            for place, found in continuations.likelihoods(self._model, shared, longest):
                results[place] = found
                if self._shows_progress:
                    progress.update(len(results))
        alone = self._token_scores([shaped[n] for n in others], top=1) if others else []
        for place, each in zip(others, alone, strict=True):
            is_greedy = each.ids == [best for ((best, _),) in each.top]
            results[place] = Likelihood(math.fsum(each.log_probs), len(each.ids), is_greedy)
        return [results.get(place, Likelihood(0.0, 0, True)) for place in range(len(examples))]

    def report(self) -> None:
        """Warns of unknown characters and of cuts, in all that was scored since the last report."""
        self._tokenizer.report_unknown_characters("the text to score")
        self._converter.report_cuts("the text to score")


def _extend(scores: TokenScores, targets: np.ndarray, found: Outputs) -> None:
    """Adds a row's scored tokens, which are the last of its positive `targets`."""
    ids, log_probs = targets[targets > 0].tolist(), (-found["nats"]).tolist()
    ids = ids[len(ids) - len(log_probs) :]
    top: list[list[tuple[int, float]]] = [[] for _ in ids]
    if "top_ids" in found:
        rows = zip(found["top_ids"].tolist(), found["top_log_probs"].tolist(), strict=True)
        top = [list(zip(*row, strict=True)) for row in rows]
        # Clients compare the two with ==, to tell whether a token is the likeliest.
        log_probs = [dict(row).get(n, own) for n, own, row in zip(ids, log_probs, top, strict=True)]
    scores.ids.extend(ids)
    scores.log_probs.extend(log_probs)
    scores.top.extend(top)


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
    spec: ModelSpec, examples: Sequence[Tokens], reads_start: bool = True
) -> tuple[Sequence[Tokens], Sequence[int], Mapping[str, int]]:
    """Returns the examples or their windows, the example that each is of, and a row's lengths."""
    spec.network.check_has_decoder("score targets")
    # A prompt, which shaping has made negative, lengthens a language model's rows.
    has_inputs = any("inputs" in each or (each["targets"] < 0).any() for each in examples)
    lengths = _converter_of_a_row(spec).row_lengths(has_inputs)
    if not _scores_in_windows(spec):
        return examples, range(len(examples)), lengths
    size = min(lengths["targets"], spec.plan.lengths.context or _UNLIMITED)
    has_table = learned_positions(spec.network) is not None
    # A table of positions leaves room for a hidden start, which then changes no score.
    reads_start = reads_start or (not spec.network.scores_first_tokens and has_table)
    rows, owners = [], []
    for place, example in enumerate(examples):
        # With no start token before it, a window has room for one more id: its last is not read.
        for ids in _windows(example["targets"], size + (not reads_start)):
            unshifted = {"targets": ids[1:], DECODER_INPUTS: np.abs(ids[:-1])}
            rows.append({"targets": ids} if reads_start else unshifted)
            owners.append(place)
    sides = ["targets"] if reads_start else ["targets", DECODER_INPUTS]
    return rows, owners, dict.fromkeys(sides, size)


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
    top: int = 0,
) -> Iterator[tuple[Sequence[int], Any]]:
    """Yields the places and the scores of examples that all fit in rows of these lengths.

    With `per_token`, an example's score is the program's outputs at its scored tokens.
    """
    spec, network = model.spec, model.spec.network
    predict_fn, options = spec.settings.predict_fn, network.options[-1]
    as_decoded = as_decoded and bool(options.forced_first_token)
    program = (
        UserPrediction(network, predict_fn, "scores")
        if predict_fn and use_predict_fn
        else Score(network, as_decoded, per_token, top)
    )
    packs = predict_fn is None and not as_decoded and keeps_examples_apart(network)
    positions = learned_positions(network)
    is_packed = [packs and _can_share_a_row(network, each, positions) for each in examples]
    packed = [place for place, shares in enumerate(is_packed) if shares]
    alone = [place for place, shares in enumerate(is_packed) if not shares]
    yield from _one_to_a_row(model, examples, lengths, alone, program)
    yield from _packed(model, examples, lengths, packed, per_token, top)


def _can_share_a_row(network: Network, example: Tokens, positions: int | None) -> bool:
    """Returns whether packing an example with others leaves its score unchanged."""
    sizes = [len(ids) for side, ids in example.items() if side != DECODER_INPUTS]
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
        found: Any = outputs.get("scores")
        if found is None:
            found = [_at(outputs, n, counts > 0) for n, counts in enumerate(outputs["counts"])]
        yield group.places, found[: len(group.places)]


def _at(outputs: Outputs, row: int, is_scored: np.ndarray) -> Outputs:
    return {name: values[row][is_scored] for name, values in outputs.items()}


def _packed(
    model: LoadedModel,
    examples: Sequence[Tokens],
    lengths: Mapping[str, int],
    places: list[int],
    per_token: bool,
    top: int,
) -> Iterator[tuple[Sequence[int], Any]]:
    """Yields the places of each row's examples, and their scores."""
    if not places:
        return
    spec = model.spec
    usual = frugal = PackedScore(spec.network, top)
    if spec.plan.lengths.max_targets:  # A user who gives the lengths chooses the `Layers` too.
        frugal = PackedScore(spec.with_hardware(long_rows=True, chunked_logits=True).network, top)
    groups = packed_groups(spec, examples, lengths, places)
    jobs = (
        Job(frugal if max(group.lengths.values()) > LONGEST_DENSE_ROW else usual, group.features())
        for group in groups
    )
    for group, outputs in zip(groups, model.run_all(jobs), strict=True):
        rows = zip(group.places, outputs["segments"], outputs["nats"], strict=False)
        for number, (row, segments, nats) in enumerate(rows):
            if per_token:
                yield row, [_at(outputs, number, segments == n + 1) for n in range(len(row))]
            else:
                yield row, -np.bincount(segments, nats, len(row) + 1)[1:]


def _texts(name: str, given: Texts) -> list[str]:
    return (
        read_lines(given)
        if isinstance(given, str | os.PathLike)
        else [checked_text(name, t) for t in given]
    )
