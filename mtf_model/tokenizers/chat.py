"""Conversations, and the chat template that writes one as the text that a model was tuned on.

A template is a Jinja program that came with a download, so it runs in Jinja's sandbox. It is given
the same settings and helpers as in transformers. `chat_encoding.py` turns its text into tokens.
"""

import contextlib
import dataclasses
import datetime
import functools
import json
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn, Self

from mtf_model.errors import UsageError
from mtf_model.io.messages import quoted
from mtf_model.tokenizers.tokenizer_settings import TOKENIZER_CONFIG, TokenizerSettings, settings_of

Message = dict[str, Any]

# Templates differ in the field from which they read an assistant's reasoning.
REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
MAX_MESSAGES = 4096
_MAX_CHARACTERS = 2**26
_RESERVED_VARIABLES = ("messages", "tools", "add_generation_prompt")
_METHODS_OF_A_DICT = frozenset(dir(dict))
_EXAMPLE = '{"role": "user", "content": "Hello"}'


class UserText(str):
    """A bare text, which a chat model reads as a user's message and any other model as it is."""

    __slots__ = ()


@dataclasses.dataclass(frozen=True)
class Conversation:
    """Messages in OpenAI's form, with what else a chat template reads. `of` checks and makes one.

    Attributes:
        messages: Each has a `role`, and a `content` that is one text. The `arguments` of a tool
            call are an object. An assistant's message with a `weight` of 0 is read but not learned.
        tools: The JSON schemas of the functions that the assistant may call.
        variables: Further names for the template, such as `enable_thinking`.
    """

    messages: list[Message]
    tools: list[Any] | None = None
    variables: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    @classmethod
    def of(cls, messages: Any, tools: Any = None, variables: Any = None) -> Self:
        if not isinstance(messages, list | tuple) or not messages:
            raise UsageError(
                f"messages={quoted(messages)} must be a list of one or more messages, such as "
                f"[{_EXAMPLE}]."
            )
        if len(messages) > MAX_MESSAGES:
            raise UsageError(
                f"A conversation of {len(messages):,} messages is above the limit of "
                f"{MAX_MESSAGES:,}. Split it into several."
            )
        is_list = isinstance(tools, list | tuple) and all(isinstance(t, Mapping) for t in tools)
        if tools and not is_list:
            raise UsageError(
                f"tools={quoted(tools)} must be a list of objects, such as "
                '[{"type": "function", "function": {"name": "water", "parameters": {}}}].'
            )
        if variables and (
            not isinstance(variables, Mapping) or any(n in variables for n in _RESERVED_VARIABLES)
        ):
            raise UsageError(
                f"chat_template_kwargs={quoted(variables)} must be an object such as "
                f'{{"enable_thinking": false}}, with none of the keys {list(_RESERVED_VARIABLES)}.'
            )
        checked = [_checked(place, message) for place, message in enumerate(messages)]
        return cls(checked, list(tools) if tools else None, dict(variables or {}))

    @classmethod
    def of_texts(cls, question: str, answer: str | None = None) -> Self:
        turns = {"user": question, "assistant": answer}.items()
        return cls([{"role": role, "content": text} for role, text in turns if text is not None])

    def with_messages(self, messages: list[Message]) -> Self:
        return type(self)(messages, self.tools, self.variables)

    def only_read(self) -> Self:
        """Returns a copy in which no message carries a loss: each answer has a weight of 0."""
        return self.with_messages(
            [{**m, "weight": 0} if m["role"] == "assistant" else m for m in self.messages]
        )

    @property
    def is_one_question(self) -> bool:
        return not self.tools and [message["role"] for message in self.messages] == ["user"]

    @property
    def answers(self) -> list[int]:
        """The indices of the assistant's messages that carry a loss. Index 0 never does."""
        return [
            place
            for place, message in enumerate(self.messages)
            if place and message["role"] == "assistant" and message.get("weight", 1)
        ]

    def __str__(self) -> str:
        return str(self.messages[-1]["content"])


def functions_in(calls_or_tools: Sequence[Mapping[str, Any]] | None) -> list[Mapping[str, Any]]:
    """Returns the function of each tool or call, which OpenAI nests and other layouts do not."""
    nested = ((each.get("function"), each) for each in calls_or_tools or ())
    return [inner if isinstance(inner, Mapping) else outer for inner, outer in nested]


def transcript(conversation: Conversation) -> str:
    """Returns a conversation as the inputs of an encoder-decoder that has no chat template.

    A user's message alone is just its text, so that a bare question means the same.
    """
    if conversation.is_one_question:
        return str(conversation)
    lines = [f"tools: {_as_json(functions_in(conversation.tools))}"] if conversation.tools else []
    return "\n".join(lines + [f"{m['role']}: {plain_turn(m)}" for m in conversation.messages])


def plain_turn(message: Message) -> str:
    """Returns a message as it stands in a `transcript`: its reasoning, its text and its calls."""
    reasoning = f"(thinking: {reasoning_of(message)})" if reasoning_of(message) else ""
    calls = map(_as_json, functions_in(message.get("tool_calls")))
    return " ".join(filter(None, [reasoning, message["content"], *calls]))


def shared_length(first: Sequence[Any], second: Sequence[Any]) -> int:
    """Returns the length of the longest start that two sequences have in common."""
    differing = (n for n, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differing, min(len(first), len(second)))


def reasoning_of(message: Message) -> str:
    given = (message.get(field) for field in REASONING_FIELDS)
    return next((text for text in given if isinstance(text, str) and text.strip()), "")


def _checked(place: int, given: Any) -> Message:
    """Returns a message in the form that `Conversation` describes. Other fields are kept."""
    if not isinstance(given, Mapping) or not isinstance(given.get("role"), str):
        raise UsageError(
            f"messages[{place}] is {quoted(given)}, and must be an object with a role and a "
            f"content, such as {_EXAMPLE}."
        )
    message = {field: value for field, value in given.items() if value is not None}
    content, calls = message.get("content"), message.pop("tool_calls", None)
    if calls:
        message["tool_calls"] = _checked_calls(place, calls)
        content = content or ""
    if isinstance(content, list) and all(map(_is_text_part, content)):
        content = "".join(part["text"] for part in content)
    elif message["role"] == "tool" and isinstance(content, dict | list | int | float):
        content = json.dumps(content, ensure_ascii=False, default=str)
    elif type(content) in (int, float):
        content = str(content)
    if not isinstance(content, str):
        raise UsageError(
            f"The content of messages[{place}] is {quoted(content)}. Give text, or a list of "
            'parts such as {"type": "text", "text": "Hello"}.'
        )
    if message.get("weight", 1) not in (0, 1):
        raise UsageError(
            f"The weight of messages[{place}] is {quoted(message['weight'])}. Give 1 to learn the "
            "message, or 0 to only read it."
        )
    message["content"] = content
    return message


def _is_text_part(part: Any) -> bool:
    is_text = isinstance(part, Mapping) and part.get("type") in (
        "text",
        "input_text",
        "output_text",
    )
    return is_text and isinstance(part.get("text"), str)


def _checked_calls(place: int, calls: Any) -> list[Any]:
    """Returns tool calls in OpenAI's nested form, with arguments given as JSON text parsed."""
    is_list = isinstance(calls, list | tuple) and all(isinstance(c, Mapping) for c in calls)
    if not is_list or not all(isinstance(f.get("name"), str) for f in functions_in(calls)):
        raise UsageError(
            f"The tool_calls of messages[{place}] are {quoted(calls)}. Give a list such as "
            '[{"type": "function", "function": {"name": "water", "arguments": {"bed": 1}}}].'
        )
    checked = []
    for call, function in zip(calls, functions_in(calls), strict=True):
        arguments = function.get("arguments") or {}
        if isinstance(arguments, str):
            # A model may have written arguments that are no JSON, and a client sends them back.
            with contextlib.suppress(ValueError, RecursionError):
                arguments = json.loads(arguments)
        outer = {"type": "function", **call}
        if function is call:
            del outer["name"]
            outer.pop("arguments", None)
            function = {"name": call["name"]}
        checked.append({**outer, "function": {**function, "arguments": arguments}})
    return checked


@dataclasses.dataclass(frozen=True)
class ChatTemplate:
    """A template's `source`, and the texts of the `special_tokens` that it may name.

    Attributes:
        source_for_tools: Takes the place of `source` for a conversation that has tools.
    """

    source: str
    special_tokens: Mapping[str, str] = dataclasses.field(default_factory=dict, hash=False)
    source_for_tools: str = ""

    def render(self, conversation: Conversation, add_generation_prompt: bool) -> str:
        """Returns the text of a conversation, as transformers' `apply_chat_template` does.

        `add_generation_prompt` says whether to end with what opens the assistant's next turn.
        """
        try:
            return self._render(conversation, add_generation_prompt)
        except UsageError:
            if not any("tool_calls" in message for message in conversation.messages):
                raise
            with contextlib.suppress(UsageError):  # DeepSeek's takes arguments only as text.
                return self._render(_with_text_arguments(conversation), add_generation_prompt)
            raise

    def mentions(self, text: str) -> bool:
        return text in self.source or text in self.source_for_tools

    def _render(self, conversation: Conversation, add_generation_prompt: bool) -> str:
        names = {
            "documents": None,
            **self.special_tokens,
            **conversation.variables,
            "messages": conversation.messages,
            "tools": conversation.tools,
            "add_generation_prompt": add_generation_prompt,
        }
        source = (conversation.tools and self.source_for_tools) or self.source
        parts, length = [], 0
        try:
            for part in _compiled(source).generate(names):
                parts.append(part)
                if (length := length + len(part)) > _MAX_CHARACTERS:
                    _check_length(length)
        except _RefusalError as error:
            raise UsageError(f"The model's chat template refuses these messages: {error}") from None
        except Exception as error:  # A template can raise whatever Python's operators do.
            raise UsageError(
                f"The model's chat template failed: {str(error).rstrip('.')}. Check the messages, "
                "and the template in chat_template.jinja or tokenizer_config.json."
            ) from None
        return "".join(parts)


def chat_template_of(vocabulary: Any) -> ChatTemplate | None:
    """Returns the template that came with a vocabulary, or None if it has none."""
    return _template_in(settings_of(vocabulary))


@functools.lru_cache(maxsize=8)
def _template_in(settings: TokenizerSettings) -> ChatTemplate | None:
    if not (source := settings.chat_template):
        return None
    for_tools = dict(settings.files).get("additional_chat_templates/tool_use.jinja", "")
    if isinstance(named := settings.fields_of(TOKENIZER_CONFIG).get("chat_template"), list):
        for_tools = next((t["template"] for t in named if t.get("name") == "tool_use"), for_tools)
    return ChatTemplate(source, settings.special_tokens, for_tools)


def _with_text_arguments(conversation: Conversation) -> Conversation:
    def as_text(call: Mapping[str, Any]) -> dict[str, Any]:
        function = call["function"]
        return {**call, "function": {**function, "arguments": _as_json(function["arguments"])}}

    return conversation.with_messages(
        [
            {**each, "tool_calls": [*map(as_text, each["tool_calls"])]}
            if "tool_calls" in each
            else each
            for each in conversation.messages
        ]
    )


class _RefusalError(Exception):
    """What a template raises on purpose, as it may if the roles do not alternate."""


def _refuse(message: str) -> NoReturn:
    raise _RefusalError(message)


def _check_length(characters: int) -> None:
    if characters > _MAX_CHARACTERS:
        raise ValueError(f"its text is above the limit of {_MAX_CHARACTERS:,} characters")


def _times(left: Any, right: Any) -> Any:
    for repeated, count in ((left, right), (right, left)):
        if isinstance(repeated, Sequence) and isinstance(count, int):
            _check_length(len(repeated) * count)
    return left * right


def _as_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Replaces Jinja's `tojson`, which escapes for HTML and sorts the keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


@functools.lru_cache(maxsize=8)
def _compiled(source: str) -> Any:
    from jinja2 import ext, sandbox

    class Generation(ext.Extension):
        """`{% generation %}` marks the assistant's words, and changes nothing in the text."""

        tags = {"generation"}  # noqa: RUF012

        def parse(self, parser: Any) -> Any:
            next(parser.stream)
            return parser.parse_statements(("name:endgeneration",), drop_needle=True)

    class Sandbox(sandbox.ImmutableSandboxedEnvironment):
        def getattr(self, obj: Any, attribute: str) -> Any:
            """Reads `message.role` without the exception that Jinja raises and catches for it."""
            if type(obj) is dict and attribute not in _METHODS_OF_A_DICT and attribute in obj:
                return obj[attribute]
            return super().getattr(obj, attribute)

    environment = Sandbox(
        trim_blocks=True, lstrip_blocks=True, extensions=[Generation, ext.loopcontrols]
    )
    environment.intercepted_binops = frozenset({"*", "**"})
    environment.binop_table.update({"*": _times, "**": lambda base, power: float(base) ** power})
    environment.filters["tojson"] = _as_json
    environment.globals["raise_exception"] = _refuse
    environment.globals["strftime_now"] = lambda form: datetime.datetime.now().strftime(form)
    return environment.from_string(source)
