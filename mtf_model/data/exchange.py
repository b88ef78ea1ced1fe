"""Sends arrays among the hosts that share a job, or the reason why one of them has failed at it."""

import contextlib
import io
from collections.abc import Iterable, Iterator

import numpy as np

from mtf_model.data.crew import Crew
from mtf_model.errors import UsageError

_FAILED = b"failed: "


class Exchange:
    """One of a crew's channels, whose messages are arrays in NumPy's file format."""

    def __init__(self, crew: Crew, name: str) -> None:
        self.index, self.count = crew.index, crew.count
        self._crew, self._channel = crew, crew.channel(name)
        self._is_broken = False

    def all_gather(self, arrays: Iterable[np.ndarray]) -> list[list[np.ndarray]]:
        """Sends this host's arrays to all, and returns every host's, in order."""
        message = io.BytesIO()
        for array in arrays:
            np.save(message, array)
        try:
            return [[*_arrays_in(*each)] for each in enumerate(self._channel(message.getvalue()))]
        except Exception:
            self._is_broken = True
            raise

    @contextlib.contextmanager
    def reporting_failure(self) -> Iterator[None]:
        """Sends an error in place of this host's next message, for which the others are waiting."""
        try:
            yield
        except Exception as error:
            self._crew.check()
            if not self._is_broken:
                self._channel(_FAILED + str(error).encode(errors="replace"))
            raise


def narrowed(ids: np.ndarray) -> np.ndarray:
    """Returns token ids in two bytes each, if they fit."""
    fits = ids.min(initial=0) >= 0 and ids.max(initial=0) < 2**16
    return ids.astype(np.uint16) if fits else ids


def _arrays_in(host: int, message: bytes) -> Iterator[np.ndarray]:
    if message.startswith(_FAILED):
        raise UsageError(f"On host {host}: {message.removeprefix(_FAILED).decode()}")
    file = io.BytesIO(message)
    while file.tell() < len(message):
        yield np.load(file)
