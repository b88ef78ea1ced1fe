"""From inputs to output text, in the order of the inputs."""

import dataclasses
import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from mtf_model.assembly.loaded_model import Job, LoadedModel
from mtf_model.graph.decoding.beam import length_penalty
from mtf_model.graph.decoding.decode import UserPrediction
from mtf_model.inference import batching, engine, scoring
from mtf_model.inference.decoding import Decoding
from mtf_model.inference.failures import explaining_memory
from mtf_model.system.notices import counted, log
from mtf_model.system.progress import Progress
from mtf_model.vocabulary.tokenizing import Tokenizer, Tokens, before_the_end, checked_text
from mtf_model.vocabulary.vocabularies import EOS_ID

_FEWEST_STEPS = 32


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
class _Output:
    """Ids up to and including the end-of-sequence token, and their log-likelihood if known."""

    ids: list[int]
    score: float | None = None

    @property
    def is_ended(self) -> bool:
        return self.ids[-1:] == [EOS_ID]

    def chosen_ids(self, end_tokens: Sequence[int]) -> np.ndarray:
        """Returns the ids without the 1 that decoding puts after any of the other end tokens."""
        is_forced = self.is_ended and len(self.ids) > 1 and self.ids[-2] in end_tokens
        return np.array(self.ids[:-1] if is_forced else self.ids, np.int32)


def encode_prompts(model: LoadedModel, inputs: Iterable[str]) -> list[Tokens]:
    """Tokenizes and shapes inputs, with a warning for whatever that loses."""
    tokenizer, shaper = Tokenizer(model.spec.vocabularies), model.spec.shaper()
    prompts = [
        shaper.shape(tokenizer.encode(checked_text("inputs", each), None)) for each in inputs
    ]
    tokenizer.report_unknown_characters("the inputs")
    shaper.report_cuts("the inputs")
    return prompts


def answer(
    model: LoadedModel, inputs: Iterable[str], decoding: Decoding, ranked: bool, scored: bool
) -> Sequence[Any]:
    """Returns each input's best text, its `Hypothesis` if `scored`, or several if `ranked`."""
    prompts = encode_prompts(model, inputs)
    if not ranked and not scored:
        return generate(model, prompts, decoding)
    found = hypotheses(model, prompts, decoding)
    return found if ranked else [best for best, *_ in found]


def generate(model: LoadedModel, examples: Sequence[Tokens], decoding: Decoding) -> list[Any]:
    """Returns the best output for each example, which has been shaped and has only inputs."""
    tokenizer = Tokenizer(model.spec.vocabularies)
    return [tokenizer.decode(best.ids) for best, *_ in _outputs(model, examples, decoding)]


def hypotheses(
    model: LoadedModel, examples: Sequence[Tokens], decoding: Decoding
) -> list[list[Hypothesis]]:
    """Returns the `n_best` outputs for each example, best first, with their scores."""
    outputs = _outputs(model, examples, decoding)
    if decoding.beam_size == 1:
        shaper, end_tokens = model.spec.shaper(), model.spec.network.options[-1].end_tokens
        pairs = [
            shaper.shape({**example, "targets": only.chosen_ids(end_tokens)})
            for example, (only,) in zip(examples, outputs, strict=True)
        ]
        scores, _ = scoring.log_likelihoods(model, pairs)
        outputs = [[_Output(only.ids, s)] for (only,), s in zip(outputs, scores, strict=True)]
    tokenizer = Tokenizer(model.spec.vocabularies)

    def hypothesis(output: _Output) -> Hypothesis:
        assert output.score is not None
        penalty = length_penalty(len(output.ids), decoding.alpha)
        return Hypothesis(tokenizer.decode(output.ids), output.score, output.score / penalty)

    return [[hypothesis(output) for output in best] for best in outputs]


def _outputs(
    model: LoadedModel, examples: Sequence[Tokens], decoding: Decoding
) -> list[list[_Output]]:
    """Returns each example's best outputs, from the engine if it can drive the model."""
    spec = model.spec
    if engine.why_no_engine(model):
        results = _from_the_graph(model, examples, decoding)
        unended = sum(not best.is_ended for best, *_ in results)
    else:
        requests = [engine.Request(e["inputs"], decoding, (n,)) for n, e in enumerate(examples)]
        found = engine.run_all(model, requests)
        results = [[_Output(_through_the_end(np.array(o.ids)), o.score) for o in f] for f in found]
        unended = sum(best.finish == "length" for best, *_ in found)
    if unended and spec.network.model_type != "aligned" and not spec.settings.predict_fn:
        log.warning(
            f"{unended:,} of {counted(len(examples), 'output')} hit the limit of {decoding.limit} "
            "tokens before ending. Raise sequence_length's targets to let them go on."
        )
    return results


def _from_the_graph(
    model: LoadedModel, examples: Sequence[Tokens], decoding: Decoding
) -> list[list[_Output]]:
    """Decodes with a short cache first, and again with a longer one only what did not end in it.

    Every step costs time in proportion to the cache's length. A later pass repeats the first
    exactly, random draws included, so the result is that of a single pass at full length. The
    second pass has the longest shape that the first compiled, and the third has the limit.
    """
    spec = model.spec
    lengths = {"inputs": spec.plan.lengths.inputs}
    results: dict[int, list[_Output]] = {}
    tried = [0] * len(examples)
    longest = 0
    progress = Progress("Decoding", len(examples), "example")
    with explaining_memory(spec.plan, decoding.beam_size), progress:
        for is_final in (False, False, True):
            steps_for = functools.partial(
                _steps, decoding, is_final or bool(spec.settings.predict_fn)
            )
            pending = [
                n
                for n, steps in enumerate(tried)
                if n not in results and steps < steps_for(longest)
            ]
            groups = batching.groups(spec, examples, lengths, pending, decoding.beam_size, longest)
            all_steps = [steps_for(group.lengths["inputs"]) for group in groups]
            jobs = map(
                functools.partial(_job, model, decoding), groups, all_steps, itertools.count()
            )
            done = model.run_all(jobs, side_by_side=True)
            for group, steps, outputs in zip(groups, all_steps, done, strict=True):
                longest = max(longest, group.lengths["inputs"])
                rows = _rows(model, decoding, outputs, steps)
                for place, (found, is_settled) in zip(group.places, rows, strict=False):
                    tried[place] = steps
                    if is_settled or steps == decoding.limit:
                        results[place] = found
                progress.update(len(results))
    return [results[place] for place in range(len(examples))]


def _steps(decoding: Decoding, in_full: bool, input_length: int) -> int:
    """Returns a cache's length that most outputs end in, for inputs padded to this length."""
    if in_full:
        return decoding.limit
    # Until it is sure of the best, a search goes on long after that has ended.
    is_exhaustive = decoding.beam_size > 1 and not decoding.early_stopping
    steps = max(_FEWEST_STEPS, input_length * (4 if is_exhaustive else 3) // 2)
    return decoding.limit if decoding.limit <= 1.25 * steps else steps


def _job(
    model: LoadedModel, decoding: Decoding, group: batching.Group, steps: int, number: int
) -> Job:
    program = decoding.program(model.spec, steps)
    if isinstance(program, UserPrediction):
        return Job(program, group.features(), number, decoding.seed)
    draws = group.lengths["inputs"] if model.spec.network.model_type == "aligned" else steps
    features = {**group.features(), **_sampling_features(group, decoding, draws)}
    return Job(program, features)


def _rows(
    model: LoadedModel, decoding: Decoding, outputs: Mapping[str, np.ndarray], steps: int
) -> Iterator[tuple[list[_Output], bool]]:
    """Yields each row's best outputs, and whether more steps could not change them."""
    for row, ids in enumerate(outputs["outputs"]):
        if decoding.beam_size > 1:
            beams = {name: value[row] for name, value in outputs.items()}
            yield _best_beams(beams, decoding, steps), bool(beams["settled"])
        else:
            output = _Output(
                _through_the_end(ids if model.spec.settings.predict_fn else ids[:steps])
            )
            yield [output], output.is_ended or model.spec.network.model_type == "aligned"


def _sampling_features(
    group: batching.Group, decoding: Decoding, steps: int
) -> dict[str, np.ndarray]:
    """Returns what a `Sampler` reads. An example's draws depend on the seed and its place alone."""
    if not decoding.sampler:
        return {}
    places = [*group.places, *[group.places[0]] * (group.rows - len(group.places))]
    draws = [np.random.default_rng([decoding.seed, n]).random(steps, np.float32) for n in places]
    return {
        "draws": np.stack(draws),
        "temperature": np.full(group.rows, decoding.temperature, np.float32),
        "top_p": np.full(group.rows, decoding.top_p, np.float32),
    }


def _best_beams(beams: Mapping[str, np.ndarray], decoding: Decoding, steps: int) -> list[_Output]:
    """Returns the finished hypotheses, and after them any that the limit cut short."""
    outputs = []
    for place in np.flatnonzero(beams["finished_found"]):
        ids = _through_the_end(beams["finished_ids"][place])
        penalty = length_penalty(len(ids), decoding.alpha)
        outputs.append(_Output(ids, float(beams["finished_scores"][place]) * penalty))
    for live_ids, log_prob in zip(beams["live_ids"], beams["live_log_probs"], strict=True):
        outputs.append(_Output(_through_the_end(live_ids[:steps]), float(log_prob)))
    return outputs[: decoding.n_best]


def _through_the_end(ids: np.ndarray) -> list[int]:
    before = before_the_end(ids.tolist())
    return [*before, EOS_ID] if EOS_ID in ids else before
