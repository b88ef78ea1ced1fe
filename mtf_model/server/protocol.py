"""The bodies of requests, in OpenAI's terms, and the keywords of `generate` that they stand for."""

import re
import sys
from collections.abc import Mapping
from typing import Any, Literal, Self

import pydantic

from mtf_model import limits
from mtf_model.errors import UsageError, suggestion
from mtf_model.generate.sampling_params import EvalParams, names
from mtf_model.io.messages import quoted
from mtf_model.server.errors import FieldError

# A request gives these keywords of `generate` under their own names. Only a server has the rest.
_OWN_KEYWORDS = [name for name in names(EvalParams) if name not in ("draft", "mbr_utility")]
# These label a request, or are hints that could change only its speed or its price.
_HARMLESS = (
    *("user", "metadata", "safety_identifier", "service_tier", "prediction"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
)
# OpenAI's other fields, with the values that ask for nothing and so are accepted.
_NOT_IMPLEMENTED: dict[str, tuple[Any, ...]] = {
    "audio": (),
    "function_call": ("none", "auto"),
    "functions": ([],),
    "modalities": (["text"],),
    "moderation": (),
    "store": (False,),
    "suffix": ("",),
    "verbosity": ("medium",),
    "web_search_options": (),
    # Some clients send these to both routes.
    "best_of": (1,),
    "echo": (False,),
    "tool_choice": ("none", "auto"),
    "tools": ([],),
}
_ADVICE = {"functions": "Give tools.", "function_call": "Give tool_choice."}
# A quoted text, a flag or a word. Only the last can be the name of a field.
_WORD = re.compile(r"""(?<!\w)'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|--\w+|\w+""")


class _Strict(pydantic.BaseModel, extra="forbid", strict=True, allow_inf_nan=False):
    pass


class Body(_Strict):
    model: str | None = None

    @classmethod
    def parse(cls, body: bytes) -> Self:
        try:
            return cls.model_validate_json(body)
        except pydantic.ValidationError as error:
            first = error.errors()[0]
            if first["type"] == "json_invalid" or not first["loc"]:
                message = f"The body must be a JSON object. {first['msg']}."
                raise FieldError(None, message, "invalid_json") from None
            field, *inner = (str(part)[:100] for part in first["loc"])
            if first["type"] == "missing":
                message = f"{'.'.join([field, *inner])}: {first['msg']}."
                raise FieldError(field, message, "missing_required_parameter") from None
            if first["type"] == "extra_forbidden" and not inner:
                raise _unknown(field, cls.model_fields) from None
            raise FieldError(field, f"{field}={quoted(first['input'])}: {first['msg']}.") from None

    def in_its_terms(self, error: UsageError) -> FieldError:
        """Returns an error that names this request's fields in place of `generate`'s keywords."""
        if isinstance(error, FieldError):
            return error
        fields = self._fields_by_keyword()
        message = _WORD.sub(lambda found: fields.get(found[0], found[0]), str(error))
        given = self.model_fields_set - {"model"}
        return FieldError(next((w for w in _WORD.findall(message) if w in given), None), message)

    def _fields_by_keyword(self) -> Mapping[str, str]:
        return {}


def _unknown(field: str, known: Any) -> FieldError:
    message = f"{quoted(field)} is not a field that this server supports. Leave it out."
    return FieldError(field[:100], message + suggestion(field[:100], known), "unknown_parameter")


class Templated(Body):
    template: str | Literal[False] | None = None
    source_language: str | None = None
    target_language: str | None = None


class ScoreBody(Templated):
    inputs: str | list[str] | None = None
    targets: str | list[str]


class EmbeddingBody(Templated):
    """`pooling` and `normalize` are as for `encode`. OpenAI's own vectors have the length 1."""

    input: str | list[str] | list[int] | list[list[int]]
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: int | None = None
    user: str | None = None
    pooling: str = "mean"
    normalize: bool = True

    @property
    def inputs(self) -> list[Any]:
        return _one_or_several("input", self.input)


def _one_or_several(field: str, given: Any) -> list[Any]:
    """Returns a field's prompts. A list of numbers is one prompt, as the tokenizer's ids."""
    if given == []:
        raise FieldError(field, f"{field} is an empty list. Give a text, or several.")
    return list(given) if isinstance(given, list) and not isinstance(given[0], int) else [given]


class _Document(_Strict):
    text: str


class RerankBody(Body):
    """The request of Cohere's and Jina's rerankers, since OpenAI has none."""

    query: str
    documents: list[str | _Document] = pydantic.Field(min_length=1)
    top_n: pydantic.PositiveInt | None = None
    return_documents: bool = True

    @property
    def texts(self) -> list[str]:
        return [each if isinstance(each, str) else each.text for each in self.documents]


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


class GenerationBody(Templated, extra="allow"):
    """What completions and chats have in common. `ignore_eos` and `min_tokens` are vLLM's."""

    max_tokens: pydantic.NonNegativeInt | None = None
    min_tokens: pydantic.NonNegativeInt | None = None
    ignore_eos: bool | None = None
    n: pydantic.PositiveInt | None = None
    stream: bool | None = None
    stream_options: _StreamOptions | None = None
    response_format: _Format | None = None

    @property
    def reports_usage_last(self) -> bool:
        return bool(self.stream_options and self.stream_options.include_usage)

    @property
    def asks_for_no_tokens(self) -> bool:
        return any(key == "max_new_tokens" and value == 0 for _, key, value in self._translated())

    def keywords(self) -> dict[str, Any]:
        """Returns the keywords of `generate` that the request gives. `max_new_tokens` may be 0."""
        given = self._own_keywords()
        for field, keyword, value in self._translated():
            if value is not None and given.setdefault(keyword, value) != value:
                raise FieldError(field, f"The request gives {field} under two names. Keep one.")
        if self.stream_options and not self.stream:
            raise UsageError("stream_options applies only with stream. Set that, or leave it out.")
        # OpenAI takes any seed of 64 bits, and a top_p of 0 for the likeliest token alone.
        if type(given.get("seed")) is int:
            given["seed"] %= limits.MAX_SEED + 1
        if type(given.get("top_p")) in (int, float) and not given["top_p"]:
            given["top_p"] = sys.float_info.epsilon
        return given

    def _translated(self) -> list[tuple[str, str, Any]]:
        """Returns each field that `generate` has another name for, that name, and the value."""
        schema = self.response_format and self.response_format.definition()
        return [
            ("max_tokens", "max_new_tokens", self.max_tokens),
            ("min_tokens", "min_new_tokens", self.min_tokens),
            ("n", "num_return_sequences", self.n),
            ("stream", "stream", self.stream),
            ("response_format", "json_schema", schema),
        ]

    def _fields_by_keyword(self) -> Mapping[str, str]:
        try:
            fields = {key: field for field, key, value in self._translated() if value is not None}
        except UsageError:  # That error is the one being worded, and is in the request's terms.
            return {}
        return {"min_new_tokens": "ignore_eos", **fields} if self.ignore_eos else fields

    def _own_keywords(self) -> dict[str, Any]:
        given = {k: value for k, value in (self.model_extra or {}).items() if value is not None}
        for name, value in given.items():
            if name in _NOT_IMPLEMENTED and value not in _NOT_IMPLEMENTED[name]:
                raise _unsupported(name, value)
            if name not in (*_HARMLESS, *_NOT_IMPLEMENTED, *_OWN_KEYWORDS):
                raise _unknown(name, (*type(self).model_fields, *_OWN_KEYWORDS))
        return {name: value for name, value in given.items() if name in _OWN_KEYWORDS}


def _unsupported(field: str, value: Any) -> FieldError:
    message = f"{field}={quoted(value)} is not supported. {_ADVICE.get(field, 'Leave it out.')}"
    return FieldError(field, message, "unsupported_parameter")


class CompletionBody(GenerationBody):
    prompt: str | dict[str, Any] | list[str | dict[str, Any]] | list[int] | list[list[int]]
    logprobs: int | None = None
    echo: bool | None = None
    best_of: int | None = None

    @property
    def prompts(self) -> list[Any]:
        """Each is a text, the columns of a template, or a list of the tokenizer's ids."""
        return _one_or_several("prompt", self.prompt)

    def _translated(self) -> list[tuple[str, str, Any]]:
        if self.best_of not in (None, 1, self.n):
            raise _unsupported("best_of", self.best_of)
        return [*super()._translated(), ("logprobs", "logprobs", self.logprobs)]


class Function(_Strict, extra="allow"):
    name: str = pydantic.Field(min_length=1)
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class _Tool(_Strict, extra="allow"):
    type: Literal["function"]
    function: Function


class _AllowedTools(_Strict):
    mode: Literal["auto", "required"]
    tools: list[_Tool]


class _ChoiceOfTools(_Strict):
    type: Literal["allowed_tools"]
    allowed_tools: _AllowedTools


class ChatBody(GenerationBody):
    messages: list[dict[str, Any]] = pydantic.Field(min_length=1)
    max_completion_tokens: pydantic.NonNegativeInt | None = None
    logprobs: bool | None = None
    top_logprobs: int | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    reasoning_effort: str | None = None
    # These stay as they were sent, since a template writes their keys in order.
    tools: list[dict[str, Any]] | None = None
    tool_choice: Literal["none", "auto", "required"] | _Tool | _ChoiceOfTools | None = None
    parallel_tool_calls: bool | None = None

    @pydantic.field_validator("tools")
    @classmethod
    def _are_functions(cls, tools: list[dict[str, Any]] | None) -> list[dict[str, Any]] | None:
        for tool in tools or ():
            _Tool.model_validate(tool)
        return tools

    @property
    def requires_a_call(self) -> bool:
        if isinstance(self.tool_choice, _ChoiceOfTools):
            return self.tool_choice.allowed_tools.mode == "required"
        return self.tool_choice == "required" or isinstance(self.tool_choice, _Tool)

    @property
    def allows_several_calls(self) -> bool:
        return self.parallel_tool_calls is not False and not isinstance(self.tool_choice, _Tool)

    def callable_functions(self) -> list[Function]:
        """Returns the functions that `tool_choice` lets the model call."""
        choice, tools = self.tool_choice, map(_Tool.model_validate, self.tools or ())
        offered = {tool.function.name: tool.function for tool in tools}
        wanted = [] if choice == "none" else list(offered)
        if isinstance(choice, _Tool | _ChoiceOfTools):
            chosen = [choice] if isinstance(choice, _Tool) else choice.allowed_tools.tools
            wanted = [tool.function.name for tool in chosen]
        if (self.requires_a_call and not wanted) or not offered.keys() >= set(wanted):
            raise FieldError(
                "tool_choice",
                f"tool_choice asks for {quoted(wanted) if wanted else 'a call'}, and tools has "
                f"{quoted(list(offered))}. Add the function to tools.",
            )
        return [offered[name] for name in wanted]

    def _translated(self) -> list[tuple[str, str, Any]]:
        if self.top_logprobs is not None and not self.logprobs:
            raise UsageError("top_logprobs applies only with logprobs. Set that, or leave it out.")
        return [
            *super()._translated(),
            ("max_completion_tokens", "max_new_tokens", self.max_completion_tokens),
            (
                "top_logprobs" if self.top_logprobs else "logprobs",
                "logprobs",
                (self.top_logprobs or 0) if self.logprobs else None,
            ),
        ]

    def _fields_by_keyword(self) -> Mapping[str, str]:
        fields = super()._fields_by_keyword()
        return {**fields, "json_schema": "tools"} if self.requires_a_call else fields
