"""The bodies of responses, whole or as the chunks of a stream, in OpenAI's terms."""

import dataclasses
import time
import uuid
from collections.abc import Mapping, Sequence
from typing import Any

from mtf_model.generate.engine import Output, Update
from mtf_model.generate.hypotheses import Token
from mtf_model.generate.streaming import Pieces
from mtf_model.server.orders import Order

Json = dict[str, Any]


@dataclasses.dataclass
class _Choice:
    """How much of one output has been sent."""

    pieces: Pieces
    tokens: int = 0
    offset: int = 0
    is_begun: bool = False


class Reply:
    """Turns an order's updates into a completion's choices.

    Attributes:
        new_tokens: The tokens that have been written so far.
    """

    _PREFIX, _OBJECT, _CHUNK = "cmpl", "text_completion", "text_completion"

    def __init__(self, order: Order, model_name: str) -> None:
        self.order, self.new_tokens = order, 0
        self._head = {
            "id": f"{self._PREFIX}-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": model_name,
        }
        self._choices: dict[int, _Choice] = {}
        self._finished: list[Json] = []

    def take(self, news: Mapping[int, Update]) -> list[Json]:
        """Returns a chunk for each output that has something new."""
        recipe = self.order.recipe
        parts = [
            self._part(
                place * recipe.decoding.ranking.n_best + rank, place, output, update.is_final
            )
            for place, update in news.items()
            for rank, output in enumerate(update.outputs)
        ]
        if not recipe.streams:
            self._finished += filter(None, parts)
        return [{**self._head, "object": self._CHUNK, "choices": [p]} for p in parts if p]

    def whole(self) -> Json:
        choices = sorted(self._finished, key=lambda choice: choice["index"])
        return {**self._head, "object": self._OBJECT, "choices": choices, "usage": self._usage()}

    def usage_chunk(self) -> Json:
        return {**self._head, "object": self._CHUNK, "choices": [], "usage": self._usage()}

    def _usage(self) -> Json:
        return {
            "prompt_tokens": self.order.prompt_tokens,
            "completion_tokens": self.new_tokens,
            "total_tokens": self.order.prompt_tokens + self.new_tokens,
        }

    def _part(self, index: int, place: int, output: Output, is_final: bool) -> Json | None:
        recipe = self.order.recipe
        if index not in self._choices:
            self._choices[index] = _Choice(Pieces(recipe, self.order.joins[place], cuts_stops=True))
        choice = self._choices[index]
        text = choice.pieces.add(output, is_final)
        tokens = None if recipe.logprobs is None else recipe.tokens(output, choice.tokens)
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

    def _text(self, text: str, choice: _Choice) -> Json:
        return {"text": text}

    def _logprobs(self, tokens: Sequence[Token], choice: _Choice) -> Json:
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


class ChatReply(Reply):
    _PREFIX, _OBJECT, _CHUNK = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def _text(self, text: str, choice: _Choice) -> Json:
        message = {"content": text} if choice.is_begun else {"role": "assistant", "content": text}
        return {"delta" if self.order.recipe.streams else "message": message}

    def _logprobs(self, tokens: Sequence[Token], choice: _Choice) -> Json:
        spelling = self.order.recipe.spelling
        assert spelling is not None

        def entry(token: Token) -> Json:
            return {"token": token.text, "logprob": token.logprob, "bytes": [*spelling[token.id]]}

        return {"content": [{**entry(t), "top_logprobs": [*map(entry, t.top)]} for t in tokens]}


class ScoreReply(Reply):
    _PREFIX, _OBJECT = "score", "score"

    def whole(self) -> Json:
        body = super().whole()
        return {"data": body.pop("choices"), **body}

    def _part(self, index: int, place: int, output: Output, is_final: bool) -> Json:
        self.new_tokens += len(output.log_probs or ())
        return {"index": place, "score": output.score, "token_logprobs": output.log_probs}
