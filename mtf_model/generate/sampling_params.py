"""Every option of decoding, declared once with its type, check and help.

The keywords of `generate`, `predict`, `eval`, `serve` and `export`, the flags of their commands and
the server's fields all derive from these declarations. `decoding.py` chooses the values that a call
leaves out, and returns them all as `SamplingParams`.
"""

import dataclasses
import functools
import inspect
import json
import re
import typing
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any, Literal, TypedDict, TypeVar

from mtf_model import limits
from mtf_model.errors import UsageError, check_flag, is_number, one_of, positive_number
from mtf_model.io.messages import quoted, say_once

if TYPE_CHECKING:  # They load TensorFlow, which `--help` does without.
    from mtf_model.models.decoding.beam import Ranking
    from mtf_model.models.decoding.output_rules import OutputRules

MAX_LOG_PROBS = 20
_ALTERNATIVES = limits.Limit(MAX_LOG_PROBS, "alternatives to a token")

_Method = TypeVar("_Method", bound=Callable[..., Any])


@dataclasses.dataclass(frozen=True)
class Option:
    """One option's declaration.

    Attributes:
        check: Takes the option's name and a given value, and returns the value to use or raises.
        metavar: Stands for the value in the flag's help. An option with no flag has none.
    """

    help: str
    check: Callable[[str, Any], Any]
    metavar: str | None = "N"


def _count(minimum: int) -> Callable[[str, Any], int]:
    return functools.partial(limits.LENGTH.whole_number, minimum=minimum)


def _not_negative(name: str, value: Any) -> float:
    if not is_number(value) or value < 0:
        raise UsageError(f"{name}={value!r} must be a number, 0 or more.")
    return float(value)


def _alpha(name: str, value: Any) -> float:
    limits.ALPHA.check(name, value)
    return _not_negative(name, value)


def _exponent(name: str, value: Any) -> float:
    if not is_number(value) or abs(value) > limits.ALPHA.most:
        most = limits.ALPHA.most
        raise UsageError(f"{name}={value!r} must be a number from {-most} to {most}. 1.0 is usual.")
    return float(value)


def _early_stopping(name: str, value: Any) -> bool | str:
    if value not in (True, False, "never"):
        raise UsageError(f"{name}={value!r} must be True or False, or else 'never'.")
    return "never" if value == "never" else bool(value)


def _top_k(name: str, value: Any) -> int:
    """Returns 0, which keeps every token, for the original's -1 too."""
    return 0 if value == -1 else limits.VOCABULARY.whole_number(name, value, minimum=0)


def _top_p(name: str, value: Any) -> float:
    if not 0 < _not_negative(name, value) <= 1:
        raise UsageError(f"{name}={value} must be above 0 and at most 1.")
    return float(value)


def _min_p(name: str, value: Any) -> float:
    if _not_negative(name, value) > 1:
        raise UsageError(f"{name}={value} must be from 0 to 1. 0.05 is usual.")
    return float(value)


def _penalty(name: str, value: Any) -> float:
    if not 1 / limits.PENALTY.most <= positive_number(name, value) <= limits.PENALTY.most:
        raise UsageError(
            f"{name}={value!r} must be from {1 / limits.PENALTY.most} to {limits.PENALTY.most}. "
            "1.0 changes nothing, and 1.2 is usual."
        )
    return float(value)


def _within(most: int, name: str, value: Any) -> float:
    if not is_number(value) or abs(value) > most:
        raise UsageError(f"{name}={quoted(value)} must be a number from {-most} to {most}.")
    return float(value)


def _logit_bias(name: str, value: Any) -> dict[int, float]:
    """Takes an id as a number or as its digits, since the keys of a JSON object are texts."""
    if not isinstance(value, Mapping) or not all(re.fullmatch(r"\d{1,9}", str(n)) for n in value):
        raise UsageError(
            f"{name}={quoted(value)} must map the tokenizer's ids to numbers, such as {{13: -100}}."
        )
    return {int(token): _within(100, f"{name}[{token}]", bias) for token, bias in value.items()}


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


def _utility(name: str, value: Any) -> Any:
    if not callable(value):
        raise UsageError(
            f"{name}={quoted(value)} must be a function that takes hypotheses and references. "
            "Leave it out for chrF."
        )
    return value


class ExportParams(TypedDict, total=False):
    """The options that a decoding loop inside a graph can follow. `export` takes these."""

    beam_size: Annotated[int | None, Option("Search with N beams", limits.BEAMS.whole_number)]
    length_penalty: Annotated[
        float | None,
        Option("Search as transformers does, and rank by score / length ** X", _exponent, "X"),
    ]
    alpha: Annotated[
        float | None,
        Option("Search as t5 does, and rank by score / ((5 + length) / 6) ** X", _alpha, "X"),
    ]
    early_stopping: Annotated[
        bool | Literal["never"] | None,
        Option("End a beam search sooner, though a better output may be missed", _early_stopping),
    ]
    temperature: Annotated[
        float | None, Option("Sample. At 1.0, as the model would. 0 does not", _not_negative, "T")
    ]
    top_k: Annotated[int | None, Option("Sample among the K likeliest tokens", _top_k, "K")]
    top_p: Annotated[float | None, Option("Sample within this much probability", _top_p, "P")]
    min_p: Annotated[
        float | None,
        Option("Sample among tokens at least P times as likely as the best", _min_p, "P"),
    ]
    max_new_tokens: Annotated[int | None, Option("The most tokens to write", _count(1))]
    min_new_tokens: Annotated[
        int | None, Option("Do not end before this many tokens are written", _count(0))
    ]
    repetition_penalty: Annotated[
        float | None, Option("Above 1.0, tokens that have occurred are less likely", _penalty, "X")
    ]
    no_repeat_ngram_size: Annotated[
        int | None, Option("No run of this many tokens may occur twice", _count(0))
    ]


class EvalParams(ExportParams, total=False):
    """The options that decide one output for each input. `eval` and `serve` take these."""

    seed: Annotated[int | None, Option("Makes sampling repeatable", limits.seed, None)]
    stop: Annotated[
        str | Sequence[str] | None,
        Option("End once this text is written", functools.partial(_texts, limits.STOPS), "TEXT"),
    ]
    bad_words: Annotated[
        str | Sequence[str] | None,
        Option("Never write this word", functools.partial(_texts, limits.BAD_WORDS), "TEXT"),
    ]
    prefix: Annotated[str | None, Option("Begin each output with this text", _text, "TEXT")]
    choices: Annotated[Sequence[str] | None, Option("Write exactly one of these", _choices, "FILE")]
    regex: Annotated[
        str | None, Option("Write a match of this regular expression", _text, "PATTERN")
    ]
    json_schema: Annotated[
        str | Mapping[str, Any] | None, Option("Write JSON that fits this schema", _schema, "FILE")
    ]
    frequency_penalty: Annotated[
        float | None,
        Option(
            "Lower a token's logit by X for each time that it was written",
            functools.partial(_within, 2),
            "X",
        ),
    ]
    presence_penalty: Annotated[
        float | None,
        Option(
            "Lower a token's logit by X once it was written", functools.partial(_within, 2), "X"
        ),
    ]
    logit_bias: Annotated[
        Mapping[int, float] | None,
        Option("Add a number to the logit of each of these ids", _logit_bias, None),
    ]
    split_inputs: Annotated[
        Literal["sentences", "none"] | None,
        Option(
            "Decode each sentence alone, and put the text back together. Default: if translating",
            functools.partial(one_of, known=("sentences", "none")),
            "sentences|none",
        ),
    ]
    mbr: Annotated[
        int | None,
        Option(
            "Of N samples, give the one that agrees most with the others",
            functools.partial(limits.SAMPLES.whole_number, minimum=2),
        ),
    ]
    mbr_utility: Annotated[
        Callable[[list[str], list[str]], Sequence[float]] | None,
        Option("Measures that agreement, in place of chrF", _utility, "MODULE:FUNCTION"),
    ]
    unknown_mark: Annotated[
        str | None, Option("Write this for an unknown token, in place of nothing", _text, "TEXT")
    ]
    draft: Annotated[
        Any, Option("A smaller model, for speculative decoding", lambda _, model: model, "DIR")
    ]


class PredictParams(EvalParams, total=False):
    """Those, and the options that make a result more than a text. `predict` takes these."""

    n_best: Annotated[
        int | None, Option("Give the N best beams, with scores", limits.BEAMS.whole_number)
    ]
    num_return_sequences: Annotated[
        int | None, Option("Give N samples or beams", limits.SAMPLES.whole_number)
    ]
    logprobs: Annotated[
        int | None,
        Option(
            "Give each token's log-probability, and N alternatives",
            functools.partial(_ALTERNATIVES.whole_number, minimum=0),
        ),
    ]


class GenerateParams(PredictParams, total=False):
    """All the options, which `generate` takes. docs/generation.md describes them."""

    return_scores: Annotated[
        bool, Option("Give a Hypothesis in place of each text", lambda _, on: bool(on), None)
    ]
    stream: Annotated[bool, Option("Give each output as it is written", check_flag)]


_HINTS = typing.get_type_hints(GenerateParams, include_extras=True)
OPTIONS: Mapping[str, Option] = {name: hint.__metadata__[0] for name, hint in _HINTS.items()}
TYPES: Mapping[str, Any] = {name: hint.__origin__ for name, hint in _HINTS.items()}
# Each of these makes a result more than a text.
DETAILS = ("n_best", "num_return_sequences", "logprobs")
# Each of these says what the whole output is.
PATTERNS = ("choices", "regex", "json_schema")
# These could leave no way to complete a pattern.
NOT_WITH_A_PATTERN = ("min_new_tokens", "no_repeat_ngram_size", "stop", "bad_words", "prefix")
# These speak of a whole output, and so cannot apply to each of its sentences.
NOT_WITH_SENTENCES = (*PATTERNS, "stop", "prefix")
# These shape the distribution that an output is drawn from.
OF_SAMPLING = ("temperature", "top_k", "top_p", "min_p")
# These can apply to each of the samples that GRPO learns from.
FOR_GRPO = (
    *(*OF_SAMPLING, "max_new_tokens", *NOT_WITH_A_PATTERN, *PATTERNS),
    *("repetition_penalty", "frequency_penalty", "presence_penalty", "logit_bias", "unknown_mark"),
)


@dataclasses.dataclass(frozen=True)
class SamplingParams:
    """How one call decodes, with every option checked and every default filled in.

    Attributes:
        ranking: The beam size, and how beam search ranks its hypotheses.
        temperature: 0 for greedy decoding and for beam search.
        limit: The most tokens in an output.
        rules: The rules for an output's length and repetitions.
        options: The options that some source gave, as plain values, without the seed or the draft.
        summary: A sentence that says what was chosen for the call, and where that came from.
    """

    ranking: "Ranking"
    temperature: float
    top_k: int | None
    top_p: float
    min_p: float
    seed: int
    limit: int
    rules: "OutputRules"
    options: Mapping[str, Any] = dataclasses.field(compare=False)
    summary: str = dataclasses.field(compare=False)

    @property
    def beam_size(self) -> int:
        return self.ranking.beam_size

    def announce(self) -> None:
        say_once(self.summary)


def names(params: type) -> list[str]:
    """Returns the names of the options in one of the classes above."""
    return list(params.__annotations__)


def checked(given: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the options that are not None, each checked and in its plain form."""
    return {
        name: OPTIONS[name].check(name, value) for name, value in given.items() if value is not None
    }


def in_the_signature(params: type) -> Callable[[_Method], _Method]:
    """Shows the options of `params` in a method's signature, in place of its `**` parameter."""

    def decorate(method: _Method) -> _Method:
        signature = inspect.signature(method)
        *own, _ = signature.parameters.values()
        added = [
            inspect.Parameter(
                name,
                inspect.Parameter.KEYWORD_ONLY,
                default=False if TYPES[name] is bool else None,
                annotation=TYPES[name],
            )
            for name in names(params)
            if name not in signature.parameters
        ]
        method.__signature__ = signature.replace(parameters=[*own, *added])  # type: ignore[attr-defined]
        return method

    return decorate
