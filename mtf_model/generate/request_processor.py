"""Turns one call's prompts into requests for the engine, and their outputs into text."""

import dataclasses
import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from mtf_model.errors import UsageError
from mtf_model.generate import engine
from mtf_model.generate.answers import Answer
from mtf_model.generate.decoding import choose_decoding
from mtf_model.generate.documents import Document, SentenceSplitter
from mtf_model.generate.logits_processors import LogitsProcessors
from mtf_model.generate.outputs import Hypothesis, HypothesisWithTokens, Output, Token
from mtf_model.generate.request import Request
from mtf_model.generate.sampling_params import (
    NOT_WITH_A_PATTERN,
    NOT_WITH_SENTENCES,
    PATTERNS,
    ExportParams,
    SamplingParams,
    checked,
)
from mtf_model.io.messages import counted, log
from mtf_model.loader.loaded_model import LoadedModel
from mtf_model.loader.spec import ModelSpec
from mtf_model.tokenizers.language_codes import iso_code, languages_of
from mtf_model.tokenizers.languages import Marks, translates
from mtf_model.tokenizers.token_bytes import Spelling, spelling_of
from mtf_model.tokenizers.vocabularies import Vocabularies, is_sentencepiece

_NEED_THE_ENGINE = [
    *(n for n in (*PATTERNS, *NOT_WITH_A_PATTERN) if n not in ExportParams.__annotations__),
    *("frequency_penalty", "presence_penalty", "logit_bias"),
]


@dataclasses.dataclass(frozen=True)
class RequestProcessor:
    """Makes the engine's requests for a prompt, and a user's results from their outputs.

    Attributes:
        samples: The answers to each prompt.
        is_a_list: Whether each prompt gets a list of results, and not just one.
        is_scored: Whether a result is a `Hypothesis`, and not just its text.
        logprobs: If a result has its tokens, the number of alternatives to each.
        spelling: The tokens' bytes, if a result has its tokens.
        continues_texts: Whether the model's outputs go on from its prompts' texts.
        splitter: Cuts prompts into sentences, if any may be cut.
        is_trained: Whether a run here has trained the model, which may have taught it languages.
    """

    params: SamplingParams
    logits_processors: LogitsProcessors
    samples: int = 1
    is_a_list: bool = False
    is_scored: bool = False
    logprobs: int | None = None
    spelling: Spelling | None = None
    streams: bool = False
    draft: LoadedModel | None = None
    continues_texts: bool = False
    splitter: SentenceSplitter | None = None
    is_trained: bool = False

    def joins(self, prompt: Any) -> bool:
        """Returns whether a prompt and its output make one text. A chat's answer stands alone."""
        prompt = self.logits_processors.tokenizer.as_read(prompt)
        return self.continues_texts and isinstance(prompt, str | bytes) and bool(prompt)

    def document(self, prompt: Any) -> Document:
        """Returns a prompt as its sentences, or else whole."""
        is_asked = "split_inputs" in self.params.options
        if not self.splitter or not (is_asked or translates(self._vocabularies, prompt)):
            return Document([prompt])
        if isinstance(prompt, str):
            source = self._marks(prompt).languages.source
            return self.splitter.split(prompt, (source and iso_code(source)) or "en")
        if is_asked:
            raise UsageError(
                "split_inputs='sentences' cuts texts, and an input is messages, bytes or token "
                "ids. Give a text, or leave it out."
            )
        return Document([prompt])

    def answers(self, document: Document, ids: Sequence[np.ndarray], place: int) -> list[Answer]:
        """Returns each of a prompt's answers, with its requests. `ids` has each sentence's.

        A sample depends on its number, and not on how many there are, or on whether MBR draws them.
        """
        options, answers = self.params.options, []
        marks = self._marks(document.sentences[0])
        firsts = [self._request(sentence, marks) for sentence in ids]
        for answer in range(self.samples):
            requests = [
                dataclasses.replace(first, draw_key=(place, answer + sample, sentence))
                for sentence, first in enumerate(firsts)
                for sample in range(options.get("mbr", 1))
            ]
            answers.append(Answer(requests, document, self.text, options.get("mbr_utility")))
        return answers

    def _marks(self, prompt: Any) -> Marks:
        marks = self.logits_processors.tokenizer.marks(languages_of(prompt))
        if marks.obstacle and not self.is_trained:
            raise UsageError(marks.obstacle)
        return marks

    def _request(self, prompt: np.ndarray, marks: Marks) -> Request:
        needs_scores = self.is_scored and self.params.beam_size == 1
        params = self.params
        if (limit := params.rules.limit_after(len(prompt), params.limit)) != params.limit:
            params = dataclasses.replace(params, limit=limit)
        return Request(
            inputs=prompt,
            params=params,
            logits_processor=self.logits_processors.for_prompt(prompt),
            log_probs=0 if needs_scores and self.logprobs is None else self.logprobs,
            streams=self.streams,
            biases=self.logits_processors.biases,
            first_token=marks.first_token,
            start_token=marks.start_token,
        )

    @property
    def _vocabularies(self) -> Vocabularies:
        return self.logits_processors.tokenizer.vocabularies

    def text(self, output: Output, joins: bool = False) -> Any:
        """Returns an output's text. `joins` is as for `LogitsProcessors.text`."""
        return self.text_of_ids(output.ids, joins) if output.text is None else output.text

    def text_of_ids(self, ids: Sequence[int], joins: bool = False) -> Any:
        """Returns the ids' text, with the `unknown_mark` or else nothing for each unknown token."""
        vocabulary, decode = self._vocabularies.targets, self.logits_processors.text
        unknown, size = getattr(vocabulary, "unk_id", None), vocabulary.vocab_size
        # An embedding table is padded, so a model can write ids that the vocabulary lacks.
        places = [n for n, token in enumerate(ids) if token == unknown or token >= size]
        # A choice is given back as it was written, with any characters that the vocabulary lacks.
        if not places or unknown is None or "choices" in self.logits_processors.options:
            return decode(ids, joins)
        known = np.delete(ids, places).tolist()
        text = decode(known, joins)
        if mark := self.params.options.get("unknown_mark"):
            for before, place in reversed(list(enumerate(places))):
                end = len(decode(known[: place - before], joins))
                text = text[:end] + mark + text[end:]
        return text

    def result(self, outputs: Sequence[Output], joins: bool = False) -> Any:
        """Returns what a user gets for one prompt, from the outputs of all its requests."""
        results = [self.text(output, joins) for output in outputs]
        if self.is_scored:
            results = list(map(self._hypothesis, outputs, results))
        return results if self.is_a_list else results[0]

    def tokens(self, output: Output, start: int = 0) -> tuple[Token, ...]:
        """Returns an output's tokens, from the one at `start`."""
        spelling = self.spelling
        assert spelling is not None
        assert output.log_probs is not None

        def token(id: int, logprob: float, top: Iterable[tuple[int, float]] = ()) -> Token:
            text = spelling[id].decode(errors="replace")
            return Token(int(id), text, float(logprob), tuple(token(*pair) for pair in top))

        return tuple(
            token(output.ids[n], output.log_probs[n], output.top[n] if output.top else ())
            for n in range(start, len(output.log_probs))
        )

    def report_cuts(self, cut: int, total: int) -> None:
        """Warns of outputs that a limit cut short, unless that limit is just what was asked for."""
        processors = self.logits_processors
        if cut and (processors.has_a_pattern or "max_new_tokens" not in processors.options):
            log.warning(
                f"{cut:,} of {counted(total, 'output')} hit the limit of "
                f"{processors.new_tokens} tokens before ending. Raise max_new_tokens to let "
                "them go on."
            )

    def _hypothesis(self, output: Output, text: str) -> Hypothesis:
        score = output.score
        assert score is not None
        normalized = score / self.params.ranking.penalty(max(1, len(output.ids)))
        if self.logprobs is None:
            return Hypothesis(text, score, normalized)
        return HypothesisWithTokens(text, score, normalized, self.tokens(output))


def request_processor_for(
    model: LoadedModel,
    defaults: Mapping[str, Any] | None = None,
    samples_unasked: bool = True,
    template: Any = None,
    **given: Any,
) -> RequestProcessor:
    """Checks the keywords of `MtfModel.generate`, against each other and against the model.

    The arguments are as for `choose_decoding`. A `draft` among them is a `LoadedModel`. `template`
    is the call's own, with which its prompts were made.
    """
    spec, given = model.spec, checked(given)
    params = choose_decoding(spec, defaults, samples_unasked, **given)
    samples = given.get("num_return_sequences", 1) if params.temperature else 1
    logprobs, streams = given.get("logprobs"), given.get("stream", False)
    uses = {
        **{name: given.get(name) for name in _NEED_THE_ENGINE},
        "num_return_sequences": samples > 1,
        "mbr": "mbr" in params.options,
        "logprobs": logprobs is not None,
        "draft": "draft" in given,
        "stream": streams,
    }
    used = [name for name, is_used in uses.items() if is_used]
    if used and (reason := engine.why_no_engine(model)):
        raise UsageError(f"{used[0]} cannot apply, since {reason}. Leave it out.")
    if streams and params.beam_size > 1:
        raise UsageError(
            f"stream cannot apply with beam_size={params.beam_size}, since the best beam is "
            "known only at the end. Leave out one of them."
        )
    logits_processors, vocabulary = LogitsProcessors(spec, params), spec.vocabularies.targets
    limit = len(logits_processors.prefix) + logits_processors.new_tokens
    # The model's max_length gives way to a prefix or a choice that needs more room.
    rules = dataclasses.replace(params.rules, min_new_tokens=logits_processors.needed)
    # SentencePiece drops the space before a target, so a model that learned pairs writes answers.
    writes_answers = is_sentencepiece(vocabulary) and spec.history.has_prompts
    return RequestProcessor(
        params=dataclasses.replace(params, limit=limit, rules=rules),
        logits_processors=logits_processors,
        samples=samples,
        is_a_list="n_best" in given or "num_return_sequences" in given,
        is_scored="n_best" in given or given.get("return_scores", False) or logprobs is not None,
        logprobs=logprobs,
        spelling=None if logprobs is None else spelling_of(vocabulary, "logprobs"),
        streams=streams,
        draft=given.get("draft"),
        continues_texts=spec.network.model_type == "lm" and not writes_answers,
        splitter=_splitter(spec, params.options, template),
        is_trained=spec.history.is_trained,
    )


def _splitter(
    spec: ModelSpec, options: Mapping[str, Any], template: Any
) -> SentenceSplitter | None:
    """Unasked, nothing is split for a model that was last trained on longer inputs."""
    history, asked = spec.history, options.get("split_inputs")
    reads_sentences = history.has_sentence_inputs or not history.is_trained
    is_usual = reads_sentences and options.keys().isdisjoint(NOT_WITH_SENTENCES)
    if asked == "none" or not (asked or is_usual):
        return None
    templates = [template, *(own.template for own in history.sources.values())]
    return SentenceSplitter(text for text in templates if text and "{" in text)


class IncrementalDetokenizer:
    """Takes an output as it grows, and returns the text that is new and can no longer change.

    `joins` is as for `LogitsProcessors.text`. With `cuts_stops`, the text ends before the first
    stop string that follows the prefix.
    """

    def __init__(self, processor: RequestProcessor, joins: bool, cuts_stops: bool = False) -> None:
        self._logits_processors = logits_processors = processor.logits_processors
        self._text = functools.partial(processor.text_of_ids, joins=joins)
        self._stops = logits_processors.stops if cuts_stops else None
        self._prefix_length = (
            len(self._text(logits_processors.prefix)) if logits_processors.prefix else 0
        )
        self._given = 0

    def add(self, output: Output, is_final: bool) -> str:
        if output.text is not None:
            piece, self._given = output.text[self._given :], len(output.text)
            return piece
        # A choice is given back as the user wrote it, which its first tokens need not spell.
        if "choices" in self._logits_processors.options and not is_final:
            return ""
        stops = self._stops
        text = stops.marked_text(output.ids, self._text) if stops else self._text(output.ids)
        start, cut_at = max(self._given, self._prefix_length), stops.texts if stops else ()
        found = [place for stop in cut_at if (place := text.find(stop, start)) >= 0]
        if found:
            text = text[: min(found)]
        elif not is_final:
            text = text.rstrip("\ufffd")  # The last character may lack some of its bytes.
            places = range(start, len(text))
            begun = (n for n in places if any(stop.startswith(text[n:]) for stop in cut_at))
            text = text[: next(begun, len(text))]
        piece, self._given = text[self._given :], max(self._given, len(text))
        return stops.without_marks(piece) if stops else str(piece)
