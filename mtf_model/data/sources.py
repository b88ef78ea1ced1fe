"""Training examples, epoch by epoch, in an order that the seed alone decides."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import numpy as np
import seqio

from mtf_model.data.file_task import FileTask
from mtf_model.data.store import ExampleStore
from mtf_model.data.tasks import TaskReader, tasks_with_split, tokens_in
from mtf_model.data.tokenizing import Tokens
from mtf_model.errors import UsageError
from mtf_model.notices import counted, log

_CHOICES_PER_BLOCK = 4096


class Source(Protocol):
    """A task's or a mixture's examples.

    Attributes:
        name: For messages.
        identity: Equal for sources that give the same examples in the same order.
        size: The examples in an epoch, if that is known without reading them.
    """

    name: str
    identity: str
    size: int | None

    def epoch(self, number: int, skip: int = 0) -> Iterator[Tokens]:
        """Yields an epoch's examples, from the one after the first `skip`."""


def open_source(provider: Any, split: str, reader: TaskReader, seed: int, shuffle: bool) -> Source:
    tasks = tasks_with_split(provider, split)
    sources: list[Source] = [
        (_Files if isinstance(task, FileTask) else _Task)(task, split, reader, seed, shuffle)
        for task in tasks
    ]
    if not isinstance(provider, seqio.Mixture):
        return sources[0]
    with reader.bindings.active():
        rates = [provider.get_rate(task) for task in tasks]
    return Mixture(provider.name, sources, rates, seed)


class _Files:
    """Each epoch is a fresh permutation of the whole file, however the file was sorted."""

    def __init__(self, task: Any, split: str, reader: TaskReader, seed: int, shuffle: bool) -> None:
        self._store = ExampleStore(task.examples(split))
        self._tokenizer = reader.tokenizer
        self._seed = seed if shuffle else None
        self.name = task.describe(split)
        self.identity = f"{self._store.digest}/{self._seed}"
        self.size: int | None = len(self._store)

    def epoch(self, number: int, skip: int = 0) -> Iterator[Tokens]:
        order = np.arange(len(self._store))
        if self._seed is not None:
            np.random.default_rng([self._seed, number]).shuffle(order)
        for index in order[skip:]:
            example = self._store[index]
            yield self._tokenizer.encode(example.inputs, example.targets[0])


class _Task:
    def __init__(self, task: Any, split: str, reader: TaskReader, seed: int, shuffle: bool) -> None:
        self._task, self._split, self._reader = task, split, reader
        self._seed, self._shuffle = seed, shuffle
        self.name = f"the task {task.name!r}"
        self.identity = f"{task.name}/{split}/{seed}/{shuffle}"
        self.size: int | None = None

    def epoch(self, number: int, skip: int = 0) -> Iterator[Tokens]:
        seed = int(np.random.default_rng([self._seed, number]).integers(2**30))
        records = self._reader.records(self._task, self._split, seed, self._shuffle)
        first = next(records, None)
        if first is None:
            raise UsageError(
                f"The split {self._split!r} of {self.name} is empty. Check its source."
            )
        return _replayed(map(tokens_in, itertools.chain([first], records)), skip, self.name)


class Mixture:
    """One endless epoch, each example from a task drawn by its rate."""

    def __init__(
        self, name: str, sources: Sequence[Source], rates: Sequence[float], seed: int
    ) -> None:
        if min(rates) < 0 or not sum(rates) > 0:
            raise UsageError(f"The mixture {name!r} has the rates {rates}. Make them positive.")
        self._sources, self._seed = sources, seed
        self._shares = np.array(rates, float) / sum(rates)
        self.name = f"the mixture {name!r}"
        self.identity = f"{[source.identity for source in sources]}/{rates}/{seed}"
        self.size: int | None = None

    def epoch(self, number: int, skip: int = 0) -> Iterator[Tokens]:
        taken = np.zeros(len(self._sources), int)
        blocks = map(self._choices, itertools.count())
        for block in itertools.islice(blocks, skip // _CHOICES_PER_BLOCK):
            taken += np.bincount(block, minlength=len(taken))
        choices = itertools.chain.from_iterable(blocks)
        for choice in itertools.islice(choices, skip % _CHOICES_PER_BLOCK):
            taken[choice] += 1
        streams = [_endless(s, int(n)) for s, n in zip(self._sources, taken, strict=True)]
        return (next(streams[choice]) for choice in choices)

    def _choices(self, block: int) -> np.ndarray:
        generator = np.random.default_rng([self._seed, block, len(self._sources)])
        return generator.choice(len(self._sources), _CHOICES_PER_BLOCK, p=self._shares)


def _endless(source: Source, skip: int) -> Iterator[Tokens]:
    if source.size is None:
        epochs = map(source.epoch, itertools.count())
        yield from _replayed(itertools.chain.from_iterable(epochs), skip, source.name)
    else:
        first, within = divmod(skip, source.size)
        for number in itertools.count(first):
            yield from source.epoch(number, within if number == first else 0)


def _replayed(examples: Iterator[Tokens], skip: int, name: str) -> Iterator[Tokens]:
    if skip:
        log.info(f"Replaying {counted(skip, 'example')} of {name}, to find where the run stopped.")
    return itertools.islice(examples, skip, None)
