"""Reads one checkpoint: a TensorFlow tensor bundle, `model.ckpt-N.index` and its data files.

TensorFlow's Python interface does not list slices, and its `RestoreV2` downloads too much: in one
call on a simulated bucket it fetched 967 MB for a 325 MB checkpoint that four hosts had written,
and 228 MB for one host's 81 MB. This reader parses the index, and fetches each byte once.

The index is a LevelDB table whose values are the messages of TensorFlow's `tensor_bundle.proto`.
"""

import collections
import concurrent.futures
import contextlib
import dataclasses
import hashlib
import itertools
import math
import numbers
import os
import struct
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple

import google_crc32c
import numpy as np
import psutil
import tensorflow.compat.v1 as tf
from google.protobuf.message import DecodeError
from tensorflow.core.protobuf import tensor_bundle_pb2

from mtf_model import limits
from mtf_model.checkpoint.steps import DamagedCheckpointError as DamagedCheckpointError
from mtf_model.errors import UsageError
from mtf_model.io import path_guards, storage
from mtf_model.models.weights import (
    Box,
    Part,
    Values,
    Weights,
    index_of,
    overlap,
    shape_of,
    whole_box,
)

STEP = "global_step"
# An open file costs a descriptor if it is local, and 64 MiB of read-ahead if it is in a bucket.
_MAX_LOCAL_FILES, _MAX_REMOTE_FILES = 256, 32
_FILES_AT_ONCE = 4
# These describe a LevelDB table.
_FOOTER_BYTES = 48
_MAGIC = struct.pack("<Q", 0xDB4775248B80FB57)
_UINT32 = struct.Struct("<I")
_SNAPPY = 1


class UnreachableCheckpointError(UsageError):
    """A checkpoint that cannot be fetched from its disk or store, and may well be undamaged."""


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """A bundle's contents.

    Attributes:
        verify: Given a host's index and the number of hosts, tests the checksums of that host's
            share of the files.
    """

    prefix: str
    step: int
    weights: Weights
    verify: Callable[[int, int], None]


def read_bundle(prefix: str) -> Checkpoint:
    """Opens a checkpoint. Its tensors are read, and their checksums tested, when asked for."""
    with _reporting_damage(prefix):
        present = [path_guards.to_read(*os.path.split(path)) for path in files_of(prefix)]
        content = storage.read_bytes(f"{prefix}.index")
        index = _parse_index(content)
        reader = _Reader(prefix, index, present)
        step = _as_step(reader.read(STEP)[()]) if STEP in index.tensors else 0
    shapes = {name: tensor.shape for name, tensor in index.tensors.items() if name != STEP}
    # The index holds a checksum of every tensor, so its hash identifies their values.
    identity = hashlib.sha256(content).hexdigest()
    weights = Weights(prefix, shapes, reader.read, identity, reader.read_parts)
    return Checkpoint(prefix, step, weights, reader.verify)


def data_file(prefix: str, number: int, count: int) -> str:
    return f"{prefix}.data-{number:05}-of-{count:05}"


def files_of(prefix: str) -> list[str]:
    """Returns the paths of a bundle's files, the index first."""
    directory, base = os.path.split(prefix)
    starts = (f"{base}.index", f"{base}.data-", f"{base}.meta")
    names = storage.names_in(directory or ".")
    return [os.path.join(directory, n) for start in starts for n in names if n.startswith(start)]


def remove_bundle(prefix: str) -> None:
    """Removes the index first, so that no reader finds a checkpoint that lacks its data."""
    paths = files_of(prefix)
    for some in (paths[:1], paths[1:]):
        storage.for_each(storage.remove, some)


def checksum_of(content: bytes) -> int:
    """Returns a CRC-32C, rotated and offset as bundles, tables and record files store it."""
    crc = int(google_crc32c.value(content))
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


class _Slice(NamedTuple):
    """A slice of a tensor, stored as one run of bytes. Slices sort by file, and then by offset."""

    file: int
    offset: int
    size: int
    checksum: int
    box: Box


@dataclasses.dataclass(frozen=True)
class _Tensor:
    """A tensor. Its `dtype` is None if it holds something other than numbers."""

    dtype: np.dtype | None
    shape: tuple[int, ...]
    slices: list[_Slice]


@dataclasses.dataclass(frozen=True)
class _Index:
    files: int
    tensors: dict[str, _Tensor]


class _Reader:
    """Reads stored slices in the order of their files, from any number of threads."""

    def __init__(self, prefix: str, index: _Index, present: Collection[str]) -> None:
        self._prefix, self._tensors = prefix, index.tensors
        self._cached: dict[_Slice, bytes] = {}
        self._sizes: dict[int, int] = {}
        self._open: dict[int, storage.RandomAccessFile] = {}
        weakref.finalize(self, _close, self._open)
        numbers = sorted({slice_.file for t in index.tensors.values() for slice_ in t.slices})
        self._paths = {number: data_file(prefix, number, index.files) for number in numbers}
        names = set(map(os.path.basename, present))
        for path in self._paths.values():
            if os.path.basename(path) not in names:
                raise FileNotFoundError(f"{path} is missing")
        self._is_local = storage.is_local(prefix)
        self._max_open = _MAX_LOCAL_FILES if self._is_local else _MAX_REMOTE_FILES
        # Local files that are open stay readable even if a running trainer removes them.
        for number in numbers[:_MAX_LOCAL_FILES] if self._is_local else ():
            self._open[number] = self._opened(number)

    def read(self, name: str) -> np.ndarray:
        ((_, value),) = self.read_parts([Part(name, whole_box(self._tensors[name].shape))], False)
        return value

    def read_parts(self, wanted: Collection[Part], is_all: bool = True) -> Values:
        """Reads each slice that the parts overlap, once. `is_all` frees the other cached ones.

        A part that is one whole slice is not copied, and is read-only.
        """
        users: dict[tuple[_Slice, str], list[Part]] = collections.defaultdict(list)
        missing: collections.Counter[Part] = collections.Counter()
        for part in wanted:
            for slice_ in self._tensors[part.name].slices:
                if overlap(slice_.box, part.box) is not None:
                    users[slice_, part.name].append(part)
                    missing[part] += 1
        if is_all:
            self._cached = {p: self._cached[p] for p, _ in users if p in self._cached}
        filling: dict[Part, np.ndarray] = {}
        for slice_, name in _in_reading_order(users, self._max_open):
            stored = self._array(name, slice_)
            for part in users[slice_, name]:
                if part.box == slice_.box:
                    yield part, stored
                    continue
                if part not in filling:
                    filling[part] = np.zeros(shape_of(part.box), stored.dtype)
                common = overlap(slice_.box, part.box) or ()
                filling[part][index_of(common, part.box)] = stored[index_of(common, slice_.box)]
                missing[part] -= 1
                if not missing[part]:
                    yield part, filling.pop(part)

    def verify(self, host: int, hosts: int) -> None:
        """Verifies one host's share of the files, and caches it for `read_parts` if memory allows.

        The files are in the order of the hosts that wrote them, and the shares follow that order.
        So a host that resumes on the same mesh will need exactly the slices that it has cached.
        """
        files = collections.defaultdict(list)
        for slice_, name in sorted((p, n) for n, t in self._tensors.items() for p in t.slices):
            files[slice_.file].append((name, slice_))
        sizes = [sum(slice_.size for _, slice_ in slices) for slices in files.values()]
        mine = [
            (slices, size)
            for slices, size, end in zip(
                files.values(), sizes, itertools.accumulate(sizes), strict=True
            )
            if min(hosts - 1, int(hosts * (end - size / 2) / max(1, sum(sizes)))) == host
        ]
        fits_in_memory = sum(size for _, size in mine) < psutil.virtual_memory().available / 3

        def verify_file(slices: list[tuple[str, _Slice]]) -> None:
            for name, slice_ in slices:
                content = self._content(name, slice_)
                if fits_in_memory:
                    self._cached[slice_] = content

        with concurrent.futures.ThreadPoolExecutor(_FILES_AT_ONCE) as threads:
            list(threads.map(verify_file, [slices for slices, _ in mine]))

    def _array(self, name: str, slice_: _Slice) -> np.ndarray:
        content = self._cached.pop(slice_, None) or self._content(name, slice_)
        return np.frombuffer(content, self._tensors[name].dtype).reshape(shape_of(slice_.box))

    def _content(self, name: str, slice_: _Slice) -> bytes:
        with _reporting_damage(self._prefix):
            if self._tensors[name].dtype is None:
                raise ValueError(f"{name} holds text in place of numbers")
            # The file is out of `_open` while it is read, so no other thread uses it.
            file = self._open.pop(slice_.file, None) or self._opened(slice_.file)
            end, size = slice_.offset + slice_.size, self._sizes[slice_.file]
            try:
                if end > size:
                    raise ValueError(f"{self._paths[slice_.file]} is cut short")
                content = file.read(slice_.offset, slice_.size)
            finally:
                self._put_back(slice_.file, file, is_finished=end >= size and not self._is_local)
            if checksum_of(content) != slice_.checksum:
                raise ValueError(f"{name} does not match its checksum")
            return content

    def _opened(self, number: int) -> storage.RandomAccessFile:
        if number not in self._sizes:
            self._sizes[number] = storage.size_of(self._paths[number])
        return storage.retried(storage.RandomAccessFile)(self._paths[number])

    def _put_back(self, number: int, file: storage.RandomAccessFile, is_finished: bool) -> None:
        if is_finished or self._open.setdefault(number, file) is not file:
            file.close()
        for least_recent in list(self._open)[: -self._max_open]:
            if unused := self._open.pop(least_recent, None):
                unused.close()


def _in_reading_order(
    slices: Collection[tuple[_Slice, str]], max_open: int
) -> Iterator[tuple[_Slice, str]]:
    """Orders the reads to go forward through each file, and to finish each tensor soon.

    A partly read tensor holds memory, so reading moves among files to finish it. That does not
    apply to a tensor that is spread over more files than can stay open.
    """
    queues: dict[int, collections.deque[tuple[_Slice, str]]] = {}
    files: dict[str, list[int]] = collections.defaultdict(list)
    for slice_, name in sorted(slices):
        queues.setdefault(slice_.file, collections.deque()).append((slice_, name))
        files[name].append(slice_.file)
    scattered = {name for name, numbers in files.items() if len(set(numbers)) > max_open // 2}
    begun: dict[str, None] = {}
    while queues:
        file = files[next(iter(begun))][0] if begun else next(iter(queues))
        slice_, name = queues[file].popleft()
        if not queues[file]:
            del queues[file]
        files[name].remove(file)
        if not files[name]:
            begun.pop(name, None)
        elif name not in scattered:
            begun[name] = None
        yield slice_, name


def _close(files: Mapping[int, storage.RandomAccessFile]) -> None:
    for file in files.values():
        file.close()


def _parse_index(content: bytes) -> _Index:
    """Raises a ValueError if the index is damaged."""
    try:
        entries = dict(_entries(content))
        header = tensor_bundle_pb2.BundleHeaderProto.FromString(entries.pop(b""))
        # The keys of slices begin with a zero.
        tensors = {key.decode(): _tensor_of(key, entries) for key in entries if key[0]}
    except (DecodeError, LookupError, OSError, TypeError, struct.error) as error:
        raise ValueError(f"its index is damaged ({type(error).__name__})") from None
    if header.endianness != header.LITTLE:
        raise ValueError("a big-endian machine wrote it")
    if any(not 0 <= p.file < header.num_shards for t in tensors.values() for p in t.slices):
        raise ValueError("its index names a data file that it does not count")
    return _Index(header.num_shards, tensors)


def _tensor_of(key: bytes, entries: dict[bytes, bytes]) -> _Tensor:
    entry = tensor_bundle_pb2.BundleEntryProto.FromString(entries[key])
    shape, kind = tuple(dimension.size for dimension in entry.shape.dim), tf.as_dtype(entry.dtype)
    has_numbers = kind.is_floating or kind.is_integer or kind.is_bool
    dtype = np.dtype(kind.as_numpy_dtype) if has_numbers else None
    slices = [] if entry.slices else [_slice_of(entry, whole_box(shape))]
    for each in entry.slices:
        # A slice that spans a dimension may have no length there, which its key gives as -1.
        extents = [(e.start, e.length if e.HasField("length") else -1) for e in each.extent]
        box = tuple(
            (0, size) if length < 0 else (start, start + length)
            for (start, length), size in zip(extents, shape, strict=True)
        )
        own = tensor_bundle_pb2.BundleEntryProto.FromString(entries[_slice_key(key, extents)])
        slices.append(_slice_of(own, box))
    counts = [math.prod(shape_of(slice_.box)) for slice_ in slices]
    if (
        min(shape, default=0) < 0
        or sum(counts) != math.prod(shape)
        or any(overlap(p.box, whole_box(shape)) != p.box or p.offset < 0 for p in slices)
        or (dtype is not None and [p.size for p in slices] != [n * dtype.itemsize for n in counts])
    ):
        raise ValueError(f"what is stored of {key.decode()} does not fill its shape")
    return _Tensor(dtype, shape, slices)


def _slice_of(entry: Any, box: Box) -> _Slice:
    return _Slice(entry.shard_id, entry.offset, entry.size, entry.crc32c, box)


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
    key, position = b"", 0
    while position < len(block) - _UINT32.size * (restarts + 1):
        (shared, own, length), position = _varints(block, position, 3)
        key, position = key[:shared] + block[position : position + own], position + own + length
        yield key, block[position - length : position]


def _varints(content: bytes, position: int, count: int) -> tuple[list[int], int]:
    """Decodes `count` varints, and returns them with the position after the last."""
    numbers = []
    for _ in range(count):
        number = 0
        for shift in range(0, 70, 7):
            number, position = number | (content[position] & 0x7F) << shift, position + 1
            if content[position - 1] < 0x80:
                break
        numbers.append(number)
    return numbers, position


def _as_step(value: object) -> int:
    if not isinstance(value, numbers.Integral) or not 0 <= int(value) <= limits.STEPS.most:
        raise ValueError(f"its {STEP}, {value!r}, is not a number of steps")
    return int(value)


@contextlib.contextmanager
def _reporting_damage(prefix: str) -> Iterator[None]:
    """Reports a missing file or wrong content as damage, and other errors as a failed fetch."""
    try:
        yield
    except UsageError:
        raise
    except (FileNotFoundError, ValueError) as error:
        raise DamagedCheckpointError(
            f"The checkpoint {prefix} cannot be read: {_first_line(error)}. Copy its files again, "
            "or choose another step."
        ) from None
    except OSError as error:
        raise UnreachableCheckpointError(
            f"The checkpoint {prefix} could not be fetched: {_first_line(error)}. It is left as it "
            "is. Check the connection and the permissions, and run again."
        ) from None


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0].rstrip(".")
