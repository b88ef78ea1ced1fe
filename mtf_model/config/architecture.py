"""Checks the architecture that gin describes against the limits and against saved weights."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import gin

from mtf_model import limits
from mtf_model.config import selectors
from mtf_model.config.bindings import MACRO, Bindings, name_of
from mtf_model.config.gin_internals import Key
from mtf_model.config.precedence import Request, SavedConfig, configure
from mtf_model.layers.options import Layers

# These name or size things, or set initial values. None changes what given weights compute.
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


def check_sizes(bindings: Bindings) -> None:
    """Refuses the first binding of the architecture that is above its limit."""
    # Macros come first, since they are what a user sets.
    for key in sorted(bindings.values, key=lambda key: key[1] != MACRO):
        if selectors.is_architecture(key):
            scope, selector, parameter = key
            value = _without_macros(bindings, bindings.values[key])
            limits.check_size_of_model(
                scope if selector == MACRO else parameter, name_of(key), value
            )


def _without_macros(bindings: Bindings, value: Any, followed: tuple[str, ...] = ()) -> Any:
    """Replaces macros with their values. Unlike `Bindings.evaluate`, it calls no function."""
    if isinstance(value, list | tuple):
        return [_without_macros(bindings, item, followed) for item in value]
    if isinstance(value, gin.config.ConfigurableReference) and value.configurable.selector == MACRO:
        name = "/".join(value.scopes)
        if name not in followed:
            bound = bindings.values.get((name, MACRO, "value"))
            return _without_macros(bindings, bound, (*followed, name))
    return value
