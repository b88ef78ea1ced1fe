"""Decodes with a loop inside the graph, for the models that the engine cannot drive."""

import collections
import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TypeVar

import numpy as np

from mtf_model.generate import generation_config
from mtf_model.generate.outputs import Output
from mtf_model.generate.request import Request
from mtf_model.generate.sampling_params import SamplingParams
from mtf_model.loader import batching
from mtf_model.loader.batching import explaining_memory
from mtf_model.loader.loaded_model import Job, LoadedModel
from mtf_model.loader.spec import ModelSpec
from mtf_model.models.decoding.beam import BeamSearch
from mtf_model.models.decoding.decode import Decode, UserPrediction
from mtf_model.models.decoding.sampling import GraphSampler
from mtf_model.score import scorer
from mtf_model.tokenizers.languages import Marks
from mtf_model.tokenizers.tokenizing import Tokens, before_the_end
from mtf_model.tokenizers.vocabularies import EOS_ID

_Key = TypeVar("_Key")
_DrawKey = tuple[int, ...]


def program_for(spec: ModelSpec, params: SamplingParams) -> BeamSearch | Decode | UserPrediction:
    """Returns the program whose loop decodes as the parameters ask."""
    if predict_fn := spec.settings.predict_fn:
        return UserPrediction(spec.network, predict_fn, "outputs")
    if names := [name for name in generation_config.FOR_THE_ENGINE if name in params.options]:
        generation_config.warn_once(
            f"A decoding loop inside a graph cannot apply the model's {' or '.join(names)}."
        )
    if params.beam_size > 1:
        return BeamSearch(spec.network, params.limit, params.ranking, params.rules)
    sampler = GraphSampler(params.top_k, params.top_p < 1, params.min_p)
    return Decode(spec.network, params.limit, sampler if params.temperature else None, params.rules)


def as_finished(
    any_model: LoadedModel,
    windows: Iterable[Mapping[_Key, Request]],
    params: SamplingParams,
    is_scored: bool,
) -> Iterator[dict[_Key, list[Output]]]:
    """Yields the best outputs of each batch's requests, under the requests' keys.

    Without beams, scores take a second pass, over a whole window.
    """
    for model, window in (part for each in windows for part in _by_language(any_model, each)):
        keys, draw_keys = list(window), [request.draw_key for request in window.values()]
        examples = [{"inputs": request.inputs} for request in window.values()]
        batches: Iterable[dict[int, list[Output]]] = _decoded(model, examples, draw_keys, params)
        if is_scored and params.beam_size == 1:
            found = {place: outputs for batch in batches for place, outputs in batch.items()}
            scored = _scored(model, [examples[place] for place in found], list(found.values()))
            batches = [dict(zip(found, scored, strict=True))]
        for batch in batches:
            yield {keys[place]: outputs for place, outputs in batch.items()}


def _by_language(
    model: LoadedModel, window: Mapping[_Key, Request]
) -> Iterator[tuple[LoadedModel, dict[_Key, Request]]]:
    """A graph has its target language's token within it, so each language has a model."""
    groups = collections.defaultdict[Marks, dict[_Key, Request]](dict)
    for key, each in window.items():
        groups[Marks(first_token=each.first_token, start_token=each.start_token)][key] = each
    for marks, requests in groups.items():
        yield dataclasses.replace(model, spec=model.spec.with_decoder_tokens(marks)), requests


def _scored(
    model: LoadedModel, examples: Sequence[Tokens], found: Sequence[list[Output]]
) -> list[list[Output]]:
    converter, end_tokens = model.spec.converter(), model.spec.network.options[-1].end_tokens
    chosen = [_as_chosen(only, end_tokens) for (only,) in found]
    pairs = [
        converter.shape({**example, "targets": np.array(output.ids, np.int32)})
        for example, output in zip(examples, chosen, strict=True)
    ]
    scores, _ = scorer.log_likelihoods(model, pairs, as_decoded=True)
    return [[dataclasses.replace(only, score=s)] for only, s in zip(chosen, scores, strict=True)]


def _as_chosen(output: Output, end_tokens: Sequence[int]) -> Output:
    """Drops an end-of-sequence token that the loop forced at the limit or after an end token."""
    ids = output.ids
    follows_an_end = len(ids) > 1 and ids[-2] in end_tokens
    is_forced = ids[-1:] == [EOS_ID] and (output.finish == "length" or follows_an_end)
    return dataclasses.replace(output, ids=ids[:-1]) if is_forced else output


def _decoded(
    model: LoadedModel,
    examples: Sequence[Tokens],
    keys: Sequence[_DrawKey],
    params: SamplingParams,
) -> Iterator[dict[int, list[Output]]]:
    """Decodes the examples in batches of like lengths, and yields each batch's outputs by place."""
    spec = model.spec
    lengths = {"inputs": spec.plan.lengths.inputs}
    groups = batching.groups(spec, examples, lengths, beams=params.beam_size)
    jobs = (_job(spec, params, keys, group, number) for number, group in enumerate(groups))
    with explaining_memory(spec.plan, params.beam_size):
        for group, arrays in zip(groups, model.run_all(jobs), strict=True):
            results = {}
            for row, place in enumerate(group.places):
                of_the_row = {name: value[row] for name, value in arrays.items()}
                results[place] = _best(spec, params, of_the_row, len(examples[place]["inputs"]))
            yield results


def _job(
    spec: ModelSpec,
    params: SamplingParams,
    keys: Sequence[_DrawKey],
    group: batching.PaddedBatch,
    number: int,
) -> Job:
    program = program_for(spec, params)
    if isinstance(program, UserPrediction):
        return Job(program, group.features(), keys[0][0] + number, params.seed)
    draws = group.lengths["inputs"] if spec.network.model_type == "aligned" else params.limit
    return Job(program, {**group.features(), **_sampling_features(group, keys, params, draws)})


def _best(
    spec: ModelSpec, params: SamplingParams, row: Mapping[str, np.ndarray], prompt_length: int
) -> list[Output]:
    """Returns one example's best outputs, from its row of each array that the program returned."""
    ids, limit = row["outputs"], params.rules.limit_after(prompt_length, params.limit)
    if spec.settings.predict_fn or spec.network.model_type == "aligned":
        output = _output(ids if spec.settings.predict_fn else ids[: params.limit])
        # Neither has a loop that our limit could have cut short.
        return [dataclasses.replace(output, finish="stop" if output.finish == "length" else "end")]
    steps = min(limit, params.limit)
    best = _best_beams(spec, row, params, steps) if params.beam_size > 1 else [_output(ids[:steps])]
    return [
        dataclasses.replace(output, finish="length")
        if params.rules.forces_end and len(output.ids) == limit
        else output
        for output in best
    ]


def _sampling_features(
    group: batching.PaddedBatch, keys: Sequence[_DrawKey], params: SamplingParams, steps: int
) -> dict[str, np.ndarray]:
    """Returns what a `GraphSampler` reads. An example's draws depend on its key and the seed."""
    if not params.temperature:
        return {}
    places = [*group.places, *[group.places[0]] * (group.rows - len(group.places))]
    draws = [
        np.random.default_rng([params.seed, *keys[n]]).random(steps, np.float32) for n in places
    ]
    return {
        "draws": np.stack(draws),
        "temperature": np.full(group.rows, params.temperature, np.float32),
        "top_p": np.full(group.rows, params.top_p, np.float32),
    }


def _best_beams(
    spec: ModelSpec, beams: Mapping[str, np.ndarray], params: SamplingParams, steps: int
) -> list[Output]:
    """Returns the finished hypotheses, and after them any that the limit cut short."""
    best, end_ids = [], (EOS_ID, *spec.network.options[-1].end_tokens)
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
