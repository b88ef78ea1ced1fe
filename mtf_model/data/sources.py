"""Training examples, epoch by epoch, in an order that the seed alone decides."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from mtf_model.data.file_task import FileTask
from mtf_model.data.files.store import ExampleStore
from mtf_model.data.tasks import TaskReader, is_mixture, tokens_in
from mtf_model.errors import UsageError
from mtf_model.system.notices import counted, log
from mtf_model.vocabulary.tokenizing import Tokens

_CHOICES_PER_BLOCK = 4096


class Source(Protocol):
    """A task's or a mixture's examples.

    Attributes:
        name: For messages.
        identity: Equal for sources that give the same examples in the same order.
        contents: The start of `identity`, which does not depend on the order.
        size: The examples in an epoch, if that is known without reading them.
    """

    name: str
    identity: str
    contents: str
    size: int | None

    def once(self) -> Iterator[Tokens]:
        """Yields every example once, in any order."""

    def epoch(self, number: int, skip: int = 0) -> Iterator[Tokens]:
        """Yields an epoch's examples after the first `skip`. With no `size`, epoch 0 never ends."""


def open_source(provider: Any, split: str, reader: TaskReader, seed: int, shuffle: bool) -> Source:
    tasks = reader.tasks(provider, split)
    sources: list[Source] = [
        (_Files if isinstance(task, FileTask) else _Task)(task, split, reader, seed, shuffle)
        for _, task in tasks
    ]
    if not is_mixture(provider):
        return sources[0]
    with reader.bindings.active():
        rates = [provider.get_rate(task) for task, _ in tasks]
    return Mixture(provider.name, sources, rates, seed)


class _Files:
    """Each epoch is a fresh permutation of the whole file, however the file was sorted."""

    def __init__(self, task: Any, split: str, reader: TaskReader, seed: int, shuffle: bool) -> None:
        self._store = ExampleStore(task.examples(split))
        self._tokenizer = reader.tokenizer
        self._seed = seed if shuffle else None
        self.name = task.describe(split)
        self.contents = self._store.digest
        self.identity = f"{self.contents}/{self._seed}"
        self.size: int | None = len(self._store)

    def once(self) -> Iterator[Tokens]:
        return self.epoch(0)

    def epoch(self, number: int, skip: int = 0) -> Iterator[Tokens]:
        order = np.arange(len(self._store))
        if self._seed is not None:
            np.random.default_rng([self._seed, number]).shuffle(order)
        for index in order[skip:]:
            example = self._store[index]
            yield self._tokenizer.encode(example.inputs, example.targets[0])


class _Task:
    """seqio repeats the task itself, since its pipeline is slow to build for each epoch."""

    def __init__(self, task: Any, split: str, reader: TaskReader, seed: int, shuffle: bool) -> None:
        self._task, self._split, self._reader = task, split, reader
        self._seed, self._shuffle = seed, shuffle
        self.name = f"the task {task.name!r}"
        self.contents = f"{task.name}/{split}"
        self.identity = f"{self.contents}/{seed}/{shuffle}"
        self.size: int | None = None

    def once(self) -> Iterator[Tokens]:
        records = self._reader.records(self._task, self._split, self._seed, shuffle=False)
        first = next(records, None)
        if first is None:
            raise UsageError(
                f"The split {self._split!r} of {self.name} is empty. Check its source."
            )
        return map(self._noting_text, itertools.chain([first], records))

    def _noting_text(self, record: Mapping[str, Any]) -> Tokens:
        self._reader.tokenizer.note_pretokenized(record)
        return tokens_in(record)

    def epoch(self, number: int, skip: int = 0) -> Iterator[Tokens]:
        if skip:
            log.info(
                f"Replaying {counted(skip, 'example')} of {self.name}, to find the run's place."
            )
        records = self._reader.records(self._task, self._split, self._seed, self._shuffle, None)
        return map(tokens_in, itertools.islice(records, skip, None))


class Mixture:
    """One endless epoch, each example from a task drawn by its rate."""

    def __init__(
        self, name: str, sources: Sequence[Source], rates: Sequence[float], seed: int
    ) -> None:
        if min(rates) < 0 or not sum(rates) > 0:
            raise UsageError(f"The mixture {name!r} has the rates {rates}. Make them positive.")
        self.parts, self._seed = sources, seed
        self._shares = np.array(rates, float) / sum(rates)
        self.name = f"the mixture {name!r}"
        self.contents = f"{[source.identity for source in sources]}/{rates}"
        self.identity = f"{self.contents}/{seed}"
        self.size: int | None = None

    def once(self) -> Iterator[Tokens]:
        return itertools.chain.from_iterable(source.once() for source in self.parts)

    def epoch(self, number: int, skip: int = 0) -> Iterator[Tokens]:
        taken = np.zeros(len(self.parts), int)
        blocks = map(self._choices, itertools.count())
        for block in itertools.islice(blocks, skip // _CHOICES_PER_BLOCK):
            taken += np.bincount(block, minlength=len(taken))
        choices = itertools.chain.from_iterable(blocks)
        for choice in itertools.islice(choices, skip % _CHOICES_PER_BLOCK):
            taken[choice] += 1
        streams = [_endless(s, int(n)) for s, n in zip(self.parts, taken, strict=True)]
        return (next(streams[choice]) for choice in choices)

    def _choices(self, block: int) -> np.ndarray:
        generator = np.random.default_rng([self._seed, block, len(self.parts)])
        return generator.choice(len(self.parts), _CHOICES_PER_BLOCK, p=self._shares)


def _endless(source: Source, skip: int) -> Iterator[Tokens]:
    first, within = divmod(skip, source.size) if source.size else (0, skip)
    for number in itertools.count(first):
        yield from source.epoch(number, within if number == first else 0)
