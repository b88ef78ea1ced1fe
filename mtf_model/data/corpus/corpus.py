"""A corpus's shards, and the parts of them that each lane of a run reads.

In each epoch the shards are shuffled and laid end to end, and their bytes are cut into a span for
each lane. So nothing need be known of a shard but its size, until its turn comes.
"""

import functools
import hashlib
import os
from collections.abc import Iterator
from typing import Any

import numpy as np

from mtf_model import limits
from mtf_model.data.corpus.blocks import Block, Documents, Ids, Part
from mtf_model.data.corpus.shards import Shard
from mtf_model.data.files.examples import describe, is_in_memory, list_files
from mtf_model.data.files.read_options import ReadOptions
from mtf_model.errors import UsageError
from mtf_model.io import cache, storage

_LEAST_BYTES_IN_A_LANE = 2**16
# A compressed shard is read whole by each lane that has a part of it.
_MOST_LANES_IN_A_STREAM = 8


class Corpus:
    """Lists the shards, and reads the first documents, so that a mistake is reported at once.

    Attributes:
        size: The bytes of all the shards, as they are stored.
        first: A few of the first documents.
    """

    def __init__(self, data: Any, options: ReadOptions) -> None:
        self.name = describe(data)
        parts = [data] if is_in_memory(data) else list_files(data)
        if any(not isinstance(part, str) for part in parts) and not is_in_memory(data):
            raise UsageError(f"{self.name} are parallel files, and a corpus has plain text.")
        limits.SHARDS.check_total(f"The number of files in {self.name}", len(parts))
        sizes = [None] if is_in_memory(data) else storage.for_each(_size_of, parts)  # type: ignore[arg-type]
        self.shards = [Shard(*each, options) for each in zip(parts, sizes, strict=True)]
        self._sizes = np.array([1 if size is None else size for size in sizes], np.int64)
        self.size = int(self._sizes.sum())
        found = (each for each in self.documents(most=64) if len(each) and len(each[-1]))
        if not (first := next(found, None)):
            raise UsageError(f"{self.name} holds no examples. Give it at least one row.")
        self.first: Documents = first

    @property
    def paths(self) -> list[str]:
        return [shard.data for shard in self.shards if isinstance(shard.data, str)]

    @functools.cached_property
    def digest(self) -> str:
        """Identifies it for resuming. One of several shards can be mended without changing this."""
        (shard, *others), digest = self.shards, hashlib.sha256()
        if others:
            start = self.first.ids.tolist() if isinstance(self.first, Ids) else self.first
            digest.update(repr([*map(os.path.basename, self.paths), start]).encode())
        elif shard.size is None:
            for documents in self.documents():
                digest.update(repr(documents).encode())
        else:
            digest.update(cache.sample_digest(shard.data).encode())
        digest.update(repr(shard.given).encode())
        return digest.hexdigest()[:16]

    @property
    def digest_of_sizes(self) -> str:
        return hashlib.sha256(self._sizes.tobytes()).hexdigest()[:16]

    @functools.cached_property
    def most_lanes(self) -> int:
        shard, most = self.shards[int(self._sizes.argmax())], self.size // _LEAST_BYTES_IN_A_LANE
        if most > 1 and not shard.is_seekable:
            most = min(
                most, len(self.shards) * (1 if shard.is_a_table else _MOST_LANES_IN_A_STREAM)
            )
        return max(1, most)

    def span(self, index: int, count: int, order: np.ndarray) -> Iterator[tuple[int, Shard, Part]]:
        """Yields the parts in one of `count` equal spans, with their shards' places in `order`."""
        ends = np.cumsum(self._sizes[order])
        low, high = (self.size * number / count for number in (index, index + 1))
        for place in range(int(np.searchsorted(ends, low, "right")), len(order)):
            size = int(self._sizes[order[place]])
            if (begin := int(ends[place]) - size) >= high:
                return
            if size:
                part = Part(max(0.0, (low - begin) / size), min(1.0, (high - begin) / size))
                yield place, self.shards[order[place]], part

    def documents(self, most: int | None = None) -> Iterator[Documents]:
        """Yields all the documents in order, a block's at a time, or `most` at a time."""
        for block in (block for shard in self.shards for block in shard.blocks(Part())):
            places = np.arange(len(block.sizes))
            for first in range(0, len(places), most or len(places) or 1):
                yield block.read(places[first : most and first + most])

    def sample(self, count: int) -> Iterator[tuple[float, Shard, list[Block]]]:
        """Yields blocks from `count` places, and how many times as much each place stands for."""
        for index in range(count):
            _, shard, part = next(self.span(index, count, np.arange(len(self.shards))))
            blocks, share = [], 1.0
            for block in shard.blocks(Part(part.low if shard.is_seekable else 0.0)):
                blocks.append(block)
                if block.share:
                    share = block.share
                    break
            yield self.size / count / (share * (shard.size or 1)), shard, blocks


def _size_of(path: str) -> int | None:
    is_a_pipe = path == "-" or (storage.is_local(path) and not os.path.isfile(path))
    return None if is_a_pipe else storage.size_of(path)
