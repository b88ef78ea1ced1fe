"""The 1F1B pipeline schedule: after a warm-up, a stage runs one forward and one backward pass."""

import collections
from collections.abc import Iterator

FORWARD, BACKWARD = "forward", "backward"


def passes(stage: int, stages: int, microbatches: int) -> Iterator[tuple[str, int]]:
    """Yields a stage's passes in order, each with its microbatch."""
    ahead = live_microbatches(stage, stages, microbatches)
    yield from ((FORWARD, microbatch) for microbatch in range(ahead))
    for microbatch in range(microbatches):
        yield BACKWARD, microbatch
        if microbatch + ahead < microbatches:
            yield FORWARD, microbatch + ahead


def live_microbatches(stage: int, stages: int, microbatches: int) -> int:
    """Returns the most microbatches whose activations a stage holds at once."""
    return min(stages - stage, microbatches)


def idle_share(stages: int, microbatches: int) -> float:
    """Returns the pipeline bubble: the share of a step for which each of equal stages waits."""
    return (stages - 1) / (microbatches + stages - 1)


def timetable(stages: int, microbatches: int) -> list[list[str]]:
    """Returns each stage's time slots, as "F0", "B0" or "" for idle. A pass takes one slot."""
    waiting = [collections.deque(passes(stage, stages, microbatches)) for stage in range(stages)]
    rows: list[list[str]] = [[] for _ in range(stages)]
    while any(waiting):
        done = [set(row) for row in rows]
        for stage, queue in enumerate(waiting):
            slot = f"{queue[0][0][0].upper()}{queue[0][1]}" if queue else ""
            source = stage - 1 if slot.startswith("F") else stage + 1
            is_ready = bool(slot) and (source not in range(stages) or slot in done[source])
            rows[stage].append(slot if is_ready else "")
            if is_ready:
                queue.popleft()
    return rows
