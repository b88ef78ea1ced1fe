"""The private parts of seqio and tf.data that preprocessing a task in chunks relies on."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow as tf

from mtf_model.compat.replacing import replaced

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
