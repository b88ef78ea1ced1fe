"""Runs a copy of a seqio task repeatably and in pieces, which needs seqio's private names.

A task's code may draw from `random` and `numpy.random`. Those global generators belong to the user,
whose other threads may be drawing from them. So the calling thread gets seeded generators of its
own, which give the numbers that the global ones would.
"""

import contextlib
import copy
import functools
import inspect
import itertools
import random
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import Any

import numpy as np
import seqio
import tensorflow as tf
from tensorflow.python.data.util import random_seed

from mtf_model.compat.patching import replaced

_GLOBAL = {random: vars(random)["_inst"], np.random: vars(np.random.mtrand)["_rand"]}
# The search for names cannot see those that another thread has replaced.
_LOCK = threading.RLock()
_this_thread = threading.local()


def _redirected(home: ModuleType, method: Any) -> Callable[..., Any]:
    # A module that is first imported while this is in place may keep it, so it must stay valid.
    def draw(*args: Any, **kwargs: Any) -> Any:
        generator = getattr(_this_thread, "generators", _GLOBAL)[home]
        return getattr(generator, method.__name__)(*args, **kwargs)

    return functools.wraps(method)(draw)


# Functions such as `random.shuffle` are methods of the global generator. The keys are their ids.
_REDIRECTED = {
    id(method): _redirected(home, method)
    for home, generator in _GLOBAL.items()
    for method in vars(home).values()
    if getattr(method, "__self__", None) is generator
}


class PrivateGenerators:
    """Stands in for the global generators, under whatever name a module has imported them."""

    @functools.cached_property
    def _places(self) -> list[tuple[ModuleType, str, Any]]:
        """Searches the loaded modules, since any may have run `from random import shuffle`."""
        return [
            (module, name, _REDIRECTED[id(value)])
            for module in list(sys.modules.values())
            if type(module) is ModuleType
            and not _REDIRECTED.keys().isdisjoint(map(id, vars(module).values()))
            for name, value in list(vars(module).items())
            if id(value) in _REDIRECTED
        ]

    @contextlib.contextmanager
    def seeded(self, seed: int) -> Iterator[None]:
        """Has this thread draw from new generators with this seed, within the context."""
        own = {random: random.Random(seed), np.random: np.random.RandomState(seed)}
        with _LOCK, contextlib.ExitStack() as patches:
            patches.callback(vars(_this_thread).clear)
            _this_thread.generators = own
            for place in self._places:
                patches.enter_context(replaced(*place))
            # scikit-learn and `np.random.seed` use the generator itself.
            patches.enter_context(replaced(np.random.mtrand, "_rand", own[np.random]))
            yield


# Transformations that may run on each chunk of a dataset separately. The examples are the same as
# for the whole dataset, apart from their order and how they are batched.
LOCAL_STEPS = frozenset(
    f"{name}Dataset"
    for name in (
        *("Map", "ParallelMap", "Filter", "FlatMap", "Interleave", "ParallelInterleave"),
        *("Batch", "ParallelBatch", "PaddedBatch", "MapAndBatch", "Unbatch", "Normalized"),
        *("Shuffle", "Prefetch", "Options", "Restructured", "IgnoreErrors", "Name", "Concatenate"),
        "Zip",  # seqio zips in the seeds of a random preprocessor.
    )
)
# A shuffle's order depends on how often the dataset has been iterated.
SHUFFLE = "ShuffleDataset"


def source_of(task: Any, split: str, is_cached: bool) -> Any:
    return task._get_cached_source(split) if is_cached else task.source


def custom_sample_fn(mixture: Any) -> Any:
    """Returns a mixture's `sample_fn`, or None if it is TensorFlow's sampling by rate.

    seqio flattens nested mixtures, so only the outermost one's function counts.
    """
    function = mixture._sample_fn
    # In training no dataset ends, so `stop_on_empty_dataset` makes no difference.
    is_wrapper = isinstance(function, functools.partial) and not function.args
    if is_wrapper and function.keywords.keys() <= {"stop_on_empty_dataset"}:
        function = function.func
    by_rate = (tf.data.Dataset.sample_from_datasets, tf.data.experimental.sample_from_datasets)
    return None if function in by_rate else function


def steps_of(dataset: Any, sources: Sequence[Any]) -> Iterator[str]:
    """Yields the class name of each transformation between the sources and a dataset."""
    if any(dataset is source for source in sources):
        return
    name = type(dataset).__name__.lstrip("_")
    if name == "DatasetV1Adapter":
        yield from steps_of(dataset._dataset, sources)
        return
    yield name
    for each in dataset._inputs():
        yield from steps_of(each, sources)


@contextlib.contextmanager
def seeds_offset_by(variable: Any) -> Iterator[list[Any]]:
    """Makes each `Dataset.random` add a variable to its seed whenever it is iterated.

    seqio takes a seed only as a Python number, so every new one would cost a tracing of all the
    preprocessors. This yields a list, which collects the datasets that are made.
    """
    random, made = tf.data.Dataset.random, []

    def offset(seed: Any = None, *args: Any, **kwargs: Any) -> Any:
        def numbers(_: Any) -> Any:
            return random(variable + (seed or 0), *args, **kwargs)

        made.append(tf.data.Dataset.from_tensors(0).flat_map(numbers))
        return made[-1]

    with replaced(tf.data.Dataset, "random", staticmethod(offset)):
        yield made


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
