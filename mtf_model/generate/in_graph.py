"""Decodes with a loop inside the graph, for the models that the engine cannot drive."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from mtf_model.generate.decoding import Decoding
from mtf_model.generate.engine.requests import Finish, Output
from mtf_model.loader import batching
from mtf_model.loader.batching import explaining_memory
from mtf_model.loader.loaded_model import Job, LoadedModel
from mtf_model.models.decoding.decode import UserPrediction
from mtf_model.score import scorer
from mtf_model.tokenizers.tokenizing import Tokens, before_the_end
from mtf_model.tokenizers.vocabularies import EOS_ID

_FEWEST_STEPS = 32


def outputs(
    model: LoadedModel,
    by_place: Mapping[int, Tokens],
    decoding: Decoding,
    is_scored: bool,
    report: Callable[[int], None],
) -> dict[int, list[Output]]:
    """Returns each example's best outputs. Without beams, their scores take a second pass.

    An example's place keys its random draws. `report` is told how many examples are done.
    """
    places, examples = list(by_place), list(by_place.values())
    found = _decoded(model, examples, places, decoding, report)
    if decoding.beam_size > 1 or not is_scored:
        return dict(zip(places, found, strict=True))
    converter, end_tokens = model.spec.converter(), model.spec.network.options[-1].end_tokens
    chosen = [_as_chosen(only, end_tokens) for (only,) in found]
    pairs = [
        converter.shape({**example, "targets": np.array(output.ids, np.int32)})
        for example, output in zip(examples, chosen, strict=True)
    ]
    scores, _ = scorer.log_likelihoods(model, pairs, as_decoded=True)
    scored = [[dataclasses.replace(only, score=s)] for only, s in zip(chosen, scores, strict=True)]
    return dict(zip(places, scored, strict=True))


def _as_chosen(output: Output, end_tokens: Sequence[int]) -> Output:
    """Leaves out a 1 that the loop forced, at the limit or after another of the end tokens."""
    ids = output.ids
    follows_an_end = len(ids) > 1 and ids[-2] in end_tokens
    is_forced = ids[-1:] == [EOS_ID] and (output.finish == "length" or follows_an_end)
    return dataclasses.replace(output, ids=ids[:-1]) if is_forced else output


def _decoded(
    model: LoadedModel,
    examples: Sequence[Tokens],
    keys: Sequence[int],
    decoding: Decoding,
    report: Callable[[int], None],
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
    with explaining_memory(spec.plan, decoding.beam_size):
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
                functools.partial(_job, model, decoding, keys), groups, all_steps, itertools.count()
            )
            done = model.run_all(jobs, side_by_side=True)
            for group, steps, arrays in zip(groups, all_steps, done, strict=True):
                longest = max(longest, group.lengths["inputs"])
                prompts = [len(examples[place]["inputs"]) for place in group.places]
                rows = _rows(model, decoding, arrays, steps, prompts)
                for place, (found, is_settled) in zip(group.places, rows, strict=True):
                    tried[place] = steps
                    if is_settled or steps == decoding.limit:
                        results[place] = found
                report(len(results))
    return [results[place] for place in range(len(examples))]


def _steps(decoding: Decoding, in_full: bool, input_length: int) -> int:
    """Returns a cache's length that most outputs end in, for inputs padded to this length."""
    if in_full:
        return decoding.limit
    # Until it is sure of the best, a search goes on long after that has ended.
    is_exhaustive = decoding.beam_size > 1 and decoding.ranking.looks_ahead
    steps = max(_FEWEST_STEPS, input_length * (4 if is_exhaustive else 3) // 2)
    return decoding.limit if decoding.limit <= 1.25 * steps else steps


def _job(
    model: LoadedModel,
    decoding: Decoding,
    keys: Sequence[int],
    group: batching.Group,
    steps: int,
    number: int,
) -> Job:
    program = decoding.program(model.spec, steps)
    if isinstance(program, UserPrediction):
        return Job(program, group.features(), keys[0] + number, decoding.seed)
    draws = group.lengths["inputs"] if model.spec.network.model_type == "aligned" else steps
    features = {**group.features(), **_sampling_features(group, keys, decoding, draws)}
    return Job(program, features)


def _rows(
    model: LoadedModel,
    decoding: Decoding,
    arrays: Mapping[str, np.ndarray],
    steps: int,
    prompt_lengths: Sequence[int],
) -> Iterator[tuple[list[Output], bool]]:
    """Yields each row's best outputs, and whether more steps could not change them."""
    spec, rules = model.spec, decoding.rules
    for row, (ids, prompt) in enumerate(zip(arrays["outputs"], prompt_lengths, strict=False)):
        limit = rules.limit_after(prompt, decoding.limit)
        if decoding.beam_size > 1:
            beams = {name: value[row] for name, value in arrays.items()}
            best = _best_beams(model, beams, decoding, min(steps, limit))
            is_settled = bool(beams["settled"])
        elif spec.settings.predict_fn or spec.network.model_type == "aligned":
            output = _output(ids if spec.settings.predict_fn else ids[:steps])
            finish: Finish = (
                "stop" if output.finish == "length" else "end"
            )  # Neither has our limit.
            best, is_settled = [dataclasses.replace(output, finish=finish)], True
        else:
            best = [_output(ids[: min(steps, limit)])]
            is_settled = best[0].finish != "length" or steps >= limit
        for rank, output in enumerate(best):
            if rules.forces_end and len(output.ids) == limit:
                best[rank] = dataclasses.replace(output, finish="length")
        yield best, is_settled


def _sampling_features(
    group: batching.Group, keys: Sequence[int], decoding: Decoding, steps: int
) -> dict[str, np.ndarray]:
    """Returns what a `Sampler` reads. An example's draws depend on the seed and its place alone."""
    if not decoding.sampler:
        return {}
    places = [*group.places, *[group.places[0]] * (group.rows - len(group.places))]
    draws = [
        np.random.default_rng([decoding.seed, keys[n]]).random(steps, np.float32) for n in places
    ]
    return {
        "draws": np.stack(draws),
        "temperature": np.full(group.rows, decoding.temperature, np.float32),
        "top_p": np.full(group.rows, decoding.top_p, np.float32),
    }


def _best_beams(
    model: LoadedModel, beams: Mapping[str, np.ndarray], decoding: Decoding, steps: int
) -> list[Output]:
    """Returns the finished hypotheses, and after them any that the limit cut short."""
    best, end_ids = [], (EOS_ID, *model.spec.network.options[-1].end_tokens)
    for place in np.flatnonzero(beams["finished_found"]):
        ids = beams["finished_ids"][place][: beams["finished_lengths"][place]].tolist()
        score = float(beams["finished_scores"][place]) * decoding.ranking.penalty(len(ids))
        best.append(Output(ids, score, finish="end" if ids[-1] in end_ids else "length"))
    for live_ids, log_prob in zip(beams["live_ids"], beams["live_log_probs"], strict=True):
        best.append(_output(live_ids[:steps], float(log_prob)))
    return best[: decoding.ranking.n_best]


def _output(ids: np.ndarray, score: float | None = None) -> Output:
    before = before_the_end(ids.tolist())
    if EOS_ID in ids:
        return Output([*before, EOS_ID], score, finish="end")
    return Output(before, score, finish="length")
