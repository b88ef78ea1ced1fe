"""The 1F1B schedule."""

import numpy as np
import pytest
from hypothesis import given, settings, strategies

from mtf_model.plan import pipeline_schedule

pytestmark = pytest.mark.quick


@settings(derandomize=True, deadline=None)
@given(strategies.integers(1, 9), strategies.integers(1, 40))
def test_the_schedule_does_all_work_with_few_microbatches_alive(stages, microbatches):
    for number, slots in enumerate(pipeline_schedule.timetable(stages, microbatches)):
        assert len(slots) == 2 * (microbatches + stages - 1)
        for kind in "FB":
            assert [s for s in slots if s[:1] == kind] == [
                f"{kind}{n}" for n in range(microbatches)
            ]
        alive = np.cumsum([{"F": 1, "B": -1, "": 0}[slot[:1]] for slot in slots])
        assert 0 <= alive.min() <= alive.max() <= stages - number
