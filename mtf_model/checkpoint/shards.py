"""Writes a checkpoint as shards, which are small bundles that any host may write, and joins them.

TensorFlow writes every byte. A tensor that is saved in slices still reads back whole, under its
usual name, in TensorFlow's reader and so in the original t5.
"""

import contextlib
import os
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np
import tensorflow.compat.v1 as tf

from mtf_model.checkpoint.bundle import STEP, data_file, remove_bundle
from mtf_model.compat.graph_mode import eagerly
from mtf_model.io import storage
from mtf_model.models.weights import Part, Weights, whole_box

# A data file holds about this much, which bounds the extra memory that writing needs.
_SHARD_BYTES = 2**27

Group = Iterable[tuple[Part, np.ndarray]]
Shapes = Mapping[str, tuple[int, ...]]


def write_bundle(prefix: str, weights: Weights, step: int, dtype: str) -> None:
    """Writes a checkpoint from one host, and reads each tensor only when its turn comes."""
    try:
        join_shards(prefix, write_shards(prefix, [whole(weights)], weights.shapes, dtype, step))
    except BaseException:
        remove_unfinished(prefix)
        raise


def whole(weights: Weights) -> Group:
    return ((Part(name, whole_box(value.shape)), value) for name, value in weights.each())


def write_shards(
    prefix: str, groups: Sequence[Group], shapes: Shapes, dtype: str, step: int | None
) -> list[str]:
    """Writes parts of tensors, and returns the names of the shards. One host gives the `step`.

    No file mixes groups, so a host that reads one group back need download no other.
    """
    names: list[str] = []
    stored = tf.as_dtype(dtype).as_numpy_dtype
    *others, last = groups or [()]
    with_step = _followed_by(last, step)
    for shard in (shard for group in (*others, with_step) for shard in _shards_of(group)):
        names.append(
            f"{os.path.basename(prefix)}.{uuid.uuid4().hex[:12]}{storage.TEMPORARY_SUFFIX}"
        )
        _write_shard(os.path.join(os.path.dirname(prefix), names[-1]), shard, shapes, stored)
        shard.clear()
    return names


def join_shards(prefix: str, names: Sequence[str]) -> None:
    """Makes one bundle of shards. Its index comes last, so a crash leaves it whole or absent."""
    merged = f"{prefix}.{uuid.uuid4().hex[:12]}{storage.TEMPORARY_SUFFIX}"
    shards = [os.path.join(os.path.dirname(prefix), name) for name in names]
    _merge(shards, merged)
    storage.flush_to_disk(f"{merged}.index")
    remove_bundle(prefix)
    for number in range(len(names)):
        storage.rename(*(data_file(each, number, len(names)) for each in (merged, prefix)))
    storage.rename(f"{merged}.index", f"{prefix}.index")
    remove_unfinished(prefix)


def _merge(shards: Sequence[str], merged: str) -> None:
    """Calls `MergeV2Checkpoints`, which moves the data files, in a way that is safe to retry."""
    has_tried = False

    @storage.retried
    def attempt() -> None:
        nonlocal has_tried
        for number, shard in enumerate(shards if has_tried else ()):
            if not storage.exists(original := data_file(shard, 0, 1)):
                storage.rename(data_file(merged, number, len(shards)), original)
        has_tried = True
        try:
            with storage.gfile(), eagerly(), tf.device("/cpu:0"):
                tf.raw_ops.MergeV2Checkpoints(
                    checkpoint_prefixes=shards, destination_prefix=merged, delete_old_dirs=False
                )
        except OSError as error:
            if storage.is_local(merged):
                raise
            # The operation reports some of a store's transient errors as missing or corrupt files.
            raise storage.UnavailableError(str(error)) from error

    attempt()


def remove_unfinished(prefix: str) -> None:
    """Removes the shards of a save that no host is still making, or leaves them to the next run."""
    directory, base = os.path.split(prefix)
    with contextlib.suppress(OSError):
        for name in storage.names_in(directory):
            if name.startswith(f"{base}.") and storage.TEMPORARY_SUFFIX in name:
                storage.remove(os.path.join(directory, name))


def _followed_by(group: Group, step: int | None) -> Group:
    """Adds the step after the tensors. At a file's end, reading it alone causes no read-ahead."""
    yield from group
    if step is not None:
        yield Part(STEP, ()), np.array(step, np.int64)


def _shards_of(group: Group) -> Iterator[dict[Part, np.ndarray]]:
    shard: dict[Part, np.ndarray] = {}
    size = 0
    for part, value in group:
        if shard and size + value.nbytes > _SHARD_BYTES and part.name != STEP:
            yield shard
            shard, size = {}, 0
        shard[part] = value
        size += value.nbytes
    if shard:
        yield shard


@storage.retried
def _write_shard(
    prefix: str, shard: Mapping[Part, np.ndarray], shapes: Shapes, stored: np.dtype
) -> None:
    def tensor(value: np.ndarray) -> tf.Tensor:
        is_floating = tf.as_dtype(value.dtype).is_floating
        return tf.constant(value.astype(stored, copy=False) if is_floating else value)

    with storage.gfile(), eagerly(), tf.device("/cpu:0"):
        tf.raw_ops.SaveV2(
            prefix=prefix,
            tensor_names=[part.name for part in shard],
            shape_and_slices=[_slice_of(part, shapes.get(part.name, ())) for part in shard],
            tensors=[tensor(value) for value in shard.values()],
        )
    storage.flush_to_disk(data_file(prefix, 0, 1))


def _slice_of(part: Part, shape: tuple[int, ...]) -> str:
    """Formats a part as `SaveV2` takes it: "8 6 0,8:3,3" is the right half of an 8 by 6 tensor."""
    if part.box == whole_box(shape):
        return ""
    extents = ":".join(f"{start},{stop - start}" for start, stop in part.box)
    return f"{' '.join(map(str, shape))} {extents}"
