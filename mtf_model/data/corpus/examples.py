"""An objective's examples of a corpus, for training and for evaluation."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

import numpy as np

from mtf_model.data.corpus import manifest
from mtf_model.data.corpus.blocks import Part
from mtf_model.data.corpus.objectives import Objective, objective_for
from mtf_model.data.corpus.tokens import Encoder, TokenStream
from mtf_model.data.file_task import FileTask
from mtf_model.data.packing import FeatureConverter
from mtf_model.data.prefetch import InputWorkers
from mtf_model.data.source import Cursor, Examples, IteratorState, Source, damaged_place
from mtf_model.errors import UsageError
from mtf_model.io.messages import counted, gibibytes, log
from mtf_model.parallel.batch import Lengths
from mtf_model.tokenizers.tokenizing import Tokenizer, Tokens

# Evaluation holds its examples in memory, and finding held-out ones means reading past the rest.
MOST_HELD_OUT = 4096
# A larger corpus has its size estimated from some documents at each of a few places.
_MOST_BYTES_COUNTED, _PLACES_SAMPLED, _BYTES_OF_A_SAMPLE = 2**25, 16, 2**18
_FEWEST_LANES, _MOST_LANES, _ROWS_OF_A_LANE = 8, 64, 8
_EXAMPLES_AT_A_TIME = 64


class ObjectiveTask:
    """A file task's objective, for one model. It has no metrics, since a loss is all it gives."""

    predict_metric_fns: ClassVar[Sequence[Any]] = ()
    score_metric_fns: ClassVar[Sequence[Any]] = ()

    def __init__(
        self, task: FileTask, tokenizer: Tokenizer, lengths: Lengths, model_type: str
    ) -> None:
        assert task.objective
        self.name, self.task, self.tokenizer = task.name, task, tokenizer
        self.corpus, vocabulary = functools.cache(task.corpus), tokenizer.vocabularies.targets
        self.objective: Objective = objective_for(task.objective, vocabulary, lengths, model_type)

    def postprocess_fn(self, text: Any, **context: Any) -> Any:
        return text

    def encoder(self, split: str) -> Encoder:
        task, vocabulary = self.task, self.tokenizer.vocabularies.targets
        manifest.check(self.corpus(split), vocabulary)
        holdout = task.holdout if split == "train" or task.is_held_out(split) else None
        return Encoder(vocabulary, task.objective == "lm", holdout, task.is_held_out(split))

    def records(self, split: str) -> Iterator[Tokens]:
        """Yields a split's examples in order, with the same noise each time."""
        task, noise = self.task, np.random.default_rng(0)
        tokens = TokenStream(self.corpus(split), self.encoder(split))
        for taken in itertools.count(0, _EXAMPLES_AT_A_TIME):
            if not (found := self.objective.examples(tokens, _EXAMPLES_AT_A_TIME, noise)).count:
                break
            if task.is_held_out(split) and taken >= MOST_HELD_OUT:
                log.info(f"Evaluating the first {taken:,} examples of {task.describe(split)}.")
                break
            yield from map(found.read, range(found.count))
        if not taken and task.is_held_out(split):
            raise UsageError(f"{task.describe(split)} has no text. Raise validation_share.")


@dataclasses.dataclass(frozen=True)
class _Reading:
    """What all of a corpus's lanes have in common."""

    task: ObjectiveTask
    split: str
    encode: Encoder
    seed: int
    shuffle: bool


class CorpusSource(Source):
    """One endless epoch, in which each pass over the corpus has a new order and new noise."""

    def __init__(self, reading: _Reading, lane: tuple[int, int] = (0, 1)) -> None:
        self._reading, self._lane, task = reading, lane, reading.task.task
        self.corpus = reading.task.corpus(reading.split)
        self.name, self.has_inputs = task.describe(reading.split), task.objective != "lm"
        self.contents, self.text_digest = f"{task.name}/{reading.split}", self.corpus.digest
        self.identity = f"{self.contents}/{reading.seed}/{reading.shuffle}"

    @classmethod
    def open(cls, task: ObjectiveTask, split: str, seed: int, shuffle: bool) -> "CorpusSource":
        return cls(_Reading(task, split, task.encoder(split), seed, shuffle))

    def lanes(self, rows: int) -> int:
        wanted = min(_MOST_LANES, max(_FEWEST_LANES, rows // _ROWS_OF_A_LANE))
        return min(wanted, self.corpus.most_lanes) if self._reading.shuffle else 1

    def lane(self, index: int, count: int) -> Source:
        return CorpusSource(self._reading, (index, count))

    def cursor(
        self, epoch: int, skip: int, state: IteratorState | None, workers: InputWorkers
    ) -> Cursor:
        reading, name = self._reading, self._reading.task.name
        numbers = (state or {}).get(name, [0] * 6)
        if len(numbers) != 6 or not all(type(n) is int and n >= 0 for n in numbers):
            raise damaged_place(name, numbers)
        seed = reading.seed if reading.shuffle else None
        tokens = TokenStream(self.corpus, reading.encode, self._lane, seed, numbers[1:], True)
        return _CorpusCursor(reading.task, tokens, (reading.seed, *self._lane), numbers[0])

    def survey(self, converter: FeatureConverter) -> bool:
        corpus, tokenizer = self.corpus, self._reading.task.tokenizer
        if isinstance(corpus.first, list):
            tokenizer.note_unknown_in(" ".join(text[:4096] for text in corpus.first))
            tokenizer.report_unknown_characters(f"the start of {self.name}")
        if len(corpus.shards) > 1:
            shards = counted(len(corpus.shards), "shard")
            log.info(f"{self.name} has {shards}, with {gibibytes(corpus.size)} in all.")
        return False

    def count(self) -> int:
        return self._count

    @functools.cached_property
    def _count(self) -> int:
        encode, objective = self._reading.encode, self._reading.task.objective
        if self.corpus.size <= _MOST_BYTES_COUNTED:
            log.info(f"Counting the examples of {self.name}.")
            found = (
                encode(block.read(np.arange(len(block.sizes))), shard).lengths
                for shard in self.corpus.shards
                for block in shard.blocks(Part())
            )
            return max(1, math.ceil(sum(map(objective.count_in, found))))
        total = 0.0
        for times, shard, blocks in self.corpus.sample(_PLACES_SAMPLED):
            for block in blocks:
                weights = block.sizes + 1
                places = np.arange(0, len(weights), 1 + weights.sum() // _BYTES_OF_A_SAMPLE)
                count = objective.count_in(encode(block.read(places), shard).lengths)
                total += times * count * weights.sum() / max(1, weights[places].sum())
        log.info(f"{self.name} has about {total:,.0f} examples, by a sample.")
        return max(1, round(total))


class _CorpusCursor(Cursor):
    def __init__(
        self, task: ObjectiveTask, tokens: TokenStream, seeds: Sequence[int], taken: int
    ) -> None:
        self._task, self._tokens, self._seeds, self._taken = task, tokens, seeds, taken

    def take(self, count: int) -> Examples:
        noise = np.random.default_rng([*self._seeds, self._taken])
        self._taken += count
        return self._task.objective.examples(self._tokens, count, noise)

    def state(self) -> IteratorState:
        return {self._task.name: [self._taken, *self._tokens.state()]}
