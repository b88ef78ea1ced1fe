"""Gives a run's data the starting model's templates and holdouts, and extends its `History`."""

from typing import Any

from mtf_model.checkpoint.history import History
from mtf_model.data import splits
from mtf_model.data.file_task import FileTask
from mtf_model.data.files.read_options import ReadOptions
from mtf_model.data.files.saved_templates import Saved, Templates, templates_of, with_saved
from mtf_model.data.tasks import file_tasks_in, subtasks
from mtf_model.generate.templating import with_readings
from mtf_model.io.messages import log, quoted
from mtf_model.train.start import Start


def follow_history(start: Start, provider: Any, split: str) -> tuple[Any, History]:
    """Returns the task or mixture to train on, and the history for the run's checkpoints."""
    before = start.history
    provider, sources = _with_templates(before.templates, provider, split)
    is_resumed = start.is_resumed and not start.is_import
    provider, holdouts = splits.for_training(provider, split, before.holdouts, is_resumed)
    tasks = [task for task in subtasks(provider) if split in task.splits]
    has_chats = any(isinstance(task, FileTask) and task.is_chat for task in tasks)
    has_verbatim = any(t.reading.is_verbatim and _has_inputs(t) for t in file_tasks_in(provider))
    return provider, History(
        is_trained=True,
        sources=sources,
        holdouts=holdouts,
        is_chat_tuned=before.is_chat_tuned or has_chats,
        has_prompts=any(map(_has_inputs, tasks)),
        is_verbatim=(before.is_verbatim or has_verbatim) and not has_chats,
    )


def _has_inputs(task: Any) -> bool:
    return "inputs" in (task.sides if isinstance(task, FileTask) else task.output_features)


def _with_templates(before: Saved, provider: Any, split: str) -> tuple[Any, Saved]:
    """Data that is given no template takes the starting model's, if it has those columns."""

    def inherited(task: FileTask) -> ReadOptions:
        reading = task.reading
        if (reading.template, reading.target_template) != (None, None):
            return reading
        return with_saved(task.files[split], reading, before, task.name, only_if_named=True)

    was_given = any(task.reading.template is not None for task in file_tasks_in(provider))
    provider = with_readings(provider, split, inherited)
    tasks = [task for task in subtasks(provider) if split in task.splits]
    sources = {task.name: _source(task, split) for task in tasks}
    if before and not was_given and not History(sources=sources).templates:
        texts = [text for own in before.values() for text in own[:2] if text]
        log.warning(
            f"The model was trained with the templates {quoted(texts)}, which do not fit this "
            "data, so from here on it has none. Give --template to keep one."
        )
    return provider, sources


def _source(task: Any, split: str) -> Templates:
    if not isinstance(task, FileTask):
        return Templates(column="inputs")
    return Templates() if task.layout else templates_of(task.files[split], task.reading)
