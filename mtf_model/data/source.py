"""What training asks of a task's or a mixture's examples, and cursors over runs of them.

Every host plans a batch from the sizes, and then reads only the examples of its own rows.
"""

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from mtf_model.data.packing import FeatureConverter
from mtf_model.data.prefetch import InputWorkers
from mtf_model.tokenizers.tokenizing import Tokens

# For each task that needs them, the numbers from which it finds a place without reading up to it.
Landmarks = Mapping[str, Sequence[int]]

_EXAMPLES_AT_A_TIME = 256


@dataclasses.dataclass(frozen=True)
class Examples:
    """Consecutive examples.

    Attributes:
        read: Returns one by its place in the run.
        sizes: As `FeatureConverter.shaped_sizes` takes them, or None if only the tokens can tell.
    """

    count: int
    read: Callable[[int], Tokens]
    sizes: np.ndarray | None = None


def listed(examples: Sequence[Tokens]) -> Examples:
    return Examples(len(examples), examples.__getitem__)


def interleaved(runs: Mapping[int, Examples], choices: np.ndarray) -> Examples:
    """Returns the run whose every example is the next of the run that `choices` names for it."""
    places = np.empty(len(choices), np.int64)
    sizes = np.empty((len(choices), 2), np.int64)
    for number, run in runs.items():
        is_chosen = choices == number
        places[is_chosen] = np.arange(run.count)
        if run.sizes is not None:
            sizes[is_chosen] = run.sizes
    are_sized = all(run.sizes is not None for run in runs.values())
    return Examples(
        len(choices),
        lambda place: runs[int(choices[place])].read(int(places[place])),
        sizes if are_sized else None,
    )


def joined(runs: Sequence[Examples]) -> Examples:
    if len(runs) == 1:
        return runs[0]
    choices = np.repeat(np.arange(len(runs)), [run.count for run in runs])
    return interleaved(dict(enumerate(runs)), choices)


class Cursor:
    """A place in a source's examples."""

    def take(self, count: int) -> Examples:
        """Returns the next examples, which are fewer only at the end."""
        raise NotImplementedError

    def landmarks(self) -> Landmarks:
        """Returns what a new cursor needs, besides the count of examples, to start here at once."""
        return {}

    def __iter__(self) -> Iterator[Tokens]:
        while (run := self.take(_EXAMPLES_AT_A_TIME)).count:
            yield from map(run.read, range(run.count))


class IteratorCursor(Cursor):
    def __init__(self, examples: Iterator[Tokens]) -> None:
        self._examples = examples

    def take(self, count: int) -> Examples:
        return listed(list(itertools.islice(self._examples, count)))


class EndlessCursor(Cursor):
    """Goes through one cursor after another."""

    def __init__(self, cursors: Iterator[Cursor]) -> None:
        self._cursors, self._current = cursors, next(cursors)

    def take(self, count: int) -> Examples:
        runs = [self._current.take(count)]
        while count := count - runs[-1].count:
            self._current = next(self._cursors)
            runs.append(self._current.take(count))
        return joined(runs)

    def landmarks(self) -> Landmarks:
        return self._current.landmarks()


class Source:
    """Examples, epoch by epoch, in an order that the seed alone decides.

    A subclass defines `epoch` or `cursor`, and has the other from that.

    Attributes:
        name: For messages.
        identity: Equal for sources that give the same examples in the same order.
        contents: The start of `identity`, which does not depend on the order.
        text_digest: Tells apart the texts of pre-training tasks that share an `identity`. Older
            checkpoints do not have it.
        size: The examples in an epoch, if the source keeps epochs apart.
        has_inputs: Whether any example is known to have inputs.
    """

    name: str
    identity: str
    contents: str
    text_digest: str = ""
    size: int | None = None
    has_inputs: bool

    def epoch(self, number: int, skip: int = 0) -> Iterator[Tokens]:
        """Yields an epoch's examples after the first `skip`. With no `size`, epoch 0 never ends."""
        return iter(self.cursor(number, skip, None if skip else {}, InputWorkers()))

    def cursor(
        self, epoch: int, skip: int, landmarks: Landmarks | None, workers: InputWorkers
    ) -> Cursor:
        """Returns the place after the first `skip` examples of an epoch.

        Args:
            epoch: As for the method of that name.
            skip: The same.
            landmarks: What a cursor gave at that place, or {} at the start. With None, a seqio task
                is read in one pipeline from its start, as release 0.1.0 read it.
            crew: Shares the work.
        """
        return IteratorCursor(self.epoch(epoch, skip))

    def survey(self, converter: FeatureConverter) -> bool:
        """Warns of what is cut or unknown, and returns whether it has looked at every example."""
        raise NotImplementedError

    def count(self) -> int:
        """Returns the examples in one pass. A source with no `size` has to read them."""
        assert self.size
        return self.size

    def endless(
        self, skip: int, landmarks: Landmarks | None = None, workers: InputWorkers | None = None
    ) -> Cursor:
        """Returns the place after the first `skip` examples of one epoch after another."""
        first, within = divmod(skip, self.size) if self.size else (0, skip)
        return EndlessCursor(
            self.cursor(
                number, within if number == first else 0, landmarks, workers or InputWorkers()
            )
            for number in itertools.count(first)
        )


class StoredSource(Source):
    """A source whose examples are all tokenized already, so that their lengths are known."""

    size: int
