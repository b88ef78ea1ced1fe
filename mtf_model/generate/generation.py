"""From inputs to outputs: all at once and in order, or each as soon as it is finished."""

import collections
import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from mtf_model.compat.quiet import quiet_loggers
from mtf_model.errors import UsageError
from mtf_model.generate import engine, in_graph
from mtf_model.generate.engine import Engine
from mtf_model.generate.outputs import Output
from mtf_model.generate.request import Request
from mtf_model.generate.request_processor import IncrementalDetokenizer, RequestProcessor
from mtf_model.io.progress import Progress
from mtf_model.loader.loaded_model import LoadedModel
from mtf_model.tokenizers.chat import Conversation
from mtf_model.tokenizers.tokenizing import Tokenizer, Tokens, checked_text

# For each of some inputs' places in a call, its outputs, or the failure that it alone has caused.
_Finished = dict[int, list[Output] | UsageError]


class _Encoder:
    """Tokenizes and truncates inputs, and counts whatever that loses."""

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
    """Tokenizes and truncates inputs, with a warning for whatever that loses."""
    encoder = _Encoder(model, new_tokens)
    examples = list(map(encoder.encode, prompts))
    encoder.report()
    return examples


def generate(model: LoadedModel, prompts: Sequence[Any], processor: RequestProcessor) -> list[Any]:
    """Returns the result for each prompt, in order. The first failure is raised."""
    examples = encode_prompts(model, prompts, processor.params.limit)
    joins = list(map(processor.joins, prompts))
    if not processor.streams:
        return list(map(processor.result, outputs_of(model, examples, processor), joins))
    if processor.is_scored or processor.is_a_list:
        raise UsageError(
            "stream gives the pieces of one text, so logprobs, return_scores, n_best and "
            "num_return_sequences cannot apply. Leave them out, or leave out stream."
        )
    processor.params.announce()
    requests = (processor.requests(each["inputs"], place)[0] for place, each in enumerate(examples))
    return [_stream(model, r, processor, j) for r, j in zip(requests, joins, strict=True)]


def generate_as_finished(
    model: LoadedModel, windows: Iterable[Mapping[int, Any]], processor: RequestProcessor
) -> Iterator[dict[int, Any]]:
    """Yields the results of some prompts, by their places, as soon as they are finished.

    Each window has some prompts by their places in the whole call, and is read only when the work
    before it runs low. The result of a prompt that fails by its own fault is its `UsageError`.
    """
    encoder, joins = _Encoder(model, processor.params.limit), dict[int, bool]()
    refused: dict[int, Any] = {}

    def encoded(window: Mapping[int, Any]) -> dict[int, Tokens]:
        examples = {}
        for place, prompt in window.items():
            try:
                examples[place], joins[place] = encoder.encode(prompt), processor.joins(prompt)
            except UsageError as error:
                refused[place] = error
        return examples

    for finished in itertools.chain(_as_finished(model, map(encoded, windows), processor), [{}]):
        results = {place: refused.pop(place) for place in list(refused)}
        for place, found in finished.items():
            is_joined = joins.pop(place)
            results[place] = (
                processor.result(found, is_joined) if isinstance(found, list) else found
            )
        if results:
            yield results
    encoder.report()


def outputs_of(
    model: LoadedModel, examples: Sequence[Tokens], processor: RequestProcessor
) -> list[list[Output]]:
    """Returns the ids and scores of each tokenized example's outputs."""
    outputs: dict[int, list[Output]] = {}
    with Progress("SamplingParams", len(examples), "example") as progress:
        for finished in _as_finished(
            model, [dict(enumerate(examples))], processor, progress.update
        ):
            for place, found in finished.items():
                if isinstance(found, UsageError):
                    raise UsageError(f"Input {place + 1}: {found}") if len(examples) > 1 else found
                outputs[place] = found
            progress.update(len(outputs))
    return [outputs[place] for place in range(len(examples))]


def _as_finished(
    model: LoadedModel,
    windows: Iterable[Mapping[int, Tokens]],
    processor: RequestProcessor,
    report: Callable[[int], None] = lambda _: None,
) -> Iterator[_Finished]:
    """Decodes in the engine or else in the graph, which `report`s its progress within a window."""
    processor.params.announce()
    if engine.why_no_engine(model):
        batches: Iterable[_Finished] = (
            {**in_graph.outputs(model, window, processor.params, processor.is_scored, report)}
            for window in windows
        )
    else:
        batches = _from_the_engine(model, windows, processor)
    finishes = collections.Counter[str | None]()
    for finished in batches:
        for found in finished.values():
            if isinstance(found, list):
                finishes.update(output.finish for output in found[: processor.samples])
        yield finished
    processor.report_cuts(finishes["length"], finishes.total())


def _from_the_engine(
    model: LoadedModel, windows: Iterable[Mapping[int, Tokens]], processor: RequestProcessor
) -> Iterator[_Finished]:
    """Makes a request for each sample of each example, and gathers an example's samples again."""
    requests = (
        {
            (place, sample): request
            for place, example in window.items()
            for sample, request in enumerate(processor.requests(example["inputs"], place))
        }
        for window in windows
    )
    begun = collections.defaultdict[int, dict[int, Any]](dict)
    for done in engine.as_finished(model, requests, processor.draft):
        finished: _Finished = {}
        for (place, sample), found in done.items():
            begun[place][sample] = found
            if len(begun[place]) == processor.samples:
                samples = [each for _, each in sorted(begun.pop(place).items())]
                error = next((each for each in samples if isinstance(each, UsageError)), None)
                finished[place] = error or [*itertools.chain(*samples)]
        yield finished


def _stream(
    model: LoadedModel, request: Request, processor: RequestProcessor, joins: bool
) -> Iterator[str]:
    """Yields one output's text in pieces. Its own engine steps only as the pieces are read."""
    streaming, detokenizer = (
        Engine(model, draft=processor.draft),
        IncrementalDetokenizer(processor, joins),
    )
    streaming.add_request(request)
    while not streaming.is_idle:
        with quiet_loggers():
            updates = streaming.step()
        for update in updates:
            if update.error:
                raise update.error
            (output,) = update.outputs
            if piece := detokenizer.add(output, update.is_final):
                yield piece
            processor.report_cuts(int(output.finish == "length"), 1)
