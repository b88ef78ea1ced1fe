"""A model's chat template, which turns a list of messages into the text that it was tuned on.

A template is a Jinja program that came with a download, so it runs in Jinja's sandbox. It is given
the same settings and helpers as in transformers.
"""

import dataclasses
import datetime
import functools
import json
import reprlib
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from mtf_model.errors import UsageError
from mtf_model.vocabulary.tokenizer_settings import settings_of

_MOST_CHARACTERS = 2**26


@dataclasses.dataclass(frozen=True)
class ChatTemplate:
    """A template's `source`, and the texts of the `special_tokens` that it may name."""

    source: str
    special_tokens: Mapping[str, str] = dataclasses.field(default_factory=dict, hash=False)

    def render(self, messages: Sequence[Mapping[str, Any]], add_generation_prompt: bool) -> str:
        """Returns the text of a conversation, as transformers' `apply_chat_template` does.

        The text may begin with the start token. The vocabulary leaves that out when it encodes,
        since the model reads its start token anyway.

        Args:
            messages: Each has a `role` and a `content`, which is text or a list of text parts.
            add_generation_prompt: Whether to end with what opens the assistant's next turn.
        """
        if not isinstance(messages, list | tuple) or not messages:
            raise UsageError(
                f"messages={reprlib.repr(messages)} must be a list of one or more messages, such "
                'as [{"role": "user", "content": "Hello"}].'
            )
        names = {
            **self.special_tokens,
            "messages": [_checked(place, message) for place, message in enumerate(messages)],
            "add_generation_prompt": add_generation_prompt,
            "tools": None,
            "documents": None,
        }
        parts, length = [], 0
        try:
            for part in _compiled(self.source).generate(names):
                parts.append(part)
                _check_length(length := length + len(part))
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
    settings = settings_of(vocabulary)
    source = settings.chat_template
    return ChatTemplate(source, settings.special_tokens) if source else None


def _checked(place: int, message: Any) -> dict[str, Any]:
    """Returns a message with its content as one text. Any other fields are kept."""
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise UsageError(
            f"messages[{place}] is {reprlib.repr(message)}, and must be an object with a role and "
            'a content, such as {"role": "user", "content": "Hello"}.'
        )
    content = message.get("content")
    if isinstance(content, list) and all(map(_is_text_part, content)):
        content = "".join(part["text"] for part in content)
    if not isinstance(content, str) and not (content is None and message.get("tool_calls")):
        raise UsageError(
            f"The content of messages[{place}] is {reprlib.repr(content)}. Give text, or a list "
            'of parts such as {"type": "text", "text": "Hello"}.'
        )
    return {**message, "content": content}


def _is_text_part(part: Any) -> bool:
    is_text = isinstance(part, Mapping) and part.get("type") == "text"
    return is_text and isinstance(part.get("text"), str)


class _RefusalError(Exception):
    """What a template raises on purpose, as it may if the roles do not alternate."""


def _refuse(message: str) -> NoReturn:
    raise _RefusalError(message)


def _check_length(characters: int) -> None:
    if characters > _MOST_CHARACTERS:
        raise ValueError(f"its text is above the limit of {_MOST_CHARACTERS:,} characters")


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

    environment = sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[Generation, ext.loopcontrols]
    )
    environment.intercepted_binops = frozenset({"*", "**"})
    environment.binop_table.update({"*": _times, "**": lambda base, power: float(base) ** power})
    environment.filters["tojson"] = _as_json
    environment.globals["raise_exception"] = _refuse
    environment.globals["strftime_now"] = lambda form: datetime.datetime.now().strftime(form)
    return environment.from_string(source)
