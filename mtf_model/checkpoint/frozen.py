"""`frozen.ckpt`: the weights that a run never changes, and that its checkpoints leave out."""

import dataclasses
import os

from mtf_model.checkpoint import bundle, shards
from mtf_model.errors import UsageError
from mtf_model.graph import adapters
from mtf_model.graph.weights import Weights
from mtf_model.system import storage

NAME = "frozen.ckpt"


def read_frozen(directory: str) -> Weights | None:
    prefix = os.path.join(directory, NAME)
    try:
        return bundle.read_bundle(prefix).weights if storage.exists(f"{prefix}.index") else None
    except bundle.DamagedCheckpointError as error:
        # Every step needs these, so a run must not set checkpoints aside to try an earlier one.
        raise UsageError(str(error).replace(", or choose another step", "")) from None


def write_frozen(directory: str, weights: Weights | None, dtype: str) -> None:
    """With no weights, this removes any that a run left before its first checkpoint."""
    prefix = os.path.join(directory, NAME)
    if weights is None:
        bundle.remove_bundle(prefix)
    else:
        storage.make_directory(directory)
        shards.write_bundle(prefix, weights, 0, dtype)


def read_with_frozen(prefix: str) -> bundle.Checkpoint:
    """Opens a checkpoint. If it has adapters and not their base, that comes from beside it."""
    checkpoint = bundle.read_bundle(prefix)
    own, directory = checkpoint.weights, os.path.dirname(prefix)
    if all(matrix in own.shapes for matrix in adapters.adapted_in(own)):
        return checkpoint
    if (frozen := read_frozen(directory)) is None:
        raise UsageError(
            f"{prefix} holds LoRA adapters, and their base model, {os.path.join(directory, NAME)}"
            ".index with its data files, is missing. Copy the whole directory."
        )
    return dataclasses.replace(checkpoint, weights=adapters.laid_over(own, frozen))
