"""Decodes with a loop inside the graph, for the models that the engine cannot drive."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from mtf_model.generate import generation_config
from mtf_model.generate.outputs import FinishReason, Output
from mtf_model.generate.sampling_params import SamplingParams
from mtf_model.loader import batching
from mtf_model.loader.batching import explaining_memory
from mtf_model.loader.loaded_model import Job, LoadedModel
from mtf_model.loader.spec import ModelSpec
from mtf_model.models.decoding.beam import BeamSearch
from mtf_model.models.decoding.decode import Decode, UserPrediction
from mtf_model.models.decoding.sampling import GraphSampler
from mtf_model.score import scorer
from mtf_model.tokenizers.tokenizing import Tokens, before_the_end
from mtf_model.tokenizers.vocabularies import EOS_ID

_FEWEST_STEPS = 32


def program_for(
    spec: ModelSpec, params: SamplingParams, steps: int
) -> BeamSearch | Decode | UserPrediction:
    """Returns the program whose loop decodes as the parameters ask."""
    if predict_fn := spec.settings.predict_fn:
        return UserPrediction(spec.network, predict_fn, "outputs")
    if names := [name for name in generation_config.FOR_THE_ENGINE if name in params.options]:
        generation_config.warn_once(
            f"A decoding loop inside a graph cannot apply the model's {' or '.join(names)}."
        )
    if params.beam_size > 1:
        return BeamSearch(spec.network, steps, params.limit, params.ranking, params.rules)
    sampler = GraphSampler(params.top_k, params.top_p < 1) if params.temperature else None
    return Decode(spec.network, steps, params.limit, sampler, params.rules)


def outputs(
    model: LoadedModel,
    by_place: Mapping[int, Tokens],
    params: SamplingParams,
    is_scored: bool,
    report: Callable[[int], None],
) -> dict[int, list[Output]]:
    """Returns each example's best outputs. Without beams, their scores take a second pass.

    An example's place keys its random draws. `report` is told how many examples are done.
    """
    places, examples = list(by_place), list(by_place.values())
    found = _decoded(model, examples, places, params, report)
    if params.beam_size > 1 or not is_scored:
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
    params: SamplingParams,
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
    with explaining_memory(spec.plan, params.beam_size):
        for is_final in (False, False, True):
            steps_for = functools.partial(
                _steps, params, is_final or bool(spec.settings.predict_fn)
            )
            pending = [
                n
                for n, steps in enumerate(tried)
                if n not in results and steps < steps_for(longest)
            ]
            groups = batching.groups(spec, examples, lengths, pending, params.beam_size, longest)
            all_steps = [steps_for(group.lengths["inputs"]) for group in groups]
            jobs = map(
                functools.partial(_job, model, params, keys), groups, all_steps, itertools.count()
            )
            done = model.run_all(jobs, side_by_side=True)
            for group, steps, arrays in zip(groups, all_steps, done, strict=True):
                longest = max(longest, group.lengths["inputs"])
                prompts = [len(examples[place]["inputs"]) for place in group.places]
                rows = _rows(model, params, arrays, steps, prompts)
                for place, (found, is_settled) in zip(group.places, rows, strict=True):
                    tried[place] = steps
                    if is_settled or steps == params.limit:
                        results[place] = found
                report(len(results))
    return [results[place] for place in range(len(examples))]


def _steps(params: SamplingParams, in_full: bool, input_length: int) -> int:
    """Returns a cache's length that most outputs end in, for inputs padded to this length."""
    if in_full:
        return params.limit
    # Until it is sure of the best, a search goes on long after that has ended.
    is_exhaustive = params.beam_size > 1 and params.ranking.looks_ahead
    steps = max(_FEWEST_STEPS, input_length * (4 if is_exhaustive else 3) // 2)
    return params.limit if params.limit <= 1.25 * steps else steps


def _job(
    model: LoadedModel,
    params: SamplingParams,
    keys: Sequence[int],
    group: batching.Group,
    steps: int,
    number: int,
) -> Job:
    program = program_for(model.spec, params, steps)
    if isinstance(program, UserPrediction):
        return Job(program, group.features(), keys[0] + number, params.seed)
    draws = group.lengths["inputs"] if model.spec.network.model_type == "aligned" else steps
    features = {**group.features(), **_sampling_features(group, keys, params, draws)}
    return Job(program, features)


def _rows(
    model: LoadedModel,
    params: SamplingParams,
    arrays: Mapping[str, np.ndarray],
    steps: int,
    prompt_lengths: Sequence[int],
) -> Iterator[tuple[list[Output], bool]]:
    """Yields each row's best outputs, and whether more steps could not change them."""
    spec, rules = model.spec, params.rules
    for row, (ids, prompt) in enumerate(zip(arrays["outputs"], prompt_lengths, strict=False)):
        limit = rules.limit_after(prompt, params.limit)
        if params.beam_size > 1:
            beams = {name: value[row] for name, value in arrays.items()}
            best = _best_beams(model, beams, params, min(steps, limit))
            is_settled = bool(beams["settled"])
        elif spec.settings.predict_fn or spec.network.model_type == "aligned":
            output = _output(ids if spec.settings.predict_fn else ids[:steps])
            finish: FinishReason = (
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
    group: batching.Group, keys: Sequence[int], params: SamplingParams, steps: int
) -> dict[str, np.ndarray]:
    """Returns what a `GraphSampler` reads. An example's draws depend on its place and the seed."""
    if not params.temperature:
        return {}
    places = [*group.places, *[group.places[0]] * (group.rows - len(group.places))]
    draws = [
        np.random.default_rng([params.seed, keys[n]]).random(steps, np.float32) for n in places
    ]
    return {
        "draws": np.stack(draws),
        "temperature": np.full(group.rows, params.temperature, np.float32),
        "top_p": np.full(group.rows, params.top_p, np.float32),
    }


def _best_beams(
    model: LoadedModel, beams: Mapping[str, np.ndarray], params: SamplingParams, steps: int
) -> list[Output]:
    """Returns the finished hypotheses, and after them any that the limit cut short."""
    best, end_ids = [], (EOS_ID, *model.spec.network.options[-1].end_tokens)
    for place in np.flatnonzero(beams["finished_found"]):
        ids = beams["finished_ids"][place][: beams["finished_lengths"][place]].tolist()
        score = float(beams["finished_scores"][place]) * params.ranking.penalty(len(ids))
        best.append(Output(ids, score, finish="end" if ids[-1] in end_ids else "length"))
    for live_ids, log_prob in zip(beams["live_ids"], beams["live_log_probs"], strict=True):
        best.append(_output(live_ids[:steps], float(log_prob)))
    return best[: params.ranking.n_best]


def _output(ids: np.ndarray, score: float | None = None) -> Output:
    before = before_the_end(ids.tolist())
    if EOS_ID in ids:
        return Output([*before, EOS_ID], score, finish="end")
    return Output(before, score, finish="length")
