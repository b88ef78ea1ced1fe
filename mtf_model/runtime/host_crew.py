"""Lets the hosts of a run share the work on its input."""

import collections
import itertools
from collections.abc import Iterator
from typing import TypeVar

import jax
import numpy as np

from mtf_model.compat import jax_cluster
from mtf_model.data.crew import Channel, Crew
from mtf_model.data.stream import Stream
from mtf_model.errors import HostLostError, UsageError
from mtf_model.graph.program import signature_of
from mtf_model.plan.plan import Plan
from mtf_model.plan.settings import Settings
from mtf_model.runtime import hosts
from mtf_model.runtime.hosts import departure, lifeline
from mtf_model.runtime.xla.placement import devices_for, stage_placements

_Value = TypeVar("_Value")
_MILLISECONDS_A_LOOK = 500
_runs = itertools.count()


def new_crew() -> Crew:
    """Returns the crew for one run. Every host must ask."""
    return _HostCrew() if hosts.count() > 1 else Crew()


def check_same_stream(stream: Stream) -> None:
    """Refuses hosts whose data differs, since their rows would be of different batches."""
    chiefs, *others = hosts.each("data", lambda: stream.identity)
    if differing := [index for index, theirs in enumerate(others, start=1) if theirs != chiefs]:
        raise UsageError(
            f"Host {differing[0]} has other training data than host 0. Give every host all of the "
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


class _HostCrew(Crew):
    """Its channels go through the coordinator's key-value store.

    Unlike the calls of `hosts`, they carry bytes, and a host may stop waiting on one. Each host
    reads ahead by its own amount, so at the end of a run some are waiting and some are not.
    """

    def __init__(self) -> None:
        super().__init__()
        self.index, self.count = hosts.index(), hosts.count()
        self._folder = f"mtf_model/input/{next(_runs)}"
        self._channels: dict[str, Iterator[int]] = collections.defaultdict(itertools.count)

    def each(self, topic: str, value: _Value) -> list[_Value]:
        return hosts.each(topic, lambda: value)

    def channel(self, name: str) -> Channel:
        folder, rounds = f"{self._folder}/{name}/{next(self._channels[name])}", itertools.count()

        def exchange(message: bytes) -> list[bytes]:
            store, number = jax_cluster.store(), next(rounds)
            try:
                store.key_value_set_bytes(f"{folder}/{number}/{self.index}/message", message)
                store.key_value_set(f"{folder}/{number}/{self.index}/ready", "yes")
                messages = [
                    message if host == self.index else self._wait_for(f"{folder}/{number}/{host}")
                    for host in range(self.count)
                ]
                # Every host has read the last round, since it has written in this one.
                store.key_value_delete(f"{folder}/{number - 1}/{self.index}")
            except jax.errors.JaxRuntimeError as error:
                raise HostLostError from error
            return messages

        return exchange

    def _wait_for(self, key: str) -> bytes:
        """Waits for a small key, since a large value might never arrive within one look."""
        store = jax_cluster.store()
        while True:
            self.check()
            try:
                store.blocking_key_value_get(f"{key}/ready", _MILLISECONDS_A_LOOK)
            except jax.errors.JaxRuntimeError as error:
                if "DEADLINE_EXCEEDED" not in str(error):
                    raise
                if lifeline.is_broken() or departure.hosts_gone():
                    raise HostLostError from None
            else:
                return bytes(store.key_value_try_get_bytes(f"{key}/message"))
