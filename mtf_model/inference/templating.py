"""Applies a model's saved templates to what `generate`, `encode`, `score` and `eval` are given."""

import dataclasses
import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from mtf_model.checkpoint.templates_file import read_templates
from mtf_model.data.file_task import FileTask
from mtf_model.data.files.headers import Expected
from mtf_model.data.files.in_memory import is_a_table, read_in_memory
from mtf_model.data.files.prompts import inputs_side, warn_if_applied_twice
from mtf_model.data.files.reading import Reading
from mtf_model.data.files.records import table_of
from mtf_model.data.files.saved_templates import (
    Saved,
    Templates,
    fit,
    options_for,
    options_for_inputs,
    pick,
    with_saved,
)
from mtf_model.data.files.sides import Side
from mtf_model.data.files.table import Table
from mtf_model.data.files.templates import Template
from mtf_model.data.mixture import TaskMixture
from mtf_model.data.tasks import file_tasks_in
from mtf_model.errors import UsageError
from mtf_model.system.notices import say_once
from mtf_model.system.quoting import quoted
from mtf_model.system.text import read_lines

Inputs = str | Mapping[str, Any] | Iterable[Any]
_NOTHING_SAID = Reading()


def prompts(directory: str, inputs: Inputs, template: Any) -> list[Any]:
    """Returns what the model is to read for each text or dict. Ids stay as they are."""
    return prompts_with(_saved(directory, Reading(template=template)), inputs, template)


def prompts_with(saved: Saved, inputs: Inputs, template: Any) -> list[Any]:
    reading = Reading(template=template)
    options = options_for_inputs({} if reading.template == "" else saved, reading.template)
    return _texts("inputs", inputs, options, lambda table, own: inputs_side(table, own, reading))


def for_scoring(directory: str, inputs: Any, targets: Any, reading: Reading) -> tuple[Any, Any]:
    """Returns the inputs and the targets of `score`, each a list or a file's path, as lists."""
    inputs, targets = (
        read_lines(side) if isinstance(side, str | os.PathLike) else side
        for side in (inputs, targets)
    )
    return pairs_with(_saved(directory, reading), inputs, targets, reading)


def pairs_with(saved: Saved, inputs: Any, targets: Any, reading: Reading) -> tuple[Any, Any]:
    options = options_for({} if reading.template == "" else saved, reading)
    options = {name: Templates(own.target_template) for name, own in options.items()}
    return (
        None if inputs is None else prompts_with(saved, inputs, reading.template),
        _texts("targets", targets, options, _targets_side),
    )


def _saved(directory: str, reading: Reading) -> Saved:
    """With templates turned off, even a damaged file of them does not stand in the way."""
    return {} if reading.template == "" else read_templates(directory)


def for_task(directory: str, provider: Any, split: str, asked: Reading = _NOTHING_SAID) -> Any:
    """Returns a task or mixture whose files are read with the model's templates, or their own.

    Those of `asked` outrank both.
    """
    if asked.given() and not file_tasks_in(provider):
        raise UsageError(f"A template applies to data, and {provider.name!r} is a seqio task.")
    saved = read_templates(directory)

    def reading_of(task: FileTask) -> Reading:
        reading = dataclasses.replace(task.reading, **asked.given())
        return with_saved(task.files[split], reading, saved, task.name)

    return with_readings(provider, split, reading_of)


def with_readings(provider: Any, split: str, reading_of: Callable[[FileTask], Reading]) -> Any:
    """Returns a task or mixture in which each file task with the split has other templates."""
    changed = {}
    for task in file_tasks_in(provider):
        if split in task.splits and not task.objective:
            reading = reading_of(task)
            if reading.templates != task.reading.templates:
                changed[task.name] = task.with_reading(reading)
    if not changed:
        return provider
    if isinstance(provider, FileTask):
        return changed[provider.name]
    if isinstance(provider, TaskMixture):
        return dataclasses.replace(provider, sources={**provider.sources, **changed})
    raise UsageError(
        f"The model's templates cannot be added to the tasks {list(changed)} of a seqio mixture. "
        "Register each with its template, or with template=False, or give a list of the tasks."
    )


def _texts(
    name: str, given: Any, options: Saved, side_of: Callable[[Table, Templates], Side]
) -> list[Any]:
    """Fills a template with each text, and with each dict's columns."""

    def filled(table: Table) -> list[str]:
        side = side_of(table, pick(options, table))
        texts = [text for batch in table.batches for text in side.texts(table, batch)]
        _announce(side.template, texts)
        return texts

    if is_a_table(given):
        table = read_in_memory(given, Expected())
        return filled(table) if table.first else []
    items = [given] if isinstance(given, str | Mapping) else list(given)
    places_by_keys: dict[Any, list[int]] = {}
    for place, item in enumerate(items):
        if isinstance(item, str | bytes | Mapping):
            keys = frozenset(item) if isinstance(item, Mapping) else None
            places_by_keys.setdefault(keys, []).append(place)
    for keys, places in places_by_keys.items():
        if keys is None:
            texts = _filled_with_texts(pick(options, None), [items[place] for place in places])
        else:
            numbered = ((place + 1, items[place]) for place in places)
            texts = filled(table_of(name, "dicts", numbered, Expected(), "item"))
        for place, text in zip(places, texts, strict=True):
            items[place] = text
    return items


def _filled_with_texts(chosen: Templates, texts: list[Any]) -> list[Any]:
    if not chosen.template:
        return texts
    template = Template.parse(chosen.template)
    if len(template.names) > 1:
        raise UsageError(
            f"The template {quoted(chosen.template)} takes several columns, and a text is one. "
            f"Give dicts with the keys {quoted(template.names)}, or whole texts and template=False."
        )
    decoded = (text.decode(errors="replace") if isinstance(text, bytes) else text for text in texts)
    filled = template.fill([map(str.strip, decoded)])
    _announce(template, filled)
    return filled


def _targets_side(table: Table, chosen: Templates) -> Side:
    template = Template.parse(chosen.template or "{targets}")
    return Side.of_template(table, fit(template, table, None, True), "target_template")


def _announce(template: Template | None, texts: list[str]) -> None:
    if template and template.texts != ("", ""):
        say_once(f"Applying the template {quoted(str(template))}.")
        warn_if_applied_twice(template, texts)
