"""The bodies of responses, whole or as the chunks of a stream, in OpenAI's terms."""

import dataclasses
import time
import uuid
from collections.abc import Mapping, Sequence
from typing import Any

from mtf_model.generate.outputs import Output, RequestOutput, Token
from mtf_model.generate.request_processor import IncrementalDetokenizer
from mtf_model.server.input_processor import ProcessedRequest

Json = dict[str, Any]


@dataclasses.dataclass
class _ChoiceState:
    """How much of one output has been sent."""

    detokenizer: IncrementalDetokenizer
    tokens: int = 0
    offset: int = 0
    is_begun: bool = False


class CompletionResponse:
    """Builds a completion's response from the engine's outputs for one HTTP request.

    Attributes:
        new_tokens: The tokens that have been written so far.
    """

    _PREFIX, _OBJECT, _CHUNK = "cmpl", "text_completion", "text_completion"

    def __init__(self, processed: ProcessedRequest, model_name: str) -> None:
        self.processed, self.new_tokens = processed, 0
        self._head = {
            "id": f"{self._PREFIX}-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": model_name,
        }
        self._choices: dict[int, _ChoiceState] = {}
        self._finished: list[Json] = []

    def add(self, updates: Mapping[int, RequestOutput]) -> list[Json]:
        """Returns a chunk for each output that has something new."""
        processor = self.processed.processor
        parts = [
            self._part(
                place * processor.params.ranking.n_best + rank, place, output, update.is_final
            )
            for place, update in updates.items()
            for rank, output in enumerate(update.outputs)
        ]
        if not processor.streams:
            self._finished += filter(None, parts)
        return [{**self._head, "object": self._CHUNK, "choices": [p]} for p in parts if p]

    def whole(self) -> Json:
        choices = sorted(self._finished, key=lambda choice: choice["index"])
        return {**self._head, "object": self._OBJECT, "choices": choices, "usage": self._usage()}

    def usage_chunk(self) -> Json:
        return {**self._head, "object": self._CHUNK, "choices": [], "usage": self._usage()}

    def _usage(self) -> Json:
        return {
            "prompt_tokens": self.processed.prompt_tokens,
            "completion_tokens": self.new_tokens,
            "total_tokens": self.processed.prompt_tokens + self.new_tokens,
        }

    def _part(self, index: int, place: int, output: Output, is_final: bool) -> Json | None:
        processor = self.processed.processor
        if index not in self._choices:
            self._choices[index] = _ChoiceState(
                IncrementalDetokenizer(processor, self.processed.joins[place], cuts_stops=True)
            )
        choice = self._choices[index]
        text = choice.detokenizer.add(output, is_final)
        tokens = None if processor.logprobs is None else processor.tokens(output, choice.tokens)
        self.new_tokens += len(output.ids) - choice.tokens
        choice.tokens = len(output.ids)
        if not (text or tokens or is_final):
            return None
        reason = "length" if output.finish == "length" else "stop"
        part = {
            "index": index,
            **self._text(text, choice),
            "logprobs": None if tokens is None else self._logprobs(tokens, choice),
            "finish_reason": reason if is_final else None,
        }
        choice.is_begun = True
        return part

    def _text(self, text: str, choice: _ChoiceState) -> Json:
        return {"text": text}

    def _logprobs(self, tokens: Sequence[Token], choice: _ChoiceState) -> Json:
        offsets = []
        for token in tokens:
            offsets.append(choice.offset)
            choice.offset += len(token.text)
        return {
            "tokens": [token.text for token in tokens],
            "token_logprobs": [token.logprob for token in tokens],
            # Of two tokens that read alike, the likelier stands.
            "top_logprobs": [{t.text: t.logprob for t in reversed(each.top)} for each in tokens],
            "text_offset": offsets,
        }


class ChatResponse(CompletionResponse):
    _PREFIX, _OBJECT, _CHUNK = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def _text(self, text: str, choice: _ChoiceState) -> Json:
        message = {"content": text} if choice.is_begun else {"role": "assistant", "content": text}
        return {"delta" if self.processed.processor.streams else "message": message}

    def _logprobs(self, tokens: Sequence[Token], choice: _ChoiceState) -> Json:
        spelling = self.processed.processor.spelling
        assert spelling is not None

        def entry(token: Token) -> Json:
            return {"token": token.text, "logprob": token.logprob, "bytes": [*spelling[token.id]]}

        return {"content": [{**entry(t), "top_logprobs": [*map(entry, t.top)]} for t in tokens]}


class ScoreResponse(CompletionResponse):
    _PREFIX, _OBJECT = "score", "score"

    def whole(self) -> Json:
        body = super().whole()
        return {"data": body.pop("choices"), **body}

    def _part(self, index: int, place: int, output: Output, is_final: bool) -> Json:
        self.new_tokens += len(output.log_probs or ())
        return {"index": place, "score": output.score, "token_logprobs": output.log_probs}
