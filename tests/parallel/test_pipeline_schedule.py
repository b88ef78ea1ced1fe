"""The 1F1B schedule."""

import numpy as np
import pytest
from hypothesis import given, settings, strategies

from mtf_model.parallel.pipeline import Schedule

pytestmark = pytest.mark.quick


@settings(derandomize=True, deadline=None)
@given(strategies.integers(1, 9), strategies.integers(1, 40))
def test_the_schedule_does_all_work_with_few_microbatches_alive(stages, microbatches):
    for number, slots in enumerate(Schedule(stages, microbatches).timetable()):
        assert len(slots) == 2 * (microbatches + stages - 1)
        for kind in "FB":
            assert [s for s in slots if s[:1] == kind] == [
                f"{kind}{n}" for n in range(microbatches)
            ]
        alive = np.cumsum([{"F": 1, "B": -1, "": 0}[slot[:1]] for slot in slots])
        assert 0 <= alive.min() <= alive.max() <= stages - number


@settings(derandomize=True, deadline=None, max_examples=40)
@given(strategies.integers(2, 8), strategies.integers(1, 4), strategies.integers(1, 4))
def test_interleaving_divides_the_bubble_and_starts_no_pass_early(stages, groups, virtual):
    schedule = Schedule(stages, stages * groups, virtual)
    slots = np.array(schedule.timetable())
    assert (slots == "").sum() == stages * 2 * (stages - 1)
    assert (slots == "").mean() == pytest.approx(schedule.idle_share)

    ended, spans = [], range(stages * virtual)
    path = [*(("forward", n) for n in spans), *(("backward", n) for n in spans[::-1])]
    for (phase, span, microbatch), has_ended in schedule.events():
        earlier = [each[:2] for each in ended if each[2] == microbatch]
        assert [*earlier, (phase, span)] == path[: len(earlier) + 1]
        ended += [(phase, span, microbatch)] * has_ended
    assert len(ended) == len(path) * stages * groups
