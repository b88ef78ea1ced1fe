"""Several hosts in one run, on `jax.distributed`. With one host, each function is trivial.

Every host runs the same program, and so makes the same calls here in the same order.
"""

from mtf_model.runtime.hosts.agreement import barrier, check_same_batch, decide, each, wait_for_all
from mtf_model.runtime.hosts.collectives import greatest, whole
from mtf_model.runtime.hosts.departure import stop_alone
from mtf_model.runtime.hosts.joining import expected, join
from mtf_model.runtime.hosts.lifeline import has_lost_a_host
from mtf_model.runtime.hosts.roles import count, index, is_chief

__all__ = [
    "barrier",
    "check_same_batch",
    "count",
    "decide",
    "each",
    "expected",
    "greatest",
    "has_lost_a_host",
    "index",
    "is_chief",
    "join",
    "stop_alone",
    "wait_for_all",
    "whole",
]
