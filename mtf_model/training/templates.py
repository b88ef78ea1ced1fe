"""Which templates a run trains with, and saves beside its checkpoints."""

from typing import Any

from mtf_model.checkpoint.templates_file import read_templates, templates_of_pretrained
from mtf_model.data.file_task import FileTask
from mtf_model.data.files.reading import Reading
from mtf_model.data.files.saved_templates import Saved, Templates, templates_of, with_saved
from mtf_model.data.tasks import subtasks
from mtf_model.inference.templating import with_readings
from mtf_model.system.notices import log
from mtf_model.system.quoting import quoted
from mtf_model.training.start import Start


def for_training(directory: str, start: Start, provider: Any, split: str) -> tuple[Any, Saved]:
    """Returns the task or mixture to train on, and the templates to save.

    Data that is given no template takes the starting model's, if it has that template's columns.
    """
    before: Saved = {}
    if start.is_resumed:
        before = read_templates(directory)
    elif start.origin:
        before = templates_of_pretrained(start.origin)

    def inherited(task: FileTask) -> Reading:
        reading = task.reading
        if (reading.template, reading.target_template) != (None, None):
            return reading
        return with_saved(task.files[split], reading, before, task.name, only_if_named=True)

    was_given = any(_says_which(task) for task in subtasks(provider))
    provider = with_readings(provider, split, inherited)
    tasks = [task for task in subtasks(provider) if split in task.splits]
    if any(isinstance(task, FileTask) and any(task.reading.templates) for task in tasks):
        return provider, {task.name: _templates(task, split) for task in tasks}
    if before and not was_given:
        texts = [text for own in before.values() for text in own[:2] if text]
        log.warning(
            f"The model was trained with the templates {quoted(texts)}, which do not fit this "
            "data, so from here on it has none. Give --template to keep one."
        )
    return provider, {}


def _says_which(task: Any) -> bool:
    return isinstance(task, FileTask) and task.reading.template is not None


def _templates(task: Any, split: str) -> Templates:
    if isinstance(task, FileTask):
        return templates_of(task.files[split], task.reading)
    return Templates(column="inputs")
