"""Builds Mesh TensorFlow graphs faster, by skipping bookkeeping that only a `tf.Session` needs.

The graph is the same, names included. It is built in half the time, and that time grows linearly
with the depth, not quadratically.
"""

import bisect
import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import mesh_tensorflow as mtf
import tensorflow.compat.v1 as tf
from tensorflow.python.ops import variable_scope

from mtf_model.compat.replacing import replaced

_NO_SCOPE = contextlib.nullcontext()


@contextlib.contextmanager
def building_quickly() -> Iterator[None]:
    """Speeds up this thread's building in the default `tf.Graph`, which must be new."""
    scopes = variable_scope.get_variable_scope_store()
    _index_by_name(scopes)
    # Each operation computes its splittable dimensions twice, and only auto_mtf reads this default.
    unknown = (frozenset[str](), frozenset[str]())
    with (
        replaced(mtf.ops, "tf", _TensorFlow(scopes)),
        replaced(mtf.Operation, "_initialize_all_dimensions_as_splittable", lambda _: unknown),
    ):
        yield


class _TensorFlow:
    """Replaces the module `tf` in `mtf.ops`, with no name scopes and with cached constants."""

    def __init__(self, scopes: Any) -> None:
        self._graph, self._scopes = tf.get_default_graph(), scopes
        self._constant = functools.lru_cache(None, typed=True)(tf.convert_to_tensor)

    def __getattr__(self, name: str) -> Any:
        return vars(self).setdefault(name, getattr(tf, name))

    def name_scope(self, *_: Any, **__: Any) -> Any:
        return _NO_SCOPE

    def get_variable_scope(self) -> Any:
        return self._scopes.current_scope

    def convert_to_tensor(self, value: Any, dtype: Any = None) -> Any:
        if tf.is_symbolic_tensor(value) and dtype is None:
            return value
        is_number = isinstance(value, int | float) and tf.get_default_graph() is self._graph
        return (self._constant if is_number else tf.convert_to_tensor)(value, dtype)


def _index_by_name(scopes: Any) -> None:
    """Keeps variable scopes sorted by name, so that leaving one need not search all the others."""
    names: list[str] = []
    open_scope = scopes.open_variable_scope

    def open_and_note(name: str) -> None:
        place = bisect.bisect_left(names, name)
        if names[place : place + 1] != [name]:
            names.insert(place, name)
        open_scope(name)

    def close_those_within(name: str) -> None:
        # "0" is the character after "/".
        low, high = (bisect.bisect_left(names, name + end) for end in "/0")
        scopes.variable_scopes_count.update(dict.fromkeys(names[low:high], 0))

    scopes.open_variable_scope, scopes.close_variable_subscopes = open_and_note, close_those_within
