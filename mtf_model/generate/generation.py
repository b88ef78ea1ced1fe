"""From inputs to outputs: all at once and in order, or each as soon as it is finished."""

import collections
import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from mtf_model.compat.quiet import quiet_loggers
from mtf_model.errors import UsageError
from mtf_model.generate import engine, in_graph
from mtf_model.generate.answers import Answer
from mtf_model.generate.engine import Engine
from mtf_model.generate.outputs import Output, RequestOutput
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

    def answers(
        self, processor: RequestProcessor, prompt: Any, place: int, whole: Tokens | None = None
    ) -> list[Answer]:
        """Returns a prompt's answers, with their requests. `whole` has its ids, if known."""
        document = processor.document(prompt if whole else checked_text("inputs", prompt))
        sentences = [whole] if whole and not document.gaps else map(self.encode, document.sentences)
        return processor.answers(document, [each["inputs"] for each in sentences], place)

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
    encoder = _Encoder(model, processor.params.limit)
    answers = [encoder.answers(processor, prompt, place) for place, prompt in enumerate(prompts)]
    encoder.report()
    joins = list(map(processor.joins, prompts))
    if not processor.streams:
        return list(map(processor.result, _in_order(model, answers, processor), joins))
    if processor.is_scored or processor.is_a_list:
        raise UsageError(
            "stream gives the pieces of one text, so logprobs, return_scores, n_best and "
            "num_return_sequences cannot apply. Leave them out, or leave out stream."
        )
    processor.params.announce()
    return [_stream(model, a, processor, j) for (a,), j in zip(answers, joins, strict=True)]


def generate_as_finished(
    model: LoadedModel, windows: Iterable[Mapping[int, Any]], processor: RequestProcessor
) -> Iterator[dict[int, Any]]:
    """Yields the results of some prompts, by their places, as soon as they are finished.

    Each window has some prompts by their places in the whole call, and is read only when the work
    before it runs low. The result of a prompt that fails by its own fault is its `UsageError`.
    """
    encoder, joins = _Encoder(model, processor.params.limit), dict[int, bool]()
    refused: dict[int, Any] = {}

    def encoded(window: Mapping[int, Any]) -> dict[int, list[Answer]]:
        answers = {}
        for place, prompt in window.items():
            try:
                answers[place] = encoder.answers(processor, prompt, place)
                joins[place] = processor.joins(prompt)
            except UsageError as error:
                refused[place] = error
        return answers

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
    model: LoadedModel,
    examples: Sequence[Tokens],
    texts: Sequence[Any],
    processor: RequestProcessor,
) -> list[list[Output]]:
    """Returns each tokenized example's outputs. Its text is read only if it has to be split."""
    encoder = _Encoder(model, processor.params.limit)
    pairs = enumerate(zip(texts, examples, strict=True))
    answers = [encoder.answers(processor, text, place, whole) for place, (text, whole) in pairs]
    return _in_order(model, answers, processor)


def _in_order(
    model: LoadedModel, answers: Sequence[list[Answer]], processor: RequestProcessor
) -> list[list[Output]]:
    outputs: dict[int, list[Output]] = {}
    with Progress("Decoding", len(answers), "example") as progress:
        for finished in _as_finished(model, [dict(enumerate(answers))], processor):
            for place, found in finished.items():
                if isinstance(found, UsageError):
                    raise UsageError(f"Input {place + 1}: {found}") if len(answers) > 1 else found
                outputs[place] = found
            progress.update(len(outputs))
    return [outputs[place] for place in range(len(answers))]


def _as_finished(
    model: LoadedModel, windows: Iterable[Mapping[int, list[Answer]]], processor: RequestProcessor
) -> Iterator[_Finished]:
    """Decodes the requests of all the answers together, in the engine or else in the graph."""
    processor.params.announce()
    unfinished: dict[int, list[Answer]] = {}
    begun = collections.defaultdict[int, dict[int, list[Output]]](dict)

    def requests_of(window: Mapping[int, list[Answer]]) -> dict[tuple[int, int, int], Request]:
        unfinished.update(window)
        return {
            (place, sample, number): request
            for place, answers in window.items()
            for sample, answer in enumerate(answers)
            for number, request in enumerate(answer.requests)
        }

    def gathered(place: int, sample: int, number: int, found: Any) -> _Finished:
        if isinstance(found, UsageError):
            return {place: found}
        if whole := unfinished[place][sample].add(number, RequestOutput(number, found, True)):
            begun[place][sample] = whole.outputs
        if len(begun[place]) < processor.samples:
            return {}
        samples = [outputs for _, outputs in sorted(begun[place].items())]
        finishes.update(outputs[0].finish for outputs in samples)
        return {place: [*itertools.chain(*samples)]}

    requests, finishes = map(requests_of, windows), collections.Counter[str | None]()
    batches: Iterable[Mapping[tuple[int, int, int], Any]] = (
        in_graph.as_finished(model, requests, processor.params, processor.is_scored)
        if engine.why_no_engine(model)
        else engine.as_finished(model, requests, processor.draft)
    )
    for done in batches:
        finished: _Finished = {}
        for (place, sample, number), found in done.items():
            if place in unfinished and place not in finished:  # Another request may have failed.
                finished |= gathered(place, sample, number, found)
        for place in finished:
            del unfinished[place]
            begun.pop(place, None)
        yield finished
    processor.report_cuts(finishes["length"], finishes.total())


def _stream(
    model: LoadedModel, answer: Answer, processor: RequestProcessor, joins: bool
) -> Iterator[str]:
    """Yields one answer's text in pieces. Its own engine steps only as the pieces are read."""
    streaming = Engine(model, draft=processor.draft)
    detokenizer = IncrementalDetokenizer(processor, joins)
    numbers = {streaming.add_request(request): n for n, request in enumerate(answer.requests)}
    while not streaming.is_idle:
        with quiet_loggers():
            updates = streaming.step()
        for update in filter(None, (answer.add(numbers[u.request_id], u) for u in updates)):
            if update.error:
                raise update.error
            (output,) = update.outputs
            if piece := detokenizer.add(output, update.is_final):
                yield piece
            processor.report_cuts(int(update.is_final and output.finish == "length"), 1)
