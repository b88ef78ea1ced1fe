"""How many hosts the run has, and which this one is. Asking starts no device."""

from mtf_model.compat import jax_cluster


def count() -> int:
    return jax_cluster.place()[1]


def index() -> int:
    """Returns this host's number in the cluster, in which the coordinator is 0.

    On a TPU that is not `jax.process_index()`, which follows the positions of the chips.
    """
    return jax_cluster.place()[0]


def is_chief() -> bool:
    """Whether this is the one host that chooses for all, and that writes the results."""
    return index() == 0
