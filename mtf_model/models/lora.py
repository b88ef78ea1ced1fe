"""LoRA (Hu et al., 2021): a frozen matrix W acts as W + scale * A @ B, where A and B are thin."""

import dataclasses
import math
import re
from collections.abc import Sequence
from typing import Any

import mesh_tensorflow as mtf
import tensorflow.compat.v1 as tf

from mtf_model.config.settings import Settings
from mtf_model.layers.initialization import AdapterInitializer

# The adapter of the variable W is the variables W + A, [in, rank], and W + B, [rank, out].
A, B = "/lora_a", "/lora_b"
ALL = "all"


@dataclasses.dataclass(frozen=True)
class Lora:
    """Which weights have adapters, and of what kind. The fields are the `lora_` settings."""

    rank: int
    alpha: float
    targets: tuple[str, ...]
    also_train: str | None = None
    rank_stabilized: bool = False
    dropout: float = 0.0

    @classmethod
    def of(cls, settings: Settings) -> "Lora | None":
        if not settings.lora_rank:
            return None
        return cls(
            settings.lora_rank,
            settings.lora_alpha or 2.0 * settings.lora_rank,
            tuple(settings.lora_targets or [ALL]),
            settings.lora_also_train,
            settings.lora_rank_stabilized,
            settings.lora_dropout,
        )

    @property
    def scale(self) -> float:
        return self.alpha / (math.sqrt(self.rank) if self.rank_stabilized else self.rank)

    def trains_in_full(self, name: str) -> bool:
        return self.also_train is not None and re.search(self.also_train, name) is not None

    def adapts(self, name: str, shape: Sequence[Any]) -> bool:
        is_chosen = any(is_target(target, name) for target in self.targets)
        return is_chosen and is_matrix(name, shape) and not self.trains_in_full(name)

    def initializers(self, inputs: int) -> tuple[Any, Any]:
        """Returns PEFT's initializers for A and B. B is zero, so a new adapter has no effect."""
        bound = inputs**-0.5
        return AdapterInitializer(-bound, bound), tf.zeros_initializer()

    def update(self, x: Any, a: Any, b: Any, output_shape: Any, has_dropout: bool) -> Any:
        """Returns what an adapter adds to the product of `x` and its matrix."""
        inputs, rank = a.shape.dims
        x = mtf.dropout(x, has_dropout, rate=self.dropout, name="lora_dropout")
        thin = mtf.einsum([x, a], x.shape - inputs + rank) * self.scale
        return mtf.einsum([thin, b], output_shape)


def is_target(target: str, name: str) -> bool:
    """Whether a variable's name ends in a target, such as `q`, `wi` or `EncDecAttention/v`."""
    if target == ALL:
        return "/block_" in name
    return re.search(rf"(^|/){re.escape(target)}(_\d)?(/kernel)?$", name) is not None


def is_matrix(name: str, shape: Sequence[Any]) -> bool:
    """Whether a variable is a projection, [in, out], and not a table that is looked up."""
    return len(shape) == 2 and not name.endswith(("embedding", "bias", "scale", A, B))


def short_name(matrix: str) -> str:
    """Returns the shortest target for a matrix, such as `q`."""
    return matrix.removesuffix("/kernel").rpartition("/")[2]


def is_of_an_adapter(name: str) -> bool:
    """Whether a variable is half of an adapter, or an optimizer's state for one."""
    return A in name or B in name
