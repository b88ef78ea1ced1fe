"""Runs of examples whose sizes are known before their tokens are read, and cursors that give them.

Every host plans a batch from the sizes, and then reads only the examples of its own rows.
"""

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from mtf_model.vocabulary.tokenizing import Tokens

# For each task that needs them, the numbers from which it finds a place without reading up to it.
Landmarks = Mapping[str, Sequence[int]]

_EXAMPLES_AT_A_TIME = 256


@dataclasses.dataclass(frozen=True)
class Examples:
    """Consecutive examples.

    Attributes:
        read: Returns one by its place in the run.
        sizes: As `Shaper.shaped_sizes` takes them, or None if only the tokens can tell.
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
