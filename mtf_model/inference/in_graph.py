"""Decodes with a loop inside the graph, for the models that the engine cannot drive."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from mtf_model.assembly.loaded_model import Job, LoadedModel
from mtf_model.graph.decoding.beam import length_penalty
from mtf_model.graph.decoding.decode import UserPrediction
from mtf_model.inference import batching, scoring
from mtf_model.inference.decoding import Decoding
from mtf_model.inference.engine import Output
from mtf_model.inference.failures import explaining_memory
from mtf_model.system.progress import Progress
from mtf_model.vocabulary.tokenizing import Tokens, before_the_end
from mtf_model.vocabulary.vocabularies import EOS_ID

_FEWEST_STEPS = 32


def outputs(
    model: LoadedModel, examples: Sequence[Tokens], decoding: Decoding, is_scored: bool
) -> list[list[Output]]:
    """Returns each example's best outputs. Without beams, their scores take a second pass."""
    found = _decoded(model, examples, decoding)
    if decoding.beam_size > 1 or not is_scored:
        return found
    shaper, end_tokens = model.spec.shaper(), model.spec.network.options[-1].end_tokens
    chosen = [_as_chosen(only, end_tokens) for (only,) in found]
    pairs = [
        shaper.shape({**example, "targets": np.array(output.ids, np.int32)})
        for example, output in zip(examples, chosen, strict=True)
    ]
    scores, _ = scoring.log_likelihoods(model, pairs, as_decoded=True)
    return [[dataclasses.replace(only, score=s)] for only, s in zip(chosen, scores, strict=True)]


def _as_chosen(output: Output, end_tokens: Sequence[int]) -> Output:
    """Leaves out the 1 that the loop puts after any of a model's other end tokens."""
    is_forced = output.finish == "end" and len(output.ids) > 1 and output.ids[-2] in end_tokens
    return dataclasses.replace(output, ids=output.ids[:-1]) if is_forced else output


def _decoded(
    model: LoadedModel, examples: Sequence[Tokens], decoding: Decoding
) -> list[list[Output]]:
    """Decodes with a short cache first, and again with a longer one only what did not end in it.

    Every step costs time in proportion to the cache's length. A later pass repeats the first
    exactly, random draws included, so the result is that of a single pass at full length. The
    second pass has the longest shape that the first compiled, and the third has the limit.
    """
    spec = model.spec
    lengths = {"inputs": spec.plan.lengths.inputs}
    results: dict[int, list[Output]] = {}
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
            for group, steps, arrays in zip(groups, all_steps, done, strict=True):
                longest = max(longest, group.lengths["inputs"])
                rows = _rows(model, decoding, arrays, steps)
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
    model: LoadedModel, decoding: Decoding, arrays: Mapping[str, np.ndarray], steps: int
) -> Iterator[tuple[list[Output], bool]]:
    """Yields each row's best outputs, and whether more steps could not change them."""
    predict_fn, is_aligned = (
        model.spec.settings.predict_fn,
        model.spec.network.model_type == "aligned",
    )
    for row, ids in enumerate(arrays["outputs"]):
        if decoding.beam_size > 1:
            beams = {name: value[row] for name, value in arrays.items()}
            yield _best_beams(beams, decoding, steps), bool(beams["settled"])
        else:
            output = _output(ids if predict_fn else ids[:steps])
            if output.finish == "length" and (predict_fn or is_aligned):  # Neither has our limit.
                output = dataclasses.replace(output, finish="stop")
            yield [output], output.finish != "length"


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


def _best_beams(beams: Mapping[str, np.ndarray], decoding: Decoding, steps: int) -> list[Output]:
    """Returns the finished hypotheses, and after them any that the limit cut short."""
    best = []
    for place in np.flatnonzero(beams["finished_found"]):
        output = _output(beams["finished_ids"][place])
        penalty = length_penalty(len(output.ids), decoding.alpha)
        score = float(beams["finished_scores"][place]) * penalty
        best.append(dataclasses.replace(output, score=score, finish="end"))
    for live_ids, log_prob in zip(beams["live_ids"], beams["live_log_probs"], strict=True):
        best.append(_output(live_ids[:steps], float(log_prob)))
    return best[: decoding.n_best]


def _output(ids: np.ndarray, score: float | None = None) -> Output:
    before = before_the_end(ids.tolist())
    if EOS_ID in ids:
        return Output([*before, EOS_ID], score, finish="end")
    return Output(before, score, finish="length")
