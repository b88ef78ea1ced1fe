"""Divides the preparation of training batches among a run's hosts."""

import numpy as np

from mtf_model.data.crew import Crew
from mtf_model.data.stream import Stream
from mtf_model.errors import UsageError
from mtf_model.graph.program import signature_of
from mtf_model.plan.plan import Plan
from mtf_model.plan.settings import Settings
from mtf_model.runtime import hosts
from mtf_model.runtime.xla.placement import devices_for, stage_placements


def new_crew() -> Crew:
    """Returns the input workers of one run. Every host must call this."""
    return Crew(hosts.process_group("input"))


def check_same_stream(stream: Stream) -> None:
    """Refuses hosts whose data differs, since their rows would be of different batches."""
    if host := hosts.first_to_differ("data", lambda: stream.identity):
        raise UsageError(
            f"Host {host} has other training data than host 0. Give every host all of the "
            "same data, and each will take its own share."
        )


def own_rows(plan: Plan, settings: Settings, shape: tuple[int, ...]) -> np.ndarray | None:
    """Returns which rows of a batch this host's devices hold, or None if they hold them all."""
    if hosts.count() == 1:
        return None
    placements = stage_placements(plan, devices_for(plan, settings), settings.fully_sharded)
    rows = signature_of({"ids": np.zeros((*shape, 1), np.int32)})["ids"].dimensions[:-1]
    is_own = np.zeros(shape, bool)
    for placement in placements:
        for index in placement.of_feature(rows).addressable_devices_indices_map(shape).values():
            is_own[index] = True
    return None if is_own.all() else is_own
