"""Reads a tensor bundle's index, which says where each tensor, or each slice of one, is stored.

TensorFlow's Python interface does not list slices, and its `RestoreV2` downloads too much: in one
call on a simulated bucket it fetched 967 MB for a 325 MB checkpoint that four hosts had written,
and 228 MB for one host's 81 MB. With the index, `bundle.py` fetches each byte once.

The index is a LevelDB table whose values are the messages of TensorFlow's `tensor_bundle.proto`.
"""

import dataclasses
import math
import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import tensorflow.compat.v1 as tf
from google.protobuf.message import DecodeError
from tensorflow.core.protobuf import tensor_bundle_pb2

from mtf_model.graph.parts import Box, overlap, shape_of, whole_box
from mtf_model.system.checksums import checksum_of

_FOOTER_BYTES = 48
_MAGIC = struct.pack("<Q", 0xDB4775248B80FB57)
_UINT32 = struct.Struct("<I")
_SNAPPY = 1


class Piece(NamedTuple):
    """A box of a tensor, stored as one run of bytes. Pieces sort in the order of their files."""

    file: int
    offset: int
    size: int
    checksum: int
    box: Box


@dataclasses.dataclass(frozen=True)
class Stored:
    """A tensor. Its `dtype` is None if it holds something other than numbers."""

    dtype: np.dtype | None
    shape: tuple[int, ...]
    pieces: list[Piece]


@dataclasses.dataclass(frozen=True)
class Index:
    files: int
    tensors: dict[str, Stored]


def parse_index(content: bytes) -> Index:
    """Raises a ValueError if the index is damaged."""
    try:
        entries = dict(_entries(content))
        header = tensor_bundle_pb2.BundleHeaderProto.FromString(entries.pop(b""))
        # The keys of slices begin with a zero.
        tensors = {key.decode(): _stored(key, entries) for key in entries if key[0]}
    except (DecodeError, LookupError, OSError, TypeError, struct.error) as error:
        raise ValueError(f"its index is damaged ({type(error).__name__})") from None
    if header.endianness != header.LITTLE:
        raise ValueError("a big-endian machine wrote it")
    if any(not 0 <= p.file < header.num_shards for t in tensors.values() for p in t.pieces):
        raise ValueError("its index names a data file that it does not count")
    return Index(header.num_shards, tensors)


def _stored(key: bytes, entries: dict[bytes, bytes]) -> Stored:
    entry = tensor_bundle_pb2.BundleEntryProto.FromString(entries[key])
    shape, kind = tuple(dimension.size for dimension in entry.shape.dim), tf.as_dtype(entry.dtype)
    has_numbers = kind.is_floating or kind.is_integer or kind.is_bool
    dtype = np.dtype(kind.as_numpy_dtype) if has_numbers else None
    pieces = [] if entry.slices else [_piece(entry, whole_box(shape))]
    for each in entry.slices:
        # A slice that spans a dimension may have no length there, which its key gives as -1.
        extents = [(e.start, e.length if e.HasField("length") else -1) for e in each.extent]
        box = tuple(
            (0, size) if length < 0 else (start, start + length)
            for (start, length), size in zip(extents, shape, strict=True)
        )
        own = tensor_bundle_pb2.BundleEntryProto.FromString(entries[_slice_key(key, extents)])
        pieces.append(_piece(own, box))
    counts = [math.prod(shape_of(piece.box)) for piece in pieces]
    if (
        min(shape, default=0) < 0
        or sum(counts) != math.prod(shape)
        or any(overlap(p.box, whole_box(shape)) != p.box or p.offset < 0 for p in pieces)
        or (dtype is not None and [p.size for p in pieces] != [n * dtype.itemsize for n in counts])
    ):
        raise ValueError(f"what is stored of {key.decode()} does not fill its shape")
    return Stored(dtype, shape, pieces)


def _piece(entry: Any, box: Box) -> Piece:
    return Piece(entry.shard_id, entry.offset, entry.size, entry.crc32c, box)


def _slice_key(name: bytes, extents: list[tuple[int, int]]) -> bytes:
    """Returns 0, the name, the rank and each start and length, in TensorFlow's `OrderedCode`."""
    numbers = b"".join(_signed(number) for extent in extents for number in extent)
    return b"\0" + name + b"\0\1" + bytes([1, len(extents)]) + numbers


def _signed(number: int) -> bytes:
    """Returns a number in two's complement, with a leading bit flipped for each of its bytes."""
    count = max(number, ~number).bit_length() // 7 + 1
    flipped = (2**count - 1) << (7 * count)
    return int((number % 256**count) ^ flipped).to_bytes(count)


def _entries(table: bytes) -> Iterator[tuple[bytes, bytes]]:
    footer = table[-_FOOTER_BYTES:]
    if len(footer) < _FOOTER_BYTES or not footer.endswith(_MAGIC):
        raise ValueError("its index is cut short, or is not an index")
    (*_, offset, size), _ = _varints(footer, 0, 4)
    for _, handle in _block(table, offset, size):
        yield from _block(table, *_varints(handle, 0, 2)[0])


def _block(table: bytes, offset: int, size: int) -> Iterator[tuple[bytes, bytes]]:
    """Yields a block's entries. Each key shares a number of its first bytes with the last."""
    block, compression = table[offset : offset + size], table[offset + size]
    if (
        checksum_of(block + bytes([compression]))
        != _UINT32.unpack_from(table, offset + size + 1)[0]
    ):
        raise ValueError("its index does not match its checksum")
    if compression == _SNAPPY:
        import pyarrow

        (length,), _ = _varints(block, 0, 1)
        block = pyarrow.decompress(block, length, "snappy", asbytes=True)
    (restarts,) = _UINT32.unpack(block[-_UINT32.size :])
    key, place = b"", 0
    while place < len(block) - _UINT32.size * (restarts + 1):
        (shared, own, length), place = _varints(block, place, 3)
        key, place = key[:shared] + block[place : place + own], place + own + length
        yield key, block[place - length : place]


def _varints(content: bytes, place: int, count: int) -> tuple[list[int], int]:
    """Returns so many numbers, of seven bits to a byte, and the place after them."""
    numbers = []
    for _ in range(count):
        number = 0
        for shift in range(0, 70, 7):
            number, place = number | (content[place] & 0x7F) << shift, place + 1
            if content[place - 1] < 0x80:
                break
        numbers.append(number)
    return numbers, place
