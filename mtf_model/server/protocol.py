"""The bodies of requests, in OpenAI's terms, and the keywords of `generate` that they stand for."""

from typing import Any, Literal, Self

import pydantic

from mtf_model.errors import UsageError, suggestion
from mtf_model.generate.sampling_params import EvalParams, names
from mtf_model.io.messages import quoted

# A request gives these keywords of `generate` under their own names. A draft is the server's.
_OWN_KEYWORDS = [name for name in names(EvalParams) if name != "draft"]
# Some clients always send these. Each is accepted with the values that ask for nothing.
_NOT_IMPLEMENTED: dict[str, tuple[Any, ...]] = {
    "best_of": (1,),
    "echo": (False,),
    "frequency_penalty": (0,),
    "logit_bias": ({},),
    "presence_penalty": (0,),
    "store": (False,),
    "suffix": ("",),
    "tool_choice": ("none",),
    "tools": ([],),
}
_ADVICE = dict.fromkeys(("frequency_penalty", "presence_penalty"), " Try repetition_penalty.")


class _Strict(pydantic.BaseModel, extra="forbid", strict=True, allow_inf_nan=False):
    pass


class _Body(_Strict):
    model: str | None = None
    template: str | Literal[False] | None = None

    @classmethod
    def parse(cls, body: bytes) -> Self:
        try:
            return cls.model_validate_json(body)
        except pydantic.ValidationError as error:
            first = error.errors()[0]
            if first["type"] == "json_invalid" or not first["loc"]:
                raise UsageError(f"The body must be a JSON object. {first['msg']}.") from None
            value = "" if first["type"] == "missing" else f"={quoted(first['input'])}"
            raise UsageError(f"{str(first['loc'][0])[:100]}{value}: {first['msg']}.") from None


class ScoreBody(_Body):
    inputs: str | list[str] | None = None
    targets: str | list[str]


class _StreamOptions(_Strict):
    include_usage: bool = False
    include_obfuscation: Literal[False] = False


class _NamedSchema(_Strict):
    """`strict` has nothing to choose, since a schema is always enforced."""

    name: str | None = None
    description: str | None = None
    strict: bool | None = None
    definition: dict[str, Any] = pydantic.Field(alias="schema")


class _Format(_Strict):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _NamedSchema | None = None

    def definition(self) -> dict[str, Any] | None:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise UsageError("response_format has a json_schema if, and only if, that is its type.")
        if self.json_schema:
            return self.json_schema.definition
        return {"type": "object"} if self.type == "json_object" else None


class GenerationBody(_Body, extra="allow"):
    """What completions and chats have in common. `user` only labels a request."""

    max_tokens: pydantic.PositiveInt | None = None
    n: pydantic.PositiveInt | None = None
    stream: bool | None = None
    stream_options: _StreamOptions | None = None
    response_format: _Format | None = None
    user: str | None = None

    @property
    def reports_usage_last(self) -> bool:
        return bool(self.stream_options and self.stream_options.include_usage)

    def keywords(self) -> dict[str, Any]:
        """Returns the keywords of `generate` that the request gives."""
        given = self._own_keywords()
        for name, value in self._translated():
            if value is not None and given.setdefault(name, value) != value:
                raise UsageError(f"The request gives {name} under two names. Keep one.")
        if self.stream_options and not self.stream:
            raise UsageError("stream_options applies only with stream. Set that, or leave it out.")
        return given

    def _translated(self) -> list[tuple[str, Any]]:
        return [
            ("max_new_tokens", self.max_tokens),
            ("num_return_sequences", self.n),
            ("stream", self.stream),
            ("json_schema", self.response_format and self.response_format.definition()),
        ]

    def _own_keywords(self) -> dict[str, Any]:
        given = {k: value for k, value in (self.model_extra or {}).items() if value is not None}
        for name, value in given.items():
            if name in _NOT_IMPLEMENTED and value not in _NOT_IMPLEMENTED[name]:
                raise UsageError(
                    f"{name}={quoted(value)} is not supported. Leave it out.{_ADVICE.get(name, '')}"
                )
            if name not in (*_NOT_IMPLEMENTED, *_OWN_KEYWORDS):
                known = (*type(self).model_fields, *_OWN_KEYWORDS)
                raise UsageError(
                    f"{quoted(name)} is not a field that this server supports. Leave it out."
                    + suggestion(name[:100], known)
                )
        return {name: value for name, value in given.items() if name in _OWN_KEYWORDS}


class CompletionBody(GenerationBody):
    prompt: str | dict[str, Any] | list[str | dict[str, Any]]
    logprobs: int | None = None

    def _translated(self) -> list[tuple[str, Any]]:
        return [*super()._translated(), ("logprobs", self.logprobs)]


class ChatBody(GenerationBody):
    messages: list[dict[str, Any]] = pydantic.Field(min_length=1)
    max_completion_tokens: pydantic.PositiveInt | None = None
    logprobs: bool | None = None
    top_logprobs: int | None = None

    def _translated(self) -> list[tuple[str, Any]]:
        if self.top_logprobs is not None and not self.logprobs:
            raise UsageError("top_logprobs applies only with logprobs. Set that, or leave it out.")
        return [
            *super()._translated(),
            ("max_new_tokens", self.max_completion_tokens),
            ("logprobs", (self.top_logprobs or 0) if self.logprobs else None),
        ]
