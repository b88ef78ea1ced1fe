"""The 1F1B pipeline schedule: after a warm-up, a stage runs one forward and one backward pass.

With interleaving (Narayanan et al., 2021), the layers are cut into `virtual` times as many spans as
there are stages, and span `n` runs on the devices of stage `n % stages`.
"""

import collections
import dataclasses
from collections.abc import Mapping
from typing import NamedTuple

FORWARD, BACKWARD = "forward", "backward"
_USUAL_TIMES = {FORWARD: 1, BACKWARD: 2}


class Pass(NamedTuple):
    phase: str
    span: int
    microbatch: int


@dataclasses.dataclass(frozen=True)
class Schedule:
    """With `virtual` above 1, `stages` must divide `microbatches`."""

    stages: int
    microbatches: int
    virtual: int = 1

    @property
    def spans(self) -> int:
        return self.stages * self.virtual

    @property
    def idle_share(self) -> float:
        """The pipeline bubble: the share of a step for which each of equal stages waits."""
        return (self.stages - 1) / (self.virtual * self.microbatches + self.stages - 1)

    def passes(self, stage: int) -> list[Pass]:
        """Returns a stage's passes in order. Each span takes `stages` microbatches in its turn."""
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

    def most_held(self, stage: int, sizes: Mapping[int, int] | None = None) -> int:
        """Returns the most forward passes that await their backward ones, or the sum of `sizes`."""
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

        Each span after a stage's first adds a prime, as in "F0'".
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
