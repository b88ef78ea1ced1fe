"""The bodies of responses, whole or as the chunks of a stream, in OpenAI's terms."""

import base64
import dataclasses
import time
import uuid
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from mtf_model.generate.outputs import Output, RequestOutput, Token
from mtf_model.generate.request_processor import IncrementalDetokenizer
from mtf_model.io import json_files
from mtf_model.server.input_processor import ProcessedRequest
from mtf_model.server.tool_calls import CallParser

Json = dict[str, Any]


def as_events(chunks: Iterable[Json]) -> str:
    return "".join(f"data: {json_files.dumps(chunk)}\n\n" for chunk in chunks)


class ResponseBuilder:
    """Builds the response to one HTTP request, whose parsed `body` it is given.

    Attributes:
        results: What the request's jobs returned, which the handler sets before any other call.
        new_tokens: The tokens that have been written or scored so far.
    """

    _PREFIX = ""
    streams = False

    def __init__(self, body: Any, processed: ProcessedRequest, model_name: str) -> None:
        self._body, self.processed, self.new_tokens = body, processed, 0
        self.results: Sequence[Any] = ()
        self._head = {
            "id": f"{self._PREFIX}-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": model_name,
        }
        self._warnings = {"warnings": processed.warnings} if processed.warnings else {}

    def add(self, updates: Mapping[int, RequestOutput]) -> list[Json]:
        """Takes the engine's outputs, and returns a chunk for each that has something new."""
        return []

    def last_chunks(self) -> list[Json]:
        return []

    def whole(self) -> Json:
        return {**self._head, **self._contents(), "usage": self._usage(), **self._warnings}

    def _contents(self) -> Json:
        raise NotImplementedError

    def _usage(self) -> Json:
        return {
            "prompt_tokens": self.processed.prompt_tokens,
            "completion_tokens": self.new_tokens,
            "total_tokens": self.processed.prompt_tokens + self.new_tokens,
        }


@dataclasses.dataclass
class _ChoiceState:
    """How much of one output has been sent. `place` is that of its answer."""

    place: int
    detokenizer: IncrementalDetokenizer
    parser: CallParser | None
    tokens: int = 0
    offset: int = 0
    is_begun: bool = False


class _GenerationResponse(ResponseBuilder):
    _OBJECT = _CHUNK = ""

    def __init__(self, body: Any, processed: ProcessedRequest, model_name: str) -> None:
        super().__init__(body, processed, model_name)
        self.streams = processed.processor.streams
        self._choices: dict[int, _ChoiceState] = {}
        self._finished: list[Json] = []

    def add(self, updates: Mapping[int, RequestOutput]) -> list[Json]:
        n_best = self.processed.processor.params.ranking.n_best
        parts = [
            part
            for place, update in updates.items()
            for rank, output in enumerate(update.outputs)
            if (part := self._part(place * n_best + rank, place, output, update.is_final))
        ]
        if self.streams:
            return [self._chunk([part], None) for part in parts]
        self._finished += parts
        return []

    def last_chunks(self) -> list[Json]:
        return [self._chunk([], self._usage())] if self._body.reports_usage_last else []

    def _chunk(self, choices: list[Json], usage: Json | None) -> Json:
        warnings, self._warnings = self._warnings, {}
        chunk = {**self._head, "object": self._CHUNK, "choices": choices, **warnings}
        return {**chunk, "usage": usage} if self._body.reports_usage_last else chunk

    def _contents(self) -> Json:
        choices = sorted(self._finished, key=lambda choice: choice["index"])
        return {"object": self._OBJECT, "choices": choices}

    def _part(self, index: int, place: int, output: Output, is_final: bool) -> Json | None:
        processor, tools = self.processed.processor, self.processed.tools
        if index not in self._choices:
            joins = self.processed.joins[place]
            detokenizer = IncrementalDetokenizer(processor, joins, cuts_stops=True)
            parser = CallParser(tools) if tools else None
            self._choices[index] = _ChoiceState(place, detokenizer, parser)
        choice = self._choices[index]
        text, calls = choice.detokenizer.add(output, is_final), list[Json]()
        if choice.parser:
            text, calls = choice.parser.add(text, is_final)
        tokens = None if processor.logprobs is None else processor.tokens(output, choice.tokens)
        self.new_tokens += len(output.ids) - choice.tokens
        choice.tokens = len(output.ids)
        if not (text or calls or tokens or is_final):
            return None
        reason = "tool_calls" if choice.parser and choice.parser.calls else "stop"
        part = {
            "index": index,
            **self._text(text, calls, choice),
            "logprobs": None if tokens is None else self._logprobs(tokens, choice),
            "finish_reason": {"length": "length", None: None}.get(output.finish, reason),
        }
        choice.is_begun = True
        return part

    def _text(self, text: str, calls: list[Json], choice: _ChoiceState) -> Json:
        raise NotImplementedError

    def _logprobs(self, tokens: Sequence[Token], choice: _ChoiceState) -> Json:
        raise NotImplementedError


class CompletionResponse(_GenerationResponse):
    _PREFIX, _OBJECT, _CHUNK = "cmpl", "text_completion", "text_completion"

    def _text(self, text: str, calls: list[Json], choice: _ChoiceState) -> Json:
        if self.processed.echoes and not choice.is_begun:
            text = self.processed.echoes[self._prompt_of(choice)].text + text
        return {"text": text}

    def _logprobs(self, tokens: Sequence[Token], choice: _ChoiceState) -> Json:
        unscored: Sequence[Token] = ()
        if self.processed.echoes and not choice.is_begun:
            echoed = self._echoed(self._prompt_of(choice))
            unscored, tokens = echoed[:1], [*echoed[1:], *tokens]
        offsets, nulls = [], [None] * len(unscored)
        for token in (*unscored, *tokens):
            offsets.append(choice.offset)
            choice.offset += len(token.text)
        return {
            "tokens": [token.text for token in (*unscored, *tokens)],
            "token_logprobs": [*nulls, *(token.logprob for token in tokens)],
            "top_logprobs": [*nulls, *map(_likeliest_by_text, tokens)],
            "text_offset": offsets,
        }

    def _prompt_of(self, choice: _ChoiceState) -> int:
        return choice.place // self.processed.processor.samples

    def _echoed(self, prompt: int) -> tuple[Token, ...]:
        """Returns a prompt's tokens. Nothing predicts the first, so its log-probability is void."""
        ids, scores = self.processed.echoes[prompt].ids.tolist(), self.results[prompt]
        missing = len(ids) - len(scores.log_probs)
        log_probs, top = [0.0] * missing + scores.log_probs, [[]] * missing + scores.top
        return self.processed.processor.tokens(Output(ids, None, log_probs, top))


def _likeliest_by_text(token: Token) -> dict[str, float]:
    """Returns a token's alternatives and itself. Of two that read alike, the likelier stands."""
    found: dict[str, float] = {}
    for each in (*token.top, token):
        found.setdefault(each.text, each.logprob)
    return found


class ChatResponse(_GenerationResponse):
    _PREFIX, _OBJECT, _CHUNK = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def _text(self, text: str, calls: list[Json], choice: _ChoiceState) -> Json:
        message: Json = {} if choice.is_begun else {"role": "assistant"}
        message["content"] = None if calls and not text else text
        if calls:
            unwanted = () if self.streams else ("index",)
            message["tool_calls"] = [{k: c[k] for k in c if k not in unwanted} for c in calls]
        return {"delta" if self.streams else "message": message}

    def _logprobs(self, tokens: Sequence[Token], choice: _ChoiceState) -> Json:
        spelling = self.processed.processor.spelling
        assert spelling is not None

        def entry(token: Token) -> Json:
            return {"token": token.text, "logprob": token.logprob, "bytes": [*spelling[token.id]]}

        return {"content": [{**entry(t), "top_logprobs": [*map(entry, t.top)]} for t in tokens]}


class ScoreResponse(ResponseBuilder):
    _PREFIX = "score"

    def _contents(self) -> Json:
        self.new_tokens = sum(map(len, self.results))
        data = [
            {"index": index, "score": sum(log_probs), "token_logprobs": log_probs}
            for index, log_probs in enumerate(self.results)
        ]
        return {"object": "score", "data": data}


class EmbeddingResponse(ResponseBuilder):
    _PREFIX = "embd"

    def _contents(self) -> Json:
        data = [
            {"object": "embedding", "index": index, "embedding": self._written(vector)}
            for index, vector in enumerate(self.results)
        ]
        return {"object": "list", "data": data}

    def _written(self, vector: np.ndarray) -> Any:
        if self._body.encoding_format == "base64":
            return base64.b64encode(vector.astype("<f4").tobytes()).decode()
        return vector.tolist()


class RerankResponse(ResponseBuilder):
    """A document's relevance is the probability of "true", among "true" and "false" alone."""

    _PREFIX = "rerank"

    def _contents(self) -> Json:
        true, false = np.reshape(self.results, (-1, 2)).T
        relevance, texts = np.exp(true - np.logaddexp(true, false)), self._body.texts
        results = [
            {"index": index, "relevance_score": float(relevance[index])}
            | ({"document": {"text": texts[index]}} if self._body.return_documents else {})
            for index in np.argsort(false - true, kind="stable")[: self._body.top_n].tolist()
        ]
        return {"object": "rerank", "results": results}
