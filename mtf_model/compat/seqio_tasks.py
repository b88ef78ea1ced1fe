"""Adapts a copy of a seqio task to how it is read here. The user's own task is not changed."""

import copy
import functools
import inspect
import itertools
from collections.abc import Callable
from typing import Any

import seqio
import tensorflow as tf
from tensorflow.python.data.util import random_seed

from mtf_model.compat.generators import PrivateGenerators
from mtf_model.compat.replacing import replaced


def seedable_and_untrimmed(task: Any) -> Any:
    """Returns a copy of a task that takes a seed, and that leaves long examples whole.

    seqio refuses a seed unless the `dataset_fn` has a `seed` parameter, and few have one. The
    copy skips the trimming of `append_eos_after_trim`, so that we can count the truncated examples.
    It is not made with `Task.replace`, which would lose whatever a subclass overrides.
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
            adapted._source._dataset_fn = functools.partial(
                _with_seed, dataset_fn, PrivateGenerators()
            )
    return adapted


def _with_seed(
    dataset_fn: Callable[..., Any],
    generators: PrivateGenerators,
    split: str,
    shuffle_files: bool,
    seed: int | None = None,
) -> Any:
    """Calls a `dataset_fn` that has no `seed` parameter, and seeds its unseeded shuffles.

    Every host and every resumed run would otherwise read the files in an order of its own.
    """
    if seed is None or not shuffle_files:
        return dataset_fn(split=split, shuffle_files=shuffle_files)
    seeds, get_seed = itertools.count(seed), random_seed.get_seed
    with (
        generators.seeded(seed),
        replaced(random_seed, "get_seed", lambda s: get_seed(next(seeds) if s is None else s)),
    ):
        dataset = dataset_fn(split=split, shuffle_files=True)
    options = tf.data.Options()
    options.deterministic = True  # TFDS turns that off when it shuffles with no seed.
    return dataset.with_options(options)


def without_metrics(task: Any) -> Any:
    """Returns a copy of a task that has no metrics."""
    bare = copy.copy(task)
    vars(bare).update(_all_metric_fns=([], [], []), metric_objs=[])
    return bare
