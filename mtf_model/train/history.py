"""Gives a run's data the starting model's templates and holdouts, and extends its `History`."""

import itertools
from typing import Any

from mtf_model.checkpoint.history import History
from mtf_model.data import splits, templating
from mtf_model.data.file_task import FileTask
from mtf_model.data.tasks import file_tasks_in, subtasks
from mtf_model.generate.documents import SentenceSplitter
from mtf_model.tokenizers.languages import translates
from mtf_model.train.start import Start

_ROWS_SAMPLED = 1000
# A corpus of aligned sentences has some rows of two or three. NTREX has 3% of those.
_MIN_SHARE_OF_SINGLE_SENTENCES = 0.8


def follow_history(start: Start, provider: Any, split: str) -> tuple[Any, History]:
    """Returns the task or mixture to train on, and the history for the run's checkpoints."""
    before = start.history
    provider, sources = templating.for_training(before.templates, provider, split)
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
        has_sentence_inputs=_translates_sentences(start, tasks, split),
    )


def _translates_sentences(start: Start, tasks: list[Any], split: str) -> bool:
    """Whether every task that translates has single sentences as inputs, by its first rows."""
    vocabularies, shares = start.model.vocabularies if start.model else None, []
    for task in tasks:
        if not isinstance(task, FileTask) or task.layout or not _has_inputs(task):
            continue
        if any(task.reading.languages) or translates(vocabularies, None):
            splitter = SentenceSplitter(filter(None, [task.reading.template]))
            rows = itertools.islice(task.read(split, []), _ROWS_SAMPLED)
            counts = [len(splitter.split(row.inputs or "").sentences) for row in rows]
            shares.append(counts.count(1) / len(counts))
    return min(shares, default=0) >= _MIN_SHARE_OF_SINGLE_SENTENCES


def _has_inputs(task: Any) -> bool:
    return "inputs" in (task.sides if isinstance(task, FileTask) else task.output_features)
