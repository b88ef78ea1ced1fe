"""One checkpoint: a TensorFlow tensor bundle, `model.ckpt-N.index` and its data files."""

import contextlib
import dataclasses
import hashlib
import math
import numbers
import os
from collections.abc import Iterator, Mapping

import numpy as np
import tensorflow.compat.v1 as tf

from mtf_model.compat.eager import eagerly
from mtf_model.errors import UsageError
from mtf_model.graph.weights import Weights
from mtf_model.plan import limits
from mtf_model.system import confinement, storage

STEP = "global_step"
# A data file holds about this much, which bounds the extra memory that writing needs.
_SHARD_BYTES = 2**28
_SMALL = 4096


class DamagedCheckpointError(UsageError):
    """A checkpoint whose files are missing, cut short or changed."""


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    prefix: str
    step: int
    weights: Weights


def read_bundle(prefix: str) -> Checkpoint:
    """Opens a checkpoint. Its tensors are read, and their checksums tested, when asked for."""
    for path in files_of(prefix):
        confinement.to_read(*os.path.split(path))
    with _reporting_damage(prefix):
        index = storage.read_bytes(f"{prefix}.index")
        reader = tf.train.NewCheckpointReader(prefix)
        shapes = {n: tuple(shape) for n, shape in reader.get_variable_to_shape_map().items()}
        dtypes = reader.get_variable_to_dtype_map()
        step = 0 if shapes.pop(STEP, None) is None else _as_step(reader.get_tensor(STEP))
        # Reading the small tensors opens the data files. They then stay readable even if a running
        # trainer removes this checkpoint.
        for name in (name for name, shape in shapes.items() if math.prod(shape) <= _SMALL):
            reader.get_tensor(name)

    def read(name: str) -> np.ndarray:
        with _reporting_damage(prefix):
            if dtypes[name] == tf.string:
                raise ValueError(f"{name} holds text in place of numbers")
            return np.asarray(reader.get_tensor(name))

    # The index holds a checksum of every tensor, so it stands for their values.
    identity = hashlib.sha256(index).hexdigest()
    return Checkpoint(prefix, step, Weights(prefix, dict(sorted(shapes.items())), read, identity))


def _as_step(value: object) -> int:
    if not isinstance(value, numbers.Integral) or not 0 <= int(value) <= limits.STEPS.most:
        raise ValueError(f"its {STEP}, {value!r}, is not a number of steps")
    return int(value)


def write_bundle(prefix: str, weights: Weights, step: int, dtype: str) -> None:
    """Writes a checkpoint. The index comes last, so a crash leaves it either whole or absent."""
    groups = list(groups_of(weights.shapes, _SHARD_BYTES))
    directory, base = os.path.split(prefix)
    parts = [
        os.path.join(directory, f"{base}.{number}{storage.TEMPORARY_SUFFIX}")
        for number in range(len(groups))
    ]
    stored = tf.as_dtype(dtype).as_numpy_dtype
    try:
        with storage.gfile(), eagerly(), tf.device("/cpu:0"):
            for part, names in zip(parts, groups, strict=True):
                tensors = {name: weights.read(name) for name in names}
                for name, tensor in tensors.items():
                    if tf.as_dtype(tensor.dtype).is_floating:
                        tensors[name] = tensor.astype(stored, copy=False)
                if part == parts[0]:
                    tensors[STEP] = np.array(step, np.int64)
                tf.raw_ops.SaveV2(
                    prefix=part,
                    tensor_names=list(tensors),
                    shape_and_slices=[""] * len(tensors),
                    tensors=[tf.constant(tensor) for tensor in tensors.values()],
                )
                storage.flush_to_disk(f"{part}.data-00000-of-00001")
            merged = f"{prefix}{storage.TEMPORARY_SUFFIX}"
            tf.raw_ops.MergeV2Checkpoints(
                checkpoint_prefixes=parts, destination_prefix=merged, delete_old_dirs=False
            )
        storage.flush_to_disk(f"{merged}.index")
        remove_bundle(prefix)
        for suffix in [*(f".data-{n:05}-of-{len(parts):05}" for n in range(len(parts))), ".index"]:
            storage.rename(merged + suffix, prefix + suffix)
    finally:
        for name in storage.names_in(directory):
            if name.startswith(f"{base}.") and storage.TEMPORARY_SUFFIX in name:
                storage.remove(os.path.join(directory, name))


def files_of(prefix: str) -> list[str]:
    """Returns the paths of a bundle's files, the index first."""
    directory, base = os.path.split(prefix)
    starts = (f"{base}.index", f"{base}.data-", f"{base}.meta")
    names = storage.names_in(directory or ".")
    return [os.path.join(directory, n) for start in starts for n in names if n.startswith(start)]


def remove_bundle(prefix: str) -> None:
    for path in files_of(prefix):
        storage.remove(path)


def groups_of(shapes: Mapping[str, tuple[int, ...]], limit: int) -> Iterator[list[str]]:
    """Yields the names in order, in groups of about `limit` bytes as float32."""
    group: list[str] = []
    size = 0
    for name, shape in shapes.items():
        if group and size + 4 * math.prod(shape) > limit:
            yield group
            group, size = [], 0
        group.append(name)
        size += 4 * math.prod(shape)
    yield group


@contextlib.contextmanager
def _reporting_damage(prefix: str) -> Iterator[None]:
    try:
        yield
    except (tf.errors.OpError, OSError, RuntimeError, IndexError, ValueError) as error:
        cause = str(getattr(error, "message", error)).splitlines()[0]
        raise DamagedCheckpointError(
            f"The checkpoint {prefix} cannot be read: {cause}. Copy its files again, or choose "
            "another step."
        ) from None
