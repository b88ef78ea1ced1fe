"""From inputs to outputs: all at once and in order, or each as soon as it is finished."""

import collections
import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from mtf_model.errors import UsageError
from mtf_model.generate import engine, in_graph, streaming
from mtf_model.generate.recipe import Recipe
from mtf_model.io.progress import Progress
from mtf_model.loader.loaded_model import LoadedModel
from mtf_model.tokenizers.chat import Conversation
from mtf_model.tokenizers.tokenizing import Tokenizer, Tokens, checked_text

# For each of some inputs' places in a call, its outputs, or the failure that it alone has caused.
_Finished = dict[int, list[engine.Output] | UsageError]


class _Encoder:
    """Tokenizes and shapes inputs, and keeps an account of whatever that loses."""

    def __init__(self, model: LoadedModel, new_tokens: int) -> None:
        """A prompt that must be cut leaves room for `new_tokens` in a language model's context."""
        spec, lengths = model.spec, model.spec.plan.lengths
        self._tokenizer, self._converter = Tokenizer(spec.vocabularies), spec.converter()
        self._longest = lengths.inputs + (spec.network.model_type == "lm")  # With its end token.
        self._kept = lengths.kept_of_a_prompt(lengths.inputs + 1, new_tokens)
        self._tighter = spec.with_lengths(
            dataclasses.replace(lengths, inputs=self._kept)
        ).converter()

    def encode(self, prompt: Any) -> Tokens:
        """Returns a prompt's ids. A conversation that is too long loses its oldest turns first."""
        tokenizer = self._tokenizer
        prompt = tokenizer.as_read(checked_text("inputs", prompt))
        whole = tokenizer.encode(prompt, None)
        if len(whole["inputs"]) > self._longest and isinstance(prompt, Conversation):
            whole = tokenizer.encode(tokenizer.shortened(prompt, self._kept), None)
        shaped = self._converter.shape(whole)
        return self._tighter.shape(whole) if len(whole["inputs"]) > self._longest else shaped

    def report(self) -> None:
        self._tokenizer.report_unknown_characters("the inputs")
        self._converter.report_cuts("the inputs")


def encode_prompts(model: LoadedModel, prompts: Iterable[Any], new_tokens: int = 1) -> list[Tokens]:
    """Tokenizes and shapes inputs, with a warning for whatever that loses."""
    encoder = _Encoder(model, new_tokens)
    examples = list(map(encoder.encode, prompts))
    encoder.report()
    return examples


def generate(model: LoadedModel, prompts: Sequence[Any], recipe: Recipe) -> list[Any]:
    """Returns the recipe's result for each prompt, in order. The first failure is raised."""
    examples = encode_prompts(model, prompts, recipe.decoding.limit)
    joins = list(map(recipe.joins, prompts))
    if not recipe.streams:
        return list(map(recipe.result, outputs_of(model, examples, recipe), joins))
    if recipe.is_scored or recipe.is_a_list:
        raise UsageError(
            "stream gives the pieces of one text, so logprobs, return_scores, n_best and "
            "num_return_sequences cannot apply. Leave them out, or leave out stream."
        )
    recipe.decoding.announce()
    requests = (recipe.requests(each["inputs"], place)[0] for place, each in enumerate(examples))
    return [streaming.stream(model, r, recipe, j) for r, j in zip(requests, joins, strict=True)]


def generate_as_finished(
    model: LoadedModel, windows: Iterable[Mapping[int, Any]], recipe: Recipe
) -> Iterator[dict[int, Any]]:
    """Yields the results of some prompts, by their places, as soon as they are finished.

    Each window has some prompts by their places in the whole call, and is read only when the work
    before it runs low. The result of a prompt that fails by its own fault is its `UsageError`.
    """
    encoder, joins = _Encoder(model, recipe.decoding.limit), dict[int, bool]()
    refused: dict[int, Any] = {}

    def encoded(window: Mapping[int, Any]) -> dict[int, Tokens]:
        examples = {}
        for place, prompt in window.items():
            try:
                examples[place], joins[place] = encoder.encode(prompt), recipe.joins(prompt)
            except UsageError as error:
                refused[place] = error
        return examples

    for finished in itertools.chain(_as_finished(model, map(encoded, windows), recipe), [{}]):
        results = {place: refused.pop(place) for place in list(refused)}
        for place, found in finished.items():
            is_joined = joins.pop(place)
            results[place] = recipe.result(found, is_joined) if isinstance(found, list) else found
        if results:
            yield results
    encoder.report()


def outputs_of(
    model: LoadedModel, examples: Sequence[Tokens], recipe: Recipe
) -> list[list[engine.Output]]:
    """Returns the ids and scores from which the recipe makes each shaped example's result."""
    outputs: dict[int, list[engine.Output]] = {}
    with Progress("Decoding", len(examples), "example") as progress:
        for finished in _as_finished(model, [dict(enumerate(examples))], recipe, progress.update):
            for place, found in finished.items():
                if isinstance(found, UsageError):
                    raise UsageError(f"Input {place + 1}: {found}") if len(examples) > 1 else found
                outputs[place] = found
            progress.update(len(outputs))
    return [outputs[place] for place in range(len(examples))]


def _as_finished(
    model: LoadedModel,
    windows: Iterable[Mapping[int, Tokens]],
    recipe: Recipe,
    report: Callable[[int], None] = lambda _: None,
) -> Iterator[_Finished]:
    """Decodes in the engine or else in the graph, which `report`s its progress within a window."""
    recipe.decoding.announce()
    if engine.why_no_engine(model):
        batches: Iterable[_Finished] = (
            {**in_graph.outputs(model, window, recipe.decoding, recipe.is_scored, report)}
            for window in windows
        )
    else:
        batches = _from_the_engine(model, windows, recipe)
    finishes = collections.Counter[str | None]()
    for finished in batches:
        for found in finished.values():
            if isinstance(found, list):
                finishes.update(output.finish for output in found[: recipe.samples])
        yield finished
    recipe.report_cuts(finishes["length"], finishes.total())


def _from_the_engine(
    model: LoadedModel, windows: Iterable[Mapping[int, Tokens]], recipe: Recipe
) -> Iterator[_Finished]:
    """Makes a request for each sample of each example, and gathers an example's samples again."""
    requests = (
        {
            (place, sample): request
            for place, example in window.items()
            for sample, request in enumerate(recipe.requests(example["inputs"], place))
        }
        for window in windows
    )
    begun = collections.defaultdict[int, dict[int, Any]](dict)
    for done in engine.as_finished(model, requests, recipe.draft):
        finished: _Finished = {}
        for (place, sample), found in done.items():
            begun[place][sample] = found
            if len(begun[place]) == recipe.samples:
                samples = [each for _, each in sorted(begun.pop(place).items())]
                error = next((each for each in samples if isinstance(each, UsageError)), None)
                finished[place] = error or [*itertools.chain(*samples)]
        yield finished
