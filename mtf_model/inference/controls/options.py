"""The controls of decoding, each declared once with its type, check and help."""

import dataclasses
import functools
import json
import typing
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Annotated, Any, TypedDict

from mtf_model.errors import UsageError, positive_number, suggestion
from mtf_model.plan import limits
from mtf_model.system.quoting import quoted


@dataclasses.dataclass(frozen=True)
class Control:
    """`check` takes the name and a value that was given, and returns the value to use or raises."""

    help: str
    check: Callable[[str, Any], Any]


def _count(minimum: int) -> Callable[[str, Any], int]:
    return functools.partial(limits.LENGTH.whole_number, minimum=minimum)


def _penalty(name: str, value: Any) -> float:
    if not 1 / limits.PENALTY.most <= positive_number(name, value) <= limits.PENALTY.most:
        raise UsageError(
            f"{name}={value!r} must be from {1 / limits.PENALTY.most} to {limits.PENALTY.most}. "
            "1.0 changes nothing, and 1.2 is usual."
        )
    return float(value)


def _text(name: str, value: Any, limit: limits.Limit = limits.PATTERN) -> str:
    if not isinstance(value, str) or not value:
        raise UsageError(f"{name} has {quoted(value)}, and needs a text that is not empty.")
    limit.check_total(name, len(value))
    if value.encode(errors="replace").decode() != value:
        raise UsageError(f"{name} has half of a surrogate pair. Give valid Unicode.")
    return value


def _texts(most: limits.Limit, name: str, value: Any) -> tuple[str, ...]:
    if isinstance(value, Mapping) or not isinstance(value, Iterable):
        raise UsageError(f"{name}={quoted(value)} must be a list of texts.")
    texts = [value] if isinstance(value, str) else list(value)
    most.check_total(name, len(texts))
    return tuple(dict.fromkeys(_text(name, text, limits.PHRASE) for text in texts))


def _choices(name: str, value: Any) -> tuple[str, ...]:
    if isinstance(value, str) or not (texts := _texts(limits.CHOICES, name, value)):
        raise UsageError(f"{name}={quoted(value)} must be a list of at least one text.")
    return texts


def _schema(name: str, value: Any) -> str:
    try:
        text = json.dumps(value, allow_nan=False) if isinstance(value, Mapping) else value
        is_an_object = isinstance(json.loads(_text(name, text)), dict)
    except UsageError:
        raise
    except (ValueError, TypeError, RecursionError) as error:
        raise UsageError(f"{name} is not valid JSON: {error}. Give a JSON Schema.") from None
    if not is_an_object:
        raise UsageError(f'{name} must be a JSON object, such as {{"type": "integer"}}.')
    return str(text)


class Controls(TypedDict, total=False):
    """Keywords of `generate`, `predict` and `eval`. docs/generation.md describes them."""

    max_new_tokens: Annotated[
        int | None, Control("The most tokens to write. Default: the targets' length", _count(1))
    ]
    min_new_tokens: Annotated[
        int | None, Control("Do not end before this many tokens are written", _count(0))
    ]
    repetition_penalty: Annotated[
        float | None, Control("Above 1.0, tokens that have occurred are less likely", _penalty)
    ]
    no_repeat_ngram_size: Annotated[
        int | None, Control("No run of this many tokens may occur twice", _count(0))
    ]
    stop: Annotated[
        str | Sequence[str] | None,
        Control("End once this text is written", functools.partial(_texts, limits.STOPS)),
    ]
    bad_words: Annotated[
        str | Sequence[str] | None,
        Control("Never write this word", functools.partial(_texts, limits.BAD_WORDS)),
    ]
    prefix: Annotated[str | None, Control("Begin each output with this text", _text)]
    choices: Annotated[Sequence[str] | None, Control("Write exactly one of these", _choices)]
    regex: Annotated[str | None, Control("Write a match of this regular expression", _text)]
    json_schema: Annotated[
        str | Mapping[str, Any] | None, Control("Write JSON that fits this schema", _schema)
    ]


DECLARED: Mapping[str, Control] = {
    name: hint.__metadata__[0]
    for name, hint in typing.get_type_hints(Controls, include_extras=True).items()
}
# Each of these says what the whole output is.
PATTERNS = ("choices", "regex", "json_schema")
# These could leave no way to complete a pattern.
_NOT_WITH_A_PATTERN = ("min_new_tokens", "no_repeat_ngram_size", "stop", "bad_words", "prefix")


def only_controls(given: Mapping[str, Any]) -> Mapping[str, Any]:
    """Returns a method's further keywords, or fails as Python does for one that it lacks."""
    if unknown := [name for name in given if name not in DECLARED]:
        raise TypeError(
            f"{unknown[0]!r} is not a keyword of this method.{suggestion(unknown[0], DECLARED)}"
        )
    return given


def checked(given: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the controls that change something, each in its plain form."""
    values = {
        name: DECLARED[name].check(name, value)
        for name, value in given.items()
        if value is not None
    }
    values = {name: value for name, value in values.items() if value}
    if values.get("repetition_penalty") == 1:
        del values["repetition_penalty"]
    clashing = [name for name in (*PATTERNS, *_NOT_WITH_A_PATTERN) if name in values]
    if len(clashing) > 1 and clashing[0] in PATTERNS:
        raise UsageError(
            f"{clashing[0]} says what the whole output is, so {clashing[1]} cannot apply too. "
            "Give one of them."
        )
    return values
