"""Chooses the shape buckets that the engine runs in. Each bucket is compiled apart.

A new shape is compiled only once running in looser ones has wasted as much time as compiling takes.
Times are estimated from sizes and never measured, so that all hosts choose alike.
"""

import collections
import math
from collections.abc import Callable, Hashable
from typing import Generic, NamedTuple, TypeVar

from mtf_model.loader.batching import on_the_ladder

SECONDS_TO_COMPILE = 1.0
_MAX_COMPILED = 24
_SHORTEST = 16

_Shape = TypeVar("_Shape", bound=Hashable)
_Compiled = TypeVar("_Compiled")


class PrefillShape(NamedTuple):
    rows: int
    length: int


class StepShape(NamedTuple):
    """The requests in a step, and the lengths of the encoder's output and of the KV cache."""

    slots: int
    encoder_length: int
    kv_length: int

    def holds(self, other: "StepShape") -> bool:
        return self[0] >= other[0] and self[1] >= other[1] and self[2] >= other[2]


def padded(length: int, most: int | None = None) -> int:
    """Rounds a length up to one of 16, 32, 48, 64, 96, 128, 192, 256, 320, 384, 448, 512, 640..."""
    length = on_the_ladder(length, 2 if length <= 256 else 4, _SHORTEST)
    return length if most is None else min(length, most)


def grown(first: int, factor: int, count: int, most: int) -> int:
    """Multiplies `first` by `factor` until it reaches `count`, or else `most`."""
    while first < count:
        first *= factor
    return min(first, most)


class BucketCache(Generic[_Shape, _Compiled]):
    """The shapes in which one program has been compiled, and the time lost to their padding."""

    def __init__(self, compile: Callable[[_Shape], _Compiled]) -> None:
        self._compile = compile
        self._compiled: collections.OrderedDict[_Shape, _Compiled] = collections.OrderedDict()
        self._losses: dict[_Shape, float] = collections.defaultdict(float)

    def choose(
        self, tight: _Shape, roomy: _Shape, seconds: Callable[[_Shape], float], calls: float = 1
    ) -> _Shape:
        """Returns the shape for one call.

        Args:
            tight: The quickest shape for this call.
            roomy: A shape that would serve many calls like it.
            seconds: Estimates the call's time in a shape, which is infinite if it does not fit.
            calls: How many calls like it are known to come, this one included.
        """
        best = min(self._compiled, key=seconds, default=None)
        if best is None or (least := seconds(best)) == math.inf:
            return roomy
        for shape in dict.fromkeys((tight, roomy)):
            loss = max(0.0, least - seconds(shape))
            self._losses[shape] += loss
            if self._losses[shape] + loss * (calls - 1) > SECONDS_TO_COMPILE:
                self._losses.clear()  # The new shape may save what the others would have.
                return shape
        return best

    def get(self, shape: _Shape) -> _Compiled:
        if shape not in self._compiled:
            self._compiled[shape] = self._compile(shape)
            if len(self._compiled) > _MAX_COMPILED:
                self._compiled.popitem(last=False)
        self._compiled.move_to_end(shape)
        return self._compiled[shape]
