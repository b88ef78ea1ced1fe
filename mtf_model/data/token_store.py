"""A split's token ids in one file, from which any example can be read without holding the rest.

The file has, in order: every example's inputs and targets, end to end; the place at which each of
those sequences starts, as int64, and the place after the last; a JSON footer; and the footer's
length.
"""

import json
import os
import struct
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import IO, Any

import numpy as np

from mtf_model.io.storage import temporary_copy
from mtf_model.tokenizers.tokenizing import Tokens

_NUMBER = struct.Struct("<I")
_PLACES = np.dtype("<i8")
_THREE_PLACES = struct.Struct("<3q")
_BLOCK_BYTES = 2**20
_PURPOSE = "the training data's tokens"


class TokenStore:
    """Reads a file that `write_tokens` made, from any number of threads, and closes it at the end.

    The store starts at the file's current position, which in a cache entry is after the checksum.

    Attributes:
        facts: What the writer noted about the examples.
    """

    def __init__(self, file: IO[bytes]) -> None:
        self.file, self._start = file, file.tell()
        weakref.finalize(self, file.close)
        end = os.fstat(file.fileno()).st_size - self._start - _NUMBER.size
        (length,) = _NUMBER.unpack(self._read(end, _NUMBER.size))
        footer = json.loads(self._read(end - length, length))
        self.facts: Mapping[str, Any] = footer["facts"]
        self._dtype = np.dtype(footer["dtype"])
        self._examples, self._longest = int(footer["examples"]), int(footer["longest"])
        self._places_start = end - length - (2 * self._examples + 1) * _PLACES.itemsize

    def __len__(self) -> int:
        return self._examples

    def __getitem__(self, index: int) -> Tokens:
        start, middle, end = _THREE_PLACES.unpack(self._places(index, 1))
        width = self._dtype.itemsize
        ids = np.frombuffer(self._read(start * width, (end - start) * width), self._dtype)
        inputs, targets = ids[: middle - start].astype(np.int32), ids[middle - start :]
        tokens = {"inputs": inputs} if len(inputs) else {}
        return {**tokens, "targets": targets.astype(np.int32)}

    def size_blocks(self) -> Iterator[np.ndarray]:
        """Yields the lengths of inputs, which are 0 for plain text, and targets: [examples, 2]."""
        most = _BLOCK_BYTES // (2 * _PLACES.itemsize)
        for first in range(0, len(self), most):
            places = np.frombuffer(self._places(first, min(most, len(self) - first)), _PLACES)
            yield np.diff(places).reshape(-1, 2)

    def sizes(self) -> np.ndarray:
        """Returns all of `size_blocks` in one array, of the smallest type that holds them."""
        sizes, first = np.empty((len(self), 2), np.min_scalar_type(self._longest)), 0
        for block in self.size_blocks():
            sizes[first : first + len(block)] = block
            first += len(block)
        return sizes

    def _places(self, first: int, examples: int) -> bytes:
        start = self._places_start + 2 * first * _PLACES.itemsize
        return self._read(start, (2 * examples + 1) * _PLACES.itemsize)

    def _read(self, start: int, length: int) -> bytes:
        # Unlike a memory map's pages, what is read this way does not add to the process's size.
        return os.pread(self.file.fileno(), length, self._start + start)


def write_tokens(
    blocks: Iterable[tuple[np.ndarray, np.ndarray]],
    vocab_size: int,
    facts: Callable[[], Mapping[str, Any]],
) -> TokenStore:
    """Writes a temporary store.

    Args:
        blocks: Examples' ids end to end, and their sizes as `TokenStore.size_blocks` gives them.
        facts: Called after the last block, for what to keep beside the ids.
    """
    dtype = np.dtype("<u2" if vocab_size <= 2**16 else "<i4")

    def parts(places: IO[bytes]) -> Iterator[bytes]:
        tokens = examples = longest = 0
        for ids, sizes in blocks:
            yield ids.astype(dtype).tobytes()
            places.write((tokens + np.cumsum(sizes)).astype(_PLACES).tobytes())
            tokens, examples = tokens + len(ids), examples + len(sizes)
            longest = max(longest, int(sizes.max()))
        places.seek(0)
        yield from iter(lambda: places.read(_BLOCK_BYTES), b"")
        noted = {"dtype": dtype.str, "examples": examples, "longest": longest, "facts": facts()}
        footer = json.dumps(noted).encode()
        yield footer + _NUMBER.pack(len(footer))

    with temporary_copy([bytes(_PLACES.itemsize)], _PURPOSE) as places:
        file = temporary_copy(parts(places), _PURPOSE)
    file.seek(0)
    return TokenStore(file)
