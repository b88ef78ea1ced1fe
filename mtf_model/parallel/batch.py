"""Sequence lengths, and the batch size that follows from them."""

import dataclasses
import numbers
from collections.abc import Mapping
from typing import Any

from mtf_model import limits
from mtf_model.errors import UsageError, one_of, whole_number
from mtf_model.parallel.mesh import Mesh

DEFAULT_LENGTH = 512
# The context length of a model whose positions are relative, and so have no limit.
DEFAULT_CONTEXT_LENGTH = 4096
_BATCH_METHODS = (
    "sequences_per_batch",
    "tokens_per_batch",
    "sequences_per_replica",
    "tokens_per_replica",
)


@dataclasses.dataclass(frozen=True)
class Lengths:
    """The most tokens that a row holds, end-of-sequence tokens included.

    Attributes:
        targets: In generation, this is also the default limit of an output.
        context: For a decoder-only model, the most tokens that a prompt and its continuation have
            together. It may be less than `inputs + targets`.
        max_targets: The longest target that is scored at once, if that is more than `targets`.
            It is set in inference, unless a user gave the lengths.
    """

    inputs: int
    targets: int
    context: int | None = None
    max_targets: int | None = None

    @property
    def longest(self) -> int:
        return max(self.inputs, self.targets)

    def as_dict(self) -> dict[str, int]:
        return {"inputs": self.inputs, "targets": self.targets}

    def kept_of_a_prompt(self, size: int, new_tokens: int) -> int:
        """Returns the tokens that generation keeps of a prompt: all of them, if it can.

        A prompt that must be cut leaves room for `new_tokens`, up to half of a shared context.
        """
        if size <= self.inputs or self.context is None:
            return min(size, self.inputs)
        return min(self.inputs, self.context - min(new_tokens, self.context // 2))

    def kept(self, inputs: Any, targets: Any) -> tuple[Any, Any]:
        """Returns how many tokens are kept of inputs and targets of these sizes, or arrays of them.

        In a shared context the prompt is cut first, unless the targets alone would fill it.
        """
        import numpy as np  # The command imports this module even for `--help`.

        inputs, targets = np.minimum(inputs, self.inputs), np.minimum(targets, self.targets)
        if self.context is None:
            return inputs, targets
        beside_a_prompt = self.context - np.minimum(inputs, self.context // 2)
        targets = np.where(targets < self.context, targets, beside_a_prompt)
        return np.minimum(inputs, self.context - targets), targets


def parse_lengths(sequence_length: Any) -> Lengths:
    """Reads None, one number for both, or a dict. A length left out equals the other."""
    if not isinstance(sequence_length, Mapping):
        value = DEFAULT_LENGTH if sequence_length is None else sequence_length
        length = limits.LENGTH.whole_number("sequence_length", value)
        return Lengths(length, length)
    given = {
        one_of("sequence_length's key", key, ("inputs", "targets")): limits.LENGTH.whole_number(
            f"sequence_length[{key!r}]", value
        )
        for key, value in sequence_length.items()
    }
    other = max(given.values(), default=DEFAULT_LENGTH)
    return Lengths(given.get("inputs", other), given.get("targets", other))


def compute_batch_size(batch_size: Any, lengths: Lengths, mesh: Mesh) -> int:
    """Returns the rows in a global batch, from a number or a (method, value) pair."""
    if isinstance(batch_size, numbers.Integral):
        method, value = "sequences_per_batch", whole_number("batch_size", batch_size)
    elif isinstance(batch_size, list | tuple) and len(batch_size) == 2:
        method = one_of("batch_size's method", batch_size[0], _BATCH_METHODS)
        value = whole_number(f"batch_size's {method}", batch_size[1])
    else:
        raise UsageError(
            f"batch_size={batch_size!r} must be a whole number, or a pair such as "
            "('tokens_per_batch', 65536)."
        )

    rows = value
    if method.startswith("tokens"):
        if value % lengths.longest:
            raise UsageError(
                f"batch_size={batch_size!r}: {value} tokens must be a multiple of the longest "
                f"sequence length, {lengths.longest}. Use {_nearest(value, lengths.longest)}."
            )
        rows = value // lengths.longest
    if method.endswith("replica"):
        rows *= mesh.replicas
    limits.ROWS.check_total(f"batch_size={batch_size!r}", rows)
    if rows % mesh.replicas:
        raise UsageError(
            f"batch_size={batch_size!r} gives {rows} rows, which the {mesh.replicas} replicas of "
            f"the mesh {mesh} do not divide. Use {_nearest(value, value // rows * mesh.replicas)}."
        )
    return rows


def _nearest(value: int, unit: int) -> str:
    below = value // unit * unit
    return f"{below} or {below + unit}" if below else str(unit)
