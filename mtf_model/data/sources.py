"""Opens a task or a mixture as a source of training examples."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from mtf_model.data.file_task import FileTask
from mtf_model.data.mixing import DealtMixture, DrawnMixture, table_of_shares
from mtf_model.data.mixture import TaskMixture
from mtf_model.data.pairs import PairSource, has_pairs
from mtf_model.data.shaping import Shaper
from mtf_model.data.source import Source, StoredSource
from mtf_model.data.tasks import TaskReader, is_mixture, tokens_in
from mtf_model.data.token_cache import tokens_of
from mtf_model.errors import UsageError
from mtf_model.system.notices import counted, log
from mtf_model.vocabulary.tokenizing import Tokens

# Only the start of a seqio task is surveyed, since it may be endless.
_SURVEYED = 2048


def open_source(provider: Any, split: str, reader: TaskReader, seed: int, shuffle: bool) -> Source:
    tasks = reader.tasks(provider, split)
    if has_pairs(provider):
        sides = (provider, provider.rejected)
        return PairSource(*(_Files(side, split, reader, seed, shuffle) for side in sides))
    parts: dict[str, Any] = {}
    for task, readable in tasks:
        kind = _Files if isinstance(readable, FileTask) else _Task
        parts[task.name] = kind(readable, split, reader, seed, shuffle)
        if task is not readable:
            parts[task.name].text_digest = readable.text_of(split).digest
    sources = list(parts.values())
    if not is_mixture(provider):
        return parts[provider.name]  # type: ignore[no-any-return]
    if isinstance(provider, TaskMixture):
        rates = provider.rates_of({name: part.count for name, part in parts.items()})
        are_stored = all(isinstance(part, StoredSource) for part in sources)
    else:
        with reader.bindings.active():
            rates, are_stored = [provider.get_rate(task) for task, _ in tasks], False
    mixture = (DealtMixture if are_stored else DrawnMixture)(provider.name, sources, rates, seed)
    log.info(table_of_shares(mixture.name, parts, rates))
    return mixture


class _Files(StoredSource):
    """Each epoch is a fresh permutation of the whole file, however the file was sorted."""

    def __init__(self, task: Any, split: str, reader: TaskReader, seed: int, shuffle: bool) -> None:
        self._store = tokens_of(task, split, reader.tokenizer.vocabularies)
        self._seed = seed if shuffle else None
        self.name = task.describe(split)
        self.contents = self._store.facts["digest"]
        self.identity = f"{self.contents}/{self._seed}"
        self.size = len(self._store)
        self.has_inputs = "inputs" in self._store[0]

    def epoch(self, number: int, skip: int = 0) -> Iterator[Tokens]:
        order = np.arange(self.size, dtype=np.uint32)
        self._shuffle(order, number)
        return (self._store[int(index)] for index in order[skip:])

    def sizes(self, number: int) -> np.ndarray:
        sizes = self._store.sizes()
        self._shuffle(sizes.view(f"u{2 * sizes.itemsize}").ravel(), number)
        return sizes

    def survey(self, shaper: Shaper) -> bool:
        for sizes in self._store.size_blocks():
            shaper.note_cuts(sizes)
        shaper.report_cuts(self.name)
        for warning in self._store.facts["warnings"]:
            log.warning(warning)
        return True

    def _shuffle(self, items: np.ndarray, epoch: int) -> None:
        """Permutes an array in place. The permutation does not depend on its type."""
        if self._seed is not None:
            np.random.default_rng([self._seed, epoch]).shuffle(items)


class _Task(Source):
    """seqio repeats the task itself, since its pipeline is slow to build for each epoch."""

    def __init__(self, task: Any, split: str, reader: TaskReader, seed: int, shuffle: bool) -> None:
        self._task, self._split, self._reader = task, split, reader
        self._seed, self._shuffle = seed, shuffle
        self._count: int | None = None
        self.name = f"the task {task.name!r}"
        self.contents = f"{task.name}/{split}"
        self.identity = f"{self.contents}/{seed}/{shuffle}"
        self.has_inputs = (
            "inputs" in task.output_features and task.output_features["inputs"].required
        )

    def epoch(self, number: int, skip: int = 0) -> Iterator[Tokens]:
        if skip:
            log.info(
                f"Replaying {counted(skip, 'example')} of {self.name}, to find the run's place."
            )
        records = self._reader.records(self._task, self._split, self._seed, self._shuffle, None)
        return map(tokens_in, itertools.islice(records, skip, None))

    def survey(self, shaper: Shaper) -> bool:
        tokenizer, seen = self._reader.tokenizer, 0
        for record in itertools.islice(self._once(), _SURVEYED):
            tokenizer.note_pretokenized(record)
            shaper.shape(tokens_in(record))
            seen += 1
        shaper.report_cuts(self.name if seen < _SURVEYED else f"the start of {self.name}")
        tokenizer.report_unknown_characters(self.name)
        return seen < _SURVEYED

    def count(self) -> int:
        if self._count is None:
            log.info(f"Counting the examples of {self.name}.")
            self._count = sum(1 for _ in self._once())
        return self._count

    def _once(self) -> Iterator[Mapping[str, Any]]:
        records = self._reader.records(self._task, self._split, self._seed, shuffle=False)
        first = next(records, None)
        if first is None:
            raise UsageError(
                f"The split {self._split!r} of {self.name} is empty. Check its source."
            )
        return itertools.chain([first], records)
