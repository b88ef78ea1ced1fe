"""Applies a model's saved templates to what `generate`, `encode`, `score` and `eval` are given."""

import dataclasses
import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from mtf_model.checkpoint.history import read_history
from mtf_model.checkpoint.steps import DEFAULT_STEP
from mtf_model.data import splits
from mtf_model.data.conversations import as_conversation, prompts_in
from mtf_model.data.file_task import FileTask
from mtf_model.data.files.headers import Expected
from mtf_model.data.files.in_memory import is_a_table, read_in_memory
from mtf_model.data.files.prompts import inputs_side, warn_if_applied_twice
from mtf_model.data.files.read_options import ReadOptions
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
from mtf_model.data.tasks import file_tasks_in
from mtf_model.errors import UsageError
from mtf_model.io.messages import quoted, say_once
from mtf_model.io.text import read_lines
from mtf_model.tokenizers.chat import Conversation, UserText, chat_template_of
from mtf_model.tokenizers.vocabularies import Vocabularies

Inputs = str | Mapping[str, Any] | Iterable[Any]
Step = int | str
_NOTHING_SAID = ReadOptions()


def prompts(
    directory: str,
    inputs: Inputs,
    template: Any,
    step: Step = DEFAULT_STEP,
    vocabularies: Vocabularies | None = None,
) -> list[Any]:
    """Returns what the model is to read for each input of `generate`. Ids stay as they are.

    Messages become a `Conversation`. A text, or a dict's columns, first fills the model's own
    template, and is then a user's message if the model is a chat model. With the model's
    `vocabularies`, a conversation is treated as `chat_prompt` says.
    """
    saved = _saved(directory, ReadOptions(template=template), step)
    return [
        chat_prompt(saved, item, vocabularies, template)
        if vocabularies and isinstance(item, Conversation)
        else item
        for item in as_user_texts(prompts_with(saved, inputs, template), template)
    ]


def is_one(inputs: Inputs) -> bool:
    """Whether `inputs` is a single text, dict or conversation, and not a list of those."""
    return isinstance(inputs, str | Mapping) or as_conversation(inputs) is not None


def as_user_texts(items: Iterable[Any], template: Any) -> list[Any]:
    """Marks texts for a chat model's template, unless `template` turns templates off."""
    if template in (False, ""):
        return list(items)
    return [UserText(item) if isinstance(item, str) else item for item in items]


def chat_prompt(
    saved: Saved, conversation: Conversation, vocabularies: Vocabularies, template: Any
) -> str | Conversation:
    """Returns a served conversation. With no chat template, one question fills the model's own."""
    if conversation.is_one_question and not chat_template_of(vocabularies.targets):
        return str(prompts_with(saved, [str(conversation)], template)[0])
    return _untemplated(conversation, template)


def prompts_with(saved: Saved, inputs: Inputs, template: Any) -> list[Any]:
    """Returns a `Conversation` for each list of messages, and fills the template with the rest."""
    reading = ReadOptions(template=template)
    options = options_for_inputs({} if reading.template == "" else saved, reading.template)
    if is_a_table(inputs):
        table = read_in_memory(inputs, Expected())
        if read := prompts_in(table, reading):
            return [prompt for batch in table.batches for prompt in read(batch)]
    else:
        items = [inputs] if is_one(inputs) else list(inputs)
        found = zip(items, map(as_conversation, items), strict=True)
        inputs = [_untemplated(chat, template) if chat else item for item, chat in found]
    return _texts("inputs", inputs, options, lambda table, own: inputs_side(table, own, reading))


def _untemplated(conversation: Conversation, template: Any) -> Conversation:
    if template:
        raise UsageError(
            f"template={quoted(template)} cannot apply to messages, which go through the chat "
            "template. Leave it out, or give a text."
        )
    return conversation


def for_scoring(
    directory: str, inputs: Any, targets: Any, reading: ReadOptions, step: Step = DEFAULT_STEP
) -> tuple[Any, Any]:
    """Returns the inputs and the targets of `score`, each a list or a file's path, as lists."""
    inputs, targets = (
        read_lines(side) if isinstance(side, str | os.PathLike) else side
        for side in (inputs, targets)
    )
    return pairs_with(_saved(directory, reading, step), inputs, targets, reading)


def pairs_with(saved: Saved, inputs: Any, targets: Any, reading: ReadOptions) -> tuple[Any, Any]:
    options = options_for({} if reading.template == "" else saved, reading)
    options = {name: Templates(own.target_template) for name, own in options.items()}
    return (
        None if inputs is None else prompts_with(saved, inputs, reading.template),
        _texts("targets", targets, options, _targets_side),
    )


def _saved(directory: str, reading: ReadOptions, step: Step) -> Saved:
    """With templates turned off, even a damaged file of them does not stand in the way."""
    return {} if reading.template == "" else read_history(directory, step).templates


def for_task(
    directory: str,
    provider: Any,
    split: str,
    asked: ReadOptions = _NOTHING_SAID,
    step: Step = DEFAULT_STEP,
    is_verbatim: bool = False,
) -> Any:
    """Returns a task or mixture whose files are read with the model's templates, or their own.

    Those of `asked` outrank both. The files hold out the rows that the step's run held out.
    With `is_verbatim`, as in `score`, pairs of texts do not go through a chat template.
    """
    if asked.given() and not file_tasks_in(provider):
        raise UsageError(f"A template applies to data, and {provider.name!r} is a seqio task.")
    history = read_history(directory, step)

    def reading_of(task: FileTask) -> ReadOptions:
        reading = dataclasses.replace(task.reading, **asked.given())
        if is_verbatim and not task.is_chat:
            reading = dataclasses.replace(reading, is_verbatim=True)
        return with_saved(task.files[split], reading, history.templates, task.name)

    provider = splits.for_evaluation(provider, split, history.holdouts)
    return with_readings(provider, split, reading_of)


def with_readings(provider: Any, split: str, reading_of: Callable[[FileTask], ReadOptions]) -> Any:
    """Returns a task or mixture in which each file task with the split has other templates."""
    changed = {}
    for task in file_tasks_in(provider):
        if split in task.splits and not task.objective:
            reading = reading_of(task)
            is_changed = reading.is_verbatim != task.reading.is_verbatim
            if is_changed or reading.templates != task.reading.templates:
                changed[task.name] = task.with_reading(reading)
    return splits.with_tasks(provider, changed)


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
    filled = template.fill([decoded])
    _announce(template, filled)
    return filled


def _targets_side(table: Table, chosen: Templates) -> Side:
    template = Template.parse(chosen.template or "{targets}")
    return Side.of_template(table, fit(template, table, None, True), "target_template")


def _announce(template: Template | None, texts: list[str]) -> None:
    if template and template.texts != ("", ""):
        say_once(f"Applying the template {quoted(str(template))}.")
        warn_if_applied_twice(template, texts)
