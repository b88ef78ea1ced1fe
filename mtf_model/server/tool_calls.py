"""Tool calls: how a model writes them, the schema that holds a required one, and their parser.

The chat template shows the form, since it must write the calls of earlier turns as the model does.
The forms that are understood have a JSON object with a name and arguments, as Qwen's, Llama 3's,
SmolLM3's and Mistral's have.
"""

import dataclasses
import json
import re
import secrets
from collections.abc import Mapping, Sequence
from typing import Any

from mtf_model.server.errors import FieldError
from mtf_model.server.protocol import Function
from mtf_model.tokenizers.chat import Conversation, chat_template_of, shared_length
from mtf_model.tokenizers.vocabularies import Vocabularies

Json = dict[str, Any]

_NAME, _ARGUMENTS = "probed_function", {"probed_key": "probed_value"}
_PROBED_CALL = re.compile(
    rf'(\[?)\{{"name": "{_NAME}", "(\w+)": {re.escape(json.dumps(_ARGUMENTS))}'
)
_LAST_TAG = re.compile(r"<(?!/)([^<>\s]+)>\s*\Z")
_NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}


@dataclasses.dataclass(frozen=True)
class CallFormat:
    """How a model writes a call. The default is that of an encoder-decoder's transcript.

    Attributes:
        opening: What comes between the prompt and the JSON, in an answer that is only a call.
        tag: The name of the tags around each call, if an output's text shows any.
        arguments_key: The key of the arguments, beside "name".
        is_a_list: Whether the calls are in one JSON list.
    """

    opening: str = ""
    tag: str = ""
    arguments_key: str = "arguments"
    is_a_list: bool = False


def call_format(vocabularies: Vocabularies, variables: Mapping[str, Any]) -> CallFormat:
    """Finds how a model writes calls, by having its template write one."""
    vocabulary = vocabularies.targets
    if not (template := chat_template_of(vocabulary)):
        return CallFormat()
    function = {"name": _NAME, "description": "Probes.", "parameters": _NO_PARAMETERS}
    tools = [{"type": "function", "function": function}]
    question = {"role": "user", "content": "Hello"}
    call = {"id": "123456789", "function": {"name": _NAME, "arguments": _ARGUMENTS}}
    prompt = template.render(Conversation.of([question], tools, variables), True)
    if _NAME not in prompt:
        raise _unsupported("never shows them to the model")
    answer = {"role": "assistant", "tool_calls": [call]}
    whole = template.render(Conversation.of([question, answer], tools, variables), False)
    written = whole[shared_length(prompt, whole) :]
    if not (found := _PROBED_CALL.search(written)):
        raise _unsupported("does not write a call as a JSON object, the form that can be read")
    opening = written[: found.start()]
    tag = _LAST_TAG.search(opening)
    is_shown = tag and vocabulary.decode(vocabulary.encode_verbatim(tag[0].strip()))
    return CallFormat(
        opening.rstrip(" "), tag[1] if tag and is_shown else "", found[2], bool(found[1])
    )


def _unsupported(reason: str) -> FieldError:
    return FieldError(
        "tools",
        f"tools cannot apply, since this model's chat template {reason}. Leave them out, or serve "
        "a model that was tuned for tools, such as Qwen3.",
        "unsupported_parameter",
    )


@dataclasses.dataclass(frozen=True)
class Tools:
    """What a request lets the model call.

    Attributes:
        is_required: Whether the answer is only calls. Its prompt then ends with the `opening`.
    """

    form: CallFormat
    functions: Sequence[Function]
    is_required: bool
    allows_several: bool

    def schema(self) -> Json:
        """Returns the JSON Schema of an answer that is only calls."""
        calls = [
            {
                "type": "object",
                "properties": {
                    "name": {"const": function.name},
                    self.form.arguments_key: {"type": "object", "$ref": f"#/$defs/{number}"},
                },
                "required": ["name", self.form.arguments_key],
                "additionalProperties": False,
            }
            for number, function in enumerate(self.functions)
        ]
        parameters = {
            str(number): _moved(function.parameters or _NO_PARAMETERS, f"#/$defs/{number}")
            for number, function in enumerate(self.functions)
        }
        answer: Json = {"anyOf": calls}
        if self.form.is_a_list:
            most = {} if self.allows_several else {"maxItems": 1}
            answer = {"type": "array", "items": answer, "minItems": 1, **most}
        return {**answer, "$defs": parameters}


def _moved(schema: Any, root: str) -> Any:
    """Returns a schema whose references to its own parts hold when it stands at `root`."""
    if isinstance(schema, list):
        return [_moved(item, root) for item in schema]
    if not isinstance(schema, dict):
        return schema
    moved = {key: _moved(value, root) for key, value in schema.items()}
    if isinstance(target := moved.get("$ref"), str) and re.match("#(/|$)", target):
        moved["$ref"] = root + target[1:]
    return moved


class CallParser:
    """Takes an answer as it grows, and separates its calls from its text.

    A call is given once it is whole. What only looks like one, or names a function that was not
    offered, stays text.

    Attributes:
        calls: The number of calls so far.
    """

    def __init__(self, tools: Tools) -> None:
        self._tools, self._held, self.calls = tools, "", 0
        tag = "" if tools.is_required else tools.form.tag
        self._marker = f"<{tag}>" if tag else "[" * tools.form.is_a_list + '{"name"'
        self._json_starts_at = len(self._marker) if tag else 0
        self._closing = f"</{tag}>" if tag else ";"
        self._follows_a_call = False

    def add(self, piece: str, is_final: bool) -> tuple[str, list[Json]]:
        """Returns the text that is now known to be no call, and the calls that are now whole."""
        rest, text, calls = self._held + piece, "", list[Json]()
        while True:
            if self._follows_a_call:
                rest = rest.lstrip().removeprefix(self._closing).lstrip()
                if self._closing.startswith(rest):
                    rest = "" if is_final else rest
                    break
                self._follows_a_call = False
            if (start := rest.find(self._marker)) < 0:
                known = len(rest) if is_final else len(_before_any_start(self._marker, rest))
                text, rest = text + rest[:known], rest[known:]
                break
            written = rest[start + self._json_starts_at :].lstrip()
            try:
                value, end = json.JSONDecoder().raw_decode(written)
            except (ValueError, RecursionError):
                if not is_final:
                    known = len(rest[:start].rstrip())
                    text, rest = text + rest[:known], rest[known:]
                    break
                value = None
            if (found := self._calls_in(value)) is None:
                known = start + len(self._marker)
                text, rest = text + rest[:known], rest[known:]
            else:
                text, rest, self._follows_a_call = text + rest[:start].rstrip(), written[end:], True
                calls += found
        self._held = rest
        return text, calls

    def _calls_in(self, value: Any) -> list[Json] | None:
        """Returns the calls that a JSON value makes, in OpenAI's form, or None if it is not one."""
        key, names = self._tools.form.arguments_key, [f.name for f in self._tools.functions]
        written = value if isinstance(value, list) and value else [value]
        if not all(
            isinstance(each, dict)
            and each.get("name") in names
            and isinstance(each.get(key, None if len(each) > 1 else {}), dict)
            for each in written
        ):
            return None
        calls = []
        for each in written if self._tools.allows_several else written[: 1 - self.calls]:
            arguments = json.dumps(each.get(key, {}), ensure_ascii=False)
            function = {"name": each["name"], "arguments": arguments}
            # Mistral's templates take back only an id of nine letters and digits.
            identifier = secrets.token_hex(5)[:9]
            calls.append(
                {"index": self.calls, "id": identifier, "type": "function", "function": function}
            )
            self.calls += 1
        return calls


def _before_any_start(marker: str, text: str) -> str:
    """Returns a text without an end that the marker begins with, or the white space before that."""
    begun = next((n for n in range(len(marker), 0, -1) if text.endswith(marker[:n])), 0)
    return text[: len(text) - begun].rstrip()
