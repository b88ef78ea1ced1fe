"""Rank classification: the prediction is whichever of an example's choices is the likeliest."""

import contextlib
import dataclasses
import json
import string
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from mtf_model.data.file_task import FileTask
from mtf_model.data.files.examples import read_examples
from mtf_model.data.files.templates import Template
from mtf_model.data.metrics import as_compared
from mtf_model.errors import UsageError
from mtf_model.evaluate.evaluation import TaskExamples, TaskResult, measured
from mtf_model.io.messages import log, quoted
from mtf_model.loader.loaded_model import LoadedModel
from mtf_model.score.scorer import Scorer
from mtf_model.tokenizers.chat import UserText
from mtf_model.tokenizers.tokenizing import Tokenizer

ACCURACY_NORM = "accuracy_norm"
_MAX_CHOICES = 1000
# The ways in which a target may name one of its row's choices, in the order that they are tried.
_NAMINGS: dict[str, Callable[[Sequence[str]], Sequence[Any]]] = {
    "its text": lambda choices: choices,
    "its number, from 0": lambda choices: range(len(choices)),
    "its number, from 1": lambda choices: range(1, len(choices) + 1),
    "its letter, from A": lambda choices: string.ascii_uppercase[: len(choices)],
    "its letter, from a": lambda choices: string.ascii_lowercase[: len(choices)],
}


def parse_choice_columns(given: Any) -> tuple[str, ...]:
    names = given.split(",") if isinstance(given, str) else given
    if not isinstance(names, list | tuple) or not names or not all(str(n).strip() for n in names):
        raise UsageError(
            f"choice_columns={quoted(given)} must name a column that holds a list, or several "
            "columns, as in 'choices' or 'A,B,C,D'."
        )
    return tuple(str(name).strip() for name in names)


def with_choices(examples: TaskExamples, split: str, columns: Sequence[str]) -> TaskExamples:
    """Returns examples whose records have `choices`, and whose targets are the right ones' text."""
    task = examples.task
    if not isinstance(task, FileTask) or task.layout or task.rejected or "inputs" not in task.sides:
        raise UsageError(
            f"choice_columns needs a table with columns of inputs and targets, and {examples.name} "
            "is not one. Give such a file, and name those two with columns."
        )
    template = task.reading.templates[1] or Template.of_column("choice")
    if len(template.names) > 1:
        raise UsageError(
            f"target_template={str(template)!r} applies to each choice with choice_columns, so it "
            "may use only one column."
        )

    def spelled(names: Sequence[Any]) -> list[str]:
        return template.fill([map(str, names)])

    rows = list(zip(examples.records, _choices_in(task, split, columns), strict=False))
    for number, (_, choices) in enumerate(rows, 1):
        if not 2 <= len(choices) <= _MAX_CHOICES:
            raise UsageError(
                f"Example {number:,} of {examples.name} has the choices {quoted(choices)}. Give "
                f"each example from 2 to {_MAX_CHOICES:,}, as a JSON list or in several columns."
            )
    answers = _right_choices(examples.name, rows, spelled)
    records = [
        {**record, "choices": spelled(choices), "answers": right}
        for (record, choices), right in zip(rows, answers, strict=True)
    ]
    return dataclasses.replace(examples, records=records, targets=[right[0] for right in answers])


def _choices_in(task: FileTask, split: str, columns: Sequence[str]) -> Iterator[list[str]]:
    """Yields the choices of each of a split's rows. An empty cell is no choice."""

    def cells_of(name: str) -> Iterator[Sequence[str]]:
        column = str(Template.of_column(name))
        changes: dict[str, Any] = {"columns": None, "template": column, "target_template": column}
        rows = read_examples(task.files[split], dataclasses.replace(task.reading, **changes), [])
        return (_listed(row.targets) if len(columns) == 1 else row.targets for row in rows)

    rows = zip(*map(cells_of, columns), strict=True)

    def skip(_: Any) -> None:
        next(rows)

    for _ in task.read(split, [], left_out=skip):
        yield [choice for cell in next(rows) for choice in cell if choice.strip()]


def _listed(cell: Sequence[str]) -> Sequence[str]:
    """A CSV file holds a list as its JSON."""
    with contextlib.suppress(ValueError, RecursionError):
        if len(cell) == 1 and isinstance(items := json.loads(cell[0]), list):
            return list(map(str, items))
    return cell


def _right_choices(
    source: str, rows: Sequence[tuple[Any, list[str]]], spelled: Callable[..., list[str]]
) -> list[list[str]]:
    """Returns each row's right choices, by the first of `_NAMINGS` that fits all of the rows."""
    reached = 0
    for naming, names_of in _NAMINGS.items():
        found = []
        for record, choices in rows:
            names = map(as_compared, spelled(names_of(choices)))
            by_name = dict(zip(names, spelled(choices), strict=False))
            if not by_name.keys() >= set(targets := list(map(as_compared, record["answers"]))):
                break
            found.append([by_name[target] for target in targets])
        else:
            log.info(f"In {source}, a target gives the right choice by {naming}.")
            return found
        reached = max(reached, len(found))
    record, choices = rows[reached]
    raise UsageError(
        f"Example {reached + 1:,} of {source} has the target {quoted(record['answers'][0])} and "
        f"the choices {quoted(choices)}. Give every target as a choice's text, or every one as "
        "its number or its letter."
    )


def rank(model: LoadedModel, examples: TaskExamples) -> TaskResult:
    """Scores every choice as `score` does. The metrics take the likeliest as the prediction."""
    spec, scorer, records = model.spec, Scorer(model), examples.records
    is_verbatim = examples.task.reading.is_verbatim
    is_chat = Tokenizer(spec.vocabularies).is_chat_model and not is_verbatim
    # A model that has learned pairs here saw no space between their two sides.
    continues_text = spec.network.model_type == "lm" and not (is_chat or spec.history.has_prompts)

    def encoded(inputs: str, choice: str) -> Any:
        if continues_text and not choice[:1].isspace():
            kept = inputs.rstrip(" ")  # A word's token begins with the space before it.
            inputs, choice = kept, choice if kept[-1:].isspace() else f" {choice}"
        return scorer.encode(UserText(inputs) if is_chat else inputs, choice)

    pairs = zip(examples.inputs, records, strict=True)
    tokens = [encoded(inputs, choice) for inputs, record in pairs for choice in record["choices"]]
    likelihoods = iter(scorer.likelihoods(tokens))
    scorer.report()

    chosen, of_targets, is_right_by_length = [], [], []
    for record, target in zip(records, examples.targets, strict=True):
        choices = record["choices"]
        found = [next(likelihoods) for _ in choices]
        scores = np.array([each.score for each in found])
        chosen.append(choices[scores.argmax()])
        of_targets.append(found[choices.index(target)])
        by_length = choices[(scores / list(map(len, choices))).argmax()]
        is_right_by_length.append(100.0 * (by_length in record["answers"]))
    totals, counts, _ = map(list, zip(*of_targets, strict=True))
    result = measured(spec, examples, chosen, [], totals, counts)
    items, share = list(result.metrics.items()), sum(is_right_by_length) / len(records)
    items.insert(list(result.metrics).index("loss"), (ACCURACY_NORM, share))
    by_example = {ACCURACY_NORM: is_right_by_length}
    return dataclasses.replace(result, metrics=dict(items), by_example=by_example)
