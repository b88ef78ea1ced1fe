"""Divides a model's layers among a pipeline's stages, and orders their passes by the 1F1B schedule.

With interleaving (Narayanan et al., 2021), the layers are cut into `virtual * stages` virtual
stages. Virtual stage `n` runs on the devices of stage `n % stages`.
"""

import collections
import dataclasses
import functools
import itertools
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from mtf_model.errors import UsageError, whole_number

Partition = str | tuple[int, ...]
_BY_KIND = ("type:", "layer:")
FORWARD, BACKWARD = "forward", "backward"
# A backward pass takes about twice as long as a forward pass.
_USUAL_TIMES = {FORWARD: 1, BACKWARD: 2}


@dataclasses.dataclass(frozen=True)
class Layer:
    """One item of a model's list: its name, its type, and the size of each weight it reads."""

    name: str
    kind: str
    weights: Mapping[str, int]


def parameters_of(layers: Sequence[Layer]) -> int:
    """Counts the layers' weights. One that they share counts once."""
    return sum({name: size for layer in layers for name, size in layer.weights.items()}.values())


def check_partition(name: str, value: Any) -> Partition:
    """Reads a method, or the layers at which the stages after the first begin."""
    if isinstance(value, str) and re.fullmatch(r"\s*\d+(\s*,\s*\d+)*\s*", value):
        value = [int(part) for part in value.split(",")]
    if isinstance(value, list | tuple):
        return tuple(whole_number(f"{name}'s boundary", part, minimum=0) for part in value)
    if isinstance(value, str) and value.startswith(_BY_KIND):
        try:
            re.compile(value.partition(":")[2])
        except re.error as error:
            raise UsageError(f"{name}={value!r} holds no regular expression: {error}.") from None
    elif value not in ("uniform", "parameters"):
        raise UsageError(
            f"{name}={value!r} is unknown. Use one of: parameters, uniform, type:REGEX, "
            "layer:REGEX, or a list of the layers at which stages begin, such as [4, 9]."
        )
    return str(value)


def boundaries(
    layers: Sequence[Layer], stages: int, partition: Partition, virtual: int = 1
) -> tuple[int, ...]:
    """Returns the layers, numbered from 0, at which the virtual stages after the first begin."""
    setting = f"pipeline_stages={stages}" + (
        f" times virtual_stages={virtual}" if virtual > 1 else ""
    )
    stages *= virtual
    if stages > len(layers):
        raise UsageError(
            f"{setting} is more than the model's {len(layers)} layers, and each "
            f"stage needs one. Use at most {len(layers)}."
        )
    if isinstance(partition, tuple):
        return _explicit(partition, len(layers), stages, setting)
    if partition == "parameters":
        return _balanced(layers, stages)
    pattern = "" if partition == "uniform" else partition.partition(":")[2]
    matching = [
        n for n, layer in enumerate(layers) if re.search(pattern, layer.kind, re.IGNORECASE)
    ]
    if len(matching) < stages:
        raise UsageError(
            f"partition={partition!r} matches {len(matching) or 'none'} of the layers, and "
            f"{setting} needs one for each stage. The layers' types are: "
            f"{', '.join(dict.fromkeys(layer.kind for layer in layers))}."
        )
    each, extra = divmod(len(matching), stages)
    return tuple(matching[stage * each + min(stage, extra)] for stage in range(1, stages))


def _explicit(given: tuple[int, ...], layers: int, stages: int, setting: str) -> tuple[int, ...]:
    has_ends = len(given) == stages + 1 and (given[0], given[-1]) == (0, layers)
    inner = given[1:-1] if has_ends else given
    is_rising = all(a < b for a, b in itertools.pairwise((0, *inner, layers)))
    if len(inner) != stages - 1 or not is_rising:
        raise UsageError(
            f"partition={list(given)} does not cut {layers} layers into {setting}. "
            f"Give {stages - 1} rising numbers from 1 to {layers - 1}: the layers, counted from 0, "
            "at which the stages after the first begin."
        )
    return inner


def _balanced(layers: Sequence[Layer], stages: int) -> tuple[int, ...]:
    """Makes the largest stage as small as it can be, then the next largest, and so on."""
    size = functools.cache(lambda start, end: parameters_of(layers[start:end]))

    @functools.cache
    def best(start: int, left: int) -> tuple[list[int], tuple[int, ...]]:
        if left == 1:
            return [size(start, len(layers))], ()
        return min(
            (sorted([size(start, end), *sizes], reverse=True), (end, *cuts))
            for end in range(start + 1, len(layers) - left + 2)
            for sizes, cuts in [best(end, left - 1)]
        )

    return best(0, stages)[1]


class Pass(NamedTuple):
    """One microbatch's forward or backward pass through the virtual stage `span`."""

    phase: str
    span: int
    microbatch: int


@dataclasses.dataclass(frozen=True)
class Schedule:
    """The 1F1B schedule. With `virtual` above 1, `stages` must divide `microbatches`."""

    stages: int
    microbatches: int
    virtual: int = 1

    @property
    def spans(self) -> int:
        """The number of virtual stages in the whole pipeline."""
        return self.stages * self.virtual

    @property
    def idle_share(self) -> float:
        """The pipeline bubble: the share of a step for which each of equal stages waits."""
        return (self.stages - 1) / (self.virtual * self.microbatches + self.stages - 1)

    def passes(self, stage: int) -> list[Pass]:
        """Returns a stage's passes in order. Its virtual stages take turns of `stages` passes."""
        spans, every = range(stage, self.spans, self.stages), range(self.microbatches)
        groups = [every[start : start + self.stages] for start in every[:: self.stages]]
        forward, backward = (
            [Pass(phase, span, part) for group in groups for span in order for part in group]
            for phase, order in ((FORWARD, spans), (BACKWARD, spans[::-1]))
        )
        later = self.stages - 1 - stage
        ahead = 1 + (later if self.virtual == 1 else 2 * later + self.spans - self.stages)
        order = forward[:ahead]
        for number, each in enumerate(backward):
            order += [each, *forward[ahead + number : ahead + number + 1]]
        return order

    def max_in_flight(self, stage: int, sizes: Mapping[int, int] | None = None) -> int:
        """Returns the most forward passes that await their backward passes at once on a stage.

        With `sizes`, a pass counts as the size given for its virtual stage, and not as 1.
        """
        held = most = 0
        for phase, span, _ in self.passes(stage):
            size = 1 if sizes is None else sizes[span]
            held += size if phase == FORWARD else -size
            most = max(most, held)
        return most

    def events(self) -> list[tuple[Pass, bool]]:
        """Returns each pass with False as it starts, and with True as it ends, in order of time.

        If all hosts run passes at their starts and exchange the results at their ends, none waits
        for ever. With equal stages, an exchange between neighbours finds both between two passes.
        """
        timed = [
            (start + _USUAL_TIMES[each.phase] * has_ended, not has_ended, each)
            for each, start in self._starts(_USUAL_TIMES).items()
            for has_ended in (False, True)
        ]
        return [(each, not is_start) for _, is_start, each in sorted(timed)]

    def timetable(self) -> list[list[str]]:
        """Returns each stage's time slots, as "F0", "B0" or "" for idle. A pass takes one slot.

        Each virtual stage after a stage's first adds a prime, as in "F0'".
        """
        starts = self._starts({FORWARD: 1, BACKWARD: 1})
        rows = [[""] * (max(starts.values()) + 1) for _ in range(self.stages)]
        for (phase, span, microbatch), start in starts.items():
            primes, stage = divmod(span, self.stages)
            rows[stage][start] = f"{phase[0].upper()}{microbatch}" + "'" * primes
        return rows

    def _starts(self, times: Mapping[str, int]) -> dict[Pass, int]:
        """Returns when each pass can start, if passes take these times."""
        waiting = [collections.deque(self.passes(stage)) for stage in range(self.stages)]
        free, starts = [0] * self.stages, dict[Pass, int]()
        while any(waiting):
            count = len(starts)
            for stage, queue in enumerate(waiting):
                while queue and ((source := self._source(queue[0])) is None or source in starts):
                    each = queue.popleft()
                    arrival = 0 if source is None else starts[source] + times[source.phase]
                    starts[each] = max(free[stage], arrival)
                    free[stage] = starts[each] + times[each.phase]
            assert len(starts) > count, self
        return starts

    def _source(self, each: Pass) -> Pass | None:
        span = each.span - 1 if each.phase == FORWARD else each.span + 1
        return each._replace(span=span) if span in range(self.spans) else None
