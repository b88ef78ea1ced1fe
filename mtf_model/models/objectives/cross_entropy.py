"""The default objective: cross-entropy, with label smoothing and z-loss."""

from typing import Any

from mtf_model.models.objectives.microbatch import Microbatch


def cross_entropy(batch: Microbatch) -> Any:
    """Returns the microbatch's share of the model's own loss, which `layers/loss.py` describes."""
    return batch.forward().cross_entropy
