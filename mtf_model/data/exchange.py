"""All-gathers NumPy arrays among the hosts that share a piece of input work."""

import io
from collections.abc import Iterable, Iterator

import numpy as np

from mtf_model.data.crew import Crew


class Exchange:
    """A process group whose messages are lists of arrays, in NumPy's file format."""

    def __init__(self, crew: Crew, name: str) -> None:
        self._group = crew.new_group(name)
        self.index, self.count = self._group.index, self._group.count
        self.reporting_failure = self._group.reporting_failure

    def all_gather(self, arrays: Iterable[np.ndarray]) -> list[list[np.ndarray]]:
        """Sends this host's arrays to all, and returns every host's, in order."""
        message = io.BytesIO()
        for array in arrays:
            np.save(message, array)
        return [list(_arrays_in(theirs)) for theirs in self._group.all_gather(message.getvalue())]


def narrowed(ids: np.ndarray) -> np.ndarray:
    """Returns token ids in two bytes each, if they fit."""
    fits = ids.min(initial=0) >= 0 and ids.max(initial=0) < 2**16
    return ids.astype(np.uint16) if fits else ids


def _arrays_in(message: bytes) -> Iterator[np.ndarray]:
    file = io.BytesIO(message)
    while file.tell() < len(message):
        yield np.load(file)
