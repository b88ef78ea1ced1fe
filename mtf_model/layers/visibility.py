"""An attention mask and bias, described by tensors whose size is linear in the length."""

import dataclasses
from collections.abc import Callable
from typing import Any

from mtf_model.plan.attention import AttentionShape


@dataclasses.dataclass(frozen=True)
class Visibility:
    """A query sees a key of its own segment whose write priority is at most its read priority.

    Attributes:
        segments: Integer ids for the queries and for the keys, or None if there is one segment.
        priorities: The queries' read and the keys' write priorities, or None for no order.
        is_causal: Whether the priorities are known to hide every later key.
        bias: Maps integer distances, key's index minus query's, to a bias for each head.
        is_only_causal: Whether the priorities are known to hide the later keys and no others.
    """

    segments: tuple[Any, Any] | None = None
    priorities: tuple[Any, Any] | None = None
    is_causal: bool = False
    bias: Callable[[Any], Any] | None = None
    is_only_causal: bool = False

    def shape_for(self, q: Any, length: Any, memory_length: Any, channels: Any) -> AttentionShape:
        sizes = (length.size, memory_length.size, channels.size)
        has_priorities = bool(self.priorities) and not self.is_only_causal
        return AttentionShape(
            *sizes, q.dtype.name, bool(self.bias), bool(self.segments), has_priorities
        )
