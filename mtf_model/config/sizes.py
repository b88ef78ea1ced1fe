"""Checks the sizes that gin gives a model against their limits, before anything is built."""

from typing import Any

import gin

from mtf_model.config import selectors
from mtf_model.config.bindings import MACRO, Bindings, name_of
from mtf_model.plan import limits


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
