"""Lets the hosts share small values through the coordinator's key-value store.

No device takes part, so any thread may call these. Values travel as JSON. The main thread's calls
must come in the same order on every host, and are refused if they do not. Other threads' calls must
do so within each topic, from one thread at a time. They wait for as long as all the hosts live.
"""

import collections
import contextvars
import hashlib
import itertools
import json
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import jax
import numpy as np

from mtf_model.compat import jax_cluster
from mtf_model.errors import HostLostError, TrainingError, UsageError
from mtf_model.runtime.hosts import departure, lifeline, roles

# Python handles a signal only between two calls of the store.
_MILLISECONDS_A_LOOK = 250
_KINDS_OF_ERROR = (UsageError, OSError, TrainingError)

_Value = TypeVar("_Value")
_rounds: dict[str, Iterator[int]] = collections.defaultdict(itertools.count)
_is_deciding = contextvars.ContextVar("is_deciding", default=False)


def each(topic: str, work: Callable[[], _Value]) -> list[_Value]:
    """Calls `work` on every host, and returns all their values. If one raises, they all do."""
    if roles.count() == 1 or _is_deciding.get():
        return [work()]
    try:
        report = json.dumps({"topic": topic, "value": work()})
    except Exception as error:
        kind = next((n for n, kind in enumerate(_KINDS_OF_ERROR) if isinstance(error, kind)), -1)
        _exchange(topic, json.dumps({"kind": kind, "error": str(error) or repr(error)}))
        raise
    reports = _exchange(topic, report)
    for index, theirs in enumerate(reports):
        if "error" in theirs:
            raise _KINDS_OF_ERROR[theirs["kind"]](f"On host {index}: {theirs['error']}")
    for index, theirs in enumerate(reports):
        if theirs["topic"] != reports[0]["topic"]:
            raise UsageError(
                f"Host {index} has come to {theirs['topic']!r}, and host 0 to "
                f"{reports[0]['topic']!r}. Make the same calls on every host, with the same inputs."
            )
    return [theirs["value"] for theirs in reports]


def decide(topic: str, choose: Callable[[], _Value]) -> _Value:
    """Calls `choose` on the chief alone, and returns its value or raises its error on every host.

    Inside `choose`, the functions of this module act as they do on one host.
    """

    def work() -> Any:
        token = _is_deciding.set(True)
        try:
            return choose() if roles.is_chief() else None
        finally:
            _is_deciding.reset(token)

    return each(topic, work)[0]


def barrier(topic: str) -> None:
    """Returns once every host has called it."""
    each(topic, lambda: None)


def wait_for_all() -> None:
    """The main thread's barrier."""
    barrier("main")


def check_same_batch(batch: Mapping[str, np.ndarray]) -> None:
    """Refuses a batch that differs among the hosts. Each holds it whole, and sends its own part."""
    if roles.count() == 1:
        return
    digest = hashlib.sha256()
    for name, values in sorted(batch.items()):
        digest.update(f"{name}{np.shape(values)}".encode() + np.asarray(values).tobytes())
    chiefs, *others = each("batch", digest.hexdigest)
    if differing := [index for index, theirs in enumerate(others, start=1) if theirs != chiefs]:
        raise UsageError(
            f"Host {differing[0]} has other inputs than host 0. Give every host the same texts, "
            "in a file that all can read, and not on standard input."
        )


def _exchange(topic: str, report: str) -> list[dict[str, Any]]:
    """Returns every host's report. The chief collects them, so the work is linear in the hosts."""
    if threading.current_thread() is threading.main_thread():
        topic = "main thread"  # In one sequence, different calls meet and do not wait for ever.
    store, number = jax_cluster.store(), next(_rounds[topic])
    folder = f"mtf_model/topics/{topic}/{number}"
    try:
        if not roles.is_chief():
            store.key_value_set(f"{folder}/{roles.index()}", report)
            return json.loads(_wait_for(f"{folder}/all"))
        others = (_wait_for(f"{folder}/{index}") for index in range(1, roles.count()))
        reports = f"[{','.join([report, *others])}]"
        store.key_value_set(f"{folder}/all", reports)
        # Every host has read the last round, since it has written in this one.
        store.key_value_delete(f"mtf_model/topics/{topic}/{number - 1}")
    except jax.errors.JaxRuntimeError as error:
        raise HostLostError from error
    return json.loads(reports)


def _wait_for(key: str) -> str:
    is_last_look = False
    while True:
        try:
            return jax_cluster.store().blocking_key_value_get(key, _MILLISECONDS_A_LOOK)
        except jax.errors.JaxRuntimeError as error:
            if "DEADLINE_EXCEEDED" not in str(error):
                raise
        if is_last_look:
            raise HostLostError
        # A host may have set the key since that look, and then have ended as it should.
        is_last_look = lifeline.is_broken() or departure.hosts_gone() > 0
