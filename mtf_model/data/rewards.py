"""Rewards, which score a model's outputs for GRPO: by a metric, or by a function of the user's."""

import dataclasses
import inspect
import math
import reprlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from mtf_model import limits
from mtf_model.data.files.columns import PromptRow
from mtf_model.data.files.read_options import ReadOptions
from mtf_model.data.metrics import NamedMetric, sacrebleu_metric
from mtf_model.errors import UsageError, is_number, suggestion

REWARD = "reward"
# The metrics that can judge a single output, each with the figure of it that is the reward.
_FIGURES = {
    "accuracy": "accuracy",
    "bleu": "bleu",
    "chrf": "chrf",
    "rouge": "rougeLsum",
    "squad": "f1",
}


@dataclasses.dataclass(frozen=True)
class _Term:
    name: str
    scorer: str | Callable[..., Any]
    weight: float


@dataclasses.dataclass(frozen=True)
class Reward:
    """A weighted sum of metrics, each from 0 to 1, and of functions."""

    terms: tuple[_Term, ...]

    @classmethod
    def of(cls, given: Any) -> "Reward":
        """Reads a metric's name or a function, a list of those, or a dict of their weights."""
        if isinstance(given, Reward):
            return given
        if not isinstance(given, Mapping):
            given = dict.fromkeys(given if isinstance(given, list | tuple) else [given], 1.0)
        limits.REWARDS.whole_number("The number of rewards", len(given))
        terms = tuple(_term(scorer, weight) for scorer, weight in given.items())
        if len({term.name for term in terms}) < len(terms):
            raise UsageError(
                f"The rewards {[term.name for term in terms]} are logged by name, and two have the "
                "same one. Rename a function."
            )
        return cls(terms)

    def __str__(self) -> str:
        return " + ".join(f"{term.weight:g} * {term.name}" for term in self.terms)

    def reading(self, options: ReadOptions, has_metrics: bool) -> ReadOptions:
        """Returns how to read the data. Its rows need targets only if something asks for those."""
        needs_targets = has_metrics or any(isinstance(term.scorer, str) for term in self.terms)
        names_targets = options.target_template or len(options.columns or ()) == 2
        lacks_targets = options.lacks_targets or not (needs_targets or names_targets)
        return dataclasses.replace(options, keeps_rows=True, lacks_targets=lacks_targets)

    def __call__(self, rows: Sequence[PromptRow], outputs: Sequence[str]) -> dict[str, list[float]]:
        """Returns each output's `reward`, and for a sum each term before its weight."""
        scores = {f"{REWARD}/{term.name}": _scores(term, rows, outputs) for term in self.terms}
        total = np.dot([term.weight for term in self.terms], list(scores.values()))
        scores = {REWARD: total, **(scores if len(scores) > 1 else {})}
        return {name: values.tolist() for name, values in scores.items()}


def _term(scorer: Any, weight: Any) -> _Term:
    if not callable(scorer) and scorer not in _FIGURES:
        raise UsageError(
            f"reward={reprlib.repr(scorer)} is not a metric of a single output."
            f"{suggestion(str(scorer), _FIGURES)} Give one of {list(_FIGURES)}, or a function of "
            "the prompts and the outputs (on the command line, my_rewards.py:function)."
        )
    name = scorer if isinstance(scorer, str) else getattr(scorer, "__name__", type(scorer).__name__)
    if not is_number(weight):
        raise UsageError(f"The reward {name} has the weight {weight!r}. Give a finite number.")
    return _Term(name, scorer, float(weight))


def _scores(term: _Term, rows: Sequence[PromptRow], outputs: Sequence[str]) -> np.ndarray:
    if isinstance(term.scorer, str):
        pairs = zip(rows, outputs, strict=True)
        return np.array([_measured(term.scorer, row.answers, text) for row, text in pairs]) / 100
    try:
        scores = _called(term.scorer, rows, outputs)
    except Exception as error:
        raise _blamed(term, rows, outputs, error) from error
    if len(scores) != len(outputs):
        raise UsageError(
            f"The reward {term.name} returned {len(scores):,} values for {len(outputs):,} outputs. "
            "Return one number for each output."
        )
    return np.array([_number(term, *each) for each in zip(scores, rows, outputs, strict=True)])


def _measured(name: str, answers: Sequence[str], output: str) -> float:
    if name == "bleu":
        metric = sacrebleu_metric(name, [answers])
        metric.effective_order = True  # Or else any output of under four words would score 0.
        return float(metric.sentence_score(output, answers).score)
    return float(NamedMetric(name)([list(answers)], [output])[_FIGURES[name]])


def _called(
    function: Callable[..., Any], rows: Sequence[PromptRow], outputs: Sequence[str]
) -> list[Any]:
    """Calls a function with the columns that it names, or with all if it takes any keyword."""
    parameters = list(inspect.signature(function).parameters.values())
    names = {parameter.name for parameter in parameters[2:]}
    columns = dict.fromkeys(name for row in rows for name in row.columns)
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
        names = columns.keys() - {parameter.name for parameter in parameters[:2]}
    given = {name: [row.columns.get(name) for row in rows] for name in columns if name in names}
    return list(function([row.prompt for row in rows], list(outputs), **given))


def _blamed(
    term: _Term, rows: Sequence[PromptRow], outputs: Sequence[str], error: Exception
) -> UsageError:
    """Finds the output that a function fails on, by giving it each one alone."""
    where = f"the outputs for {rows[0].where} and the rows with it, though on none alone"
    assert callable(term.scorer)
    for row, output in zip(rows, outputs, strict=True):
        try:
            _called(term.scorer, [row], [output])
        except Exception as own:
            where, error = f"{row.where}, given the output {reprlib.repr(output)}", own
            break
    return UsageError(
        f"The reward {term.name} fails on {where}: {type(error).__name__}: {error}. Mend it, and "
        f"run again. It may take these columns by name: {list(rows[0].columns)}."
    )


def _number(term: _Term, score: Any, row: PromptRow, output: str) -> float:
    try:
        number = math.nan if isinstance(score, str) else float(score)
    except (TypeError, ValueError):
        number = math.nan
    if not math.isfinite(number):
        raise UsageError(
            f"The reward {term.name} returned {reprlib.repr(score)} on {row.where}, given the "
            f"output {reprlib.repr(output)}. Return a finite number for each output, and run again."
        )
    return number
