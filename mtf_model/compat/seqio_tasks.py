"""Adapts a copy of a seqio task to how it is read here. The user's own task is not changed."""

import copy
import inspect
from typing import Any

import seqio


def seedable_and_untrimmed(task: Any) -> Any:
    """Returns a copy of a task that takes a seed, and that leaves long examples whole.

    seqio refuses a seed if a `dataset_fn` has no such parameter, as few do, though the shuffle
    and the preprocessors could still use it. And examples cut by `append_eos_after_trim` could
    not be counted. `Task.replace` would lose whatever a subclass overrides.
    """
    adapted = copy.copy(task)
    vars(adapted)["preprocessors"] = [
        seqio.preprocessors.append_eos
        if step is seqio.preprocessors.append_eos_after_trim
        else step
        for step in task.preprocessors
    ]
    if isinstance(task.source, seqio.FunctionDataSource):
        dataset_fn = task.source._dataset_fn
        if "seed" not in inspect.signature(dataset_fn).parameters:
            adapted._source = copy.copy(task.source)
            adapted._source._dataset_fn = lambda split, shuffle_files, seed=None: dataset_fn(
                split=split, shuffle_files=shuffle_files
            )
    return adapted


def without_metrics(task: Any) -> Any:
    """Returns a copy of a task that has no metric functions."""
    bare = copy.copy(task)
    vars(bare)["_all_metric_fns"] = ([], [], [])
    return bare
