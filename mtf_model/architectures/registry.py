"""The model families that can be imported and exported."""

import inspect
from collections.abc import Mapping
from typing import Any, TypeVar

from mtf_model.architectures.protocol import Architecture
from mtf_model.errors import UsageError

_Family = TypeVar("_Family", bound=type[Architecture])
_ATTRIBUTES = ("name", "model_types", "network_type")

# The key is the class's full name, so running a notebook's cell again replaces its family.
_FAMILIES: dict[str, type[Architecture]] = {}


def register(family: _Family) -> _Family:
    """Adds a family to the registry. It is a class decorator."""
    if not (inspect.isclass(family) and issubclass(family, Architecture)):
        raise UsageError(f"register was given {family!r}. Give a subclass of Architecture.")
    lacking = [name for name in _ATTRIBUTES if not hasattr(family, name)]
    if lacking := [*lacking, *sorted(family.__abstractmethods__)]:
        raise UsageError(f"The family {family.__name__} lacks {', '.join(lacking)}. Define them.")
    _FAMILIES[f"{family.__module__}.{family.__qualname__}"] = family
    return family


def families() -> list[type[Architecture]]:
    """Returns the families in the order that they were registered, which has ours first."""
    return list(_FAMILIES.values())


def family_of(config: Mapping[str, Any]) -> type[Architecture] | None:
    """Returns the last family that recognizes a config.json, so a subclass precedes its base."""
    return next((family for family in reversed(families()) if family.recognizes(config)), None)
