"""Finds where two sets of bindings would give the same weights different meanings."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import gin

from mtf_model.compat.gin_internals import Key
from mtf_model.config import selectors
from mtf_model.config.bindings import MACRO, Bindings, name_of
from mtf_model.config.ranking import Request, SavedConfig, configure
from mtf_model.layers.options import Layers

# These name or size things, or set first values. None changes what given weights compute.
_IMMATERIAL = ("name", "vocab_divisor", "max_length", "scale", "mode", "distribution")
_SAME_FUNCTION = {"fused_layer": "layer", "mixed_fused_layer": "layer"}


def bindings_of(config: SavedConfig) -> Bindings:
    """Returns what a config binds when nothing else is given."""
    nothing = Bindings()
    return configure(Request({}, nothing, nothing, nothing), config).bindings


def differences(ours: Bindings, theirs: Bindings) -> Iterator[tuple[Key, str]]:
    """Yields each parameter that a model read from `ours` and that differs in `theirs`."""
    known = {**theirs.values, **theirs.used()}
    for key, value in ours.used().items():
        if key[1] == MACRO or key[2] in _IMMATERIAL or not selectors.is_architecture(key):
            continue
        with contextlib.suppress(KeyError):
            mine, other = _written(ours, value), _written(theirs, _value_of(key, known))
            if mine != other:
                yield key, f"{name_of(key)} = {mine!r}, in place of {other!r}"


def _value_of(key: Key, values: Mapping[Key, Any]) -> Any:
    for place in (key, ("", *key[1:])):
        if place in values:
            return values[place]
    if key[1] == selectors.LAYERS:
        return getattr(Layers, key[2])
    raise KeyError(key)


def _written(bindings: Bindings, value: Any) -> Any:
    """Resolves macros. A reference to a function stays its name, since no two are equal."""
    if isinstance(value, list | tuple):
        return [_written(bindings, item) for item in value]
    if not isinstance(value, gin.config.ConfigurableReference):
        return _SAME_FUNCTION.get(value, value) if isinstance(value, str) else value
    if value.configurable.selector == MACRO:
        return _written(bindings, bindings.values["/".join(value.scopes), MACRO, "value"])
    return f"@{value.configurable.name}"
