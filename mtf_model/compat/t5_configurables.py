"""Registers t5's configurables with gin when one is first named, since t5 takes seconds to load."""

import contextlib
import contextvars
import importlib
import sys
from collections.abc import Iterator

# Importing it registers all that t5's gin files name without an import.
MODULE = "t5.models.mesh_transformer"

_IS_ON_DEMAND = contextvars.ContextVar("is_on_demand", default=True)


def register_on_demand() -> None:
    """Has gin import t5 and look again whenever it knows no configurable of a name."""
    from gin import config

    search = config._REGISTRY.matching_selectors

    def matching_selectors(selector: str) -> list[str]:
        if not search(selector) and MODULE not in sys.modules and _IS_ON_DEMAND.get():
            importlib.import_module(MODULE)
        return list(search(selector))

    config._REGISTRY.matching_selectors = matching_selectors


@contextlib.contextmanager
def not_on_demand() -> Iterator[None]:
    token = _IS_ON_DEMAND.set(False)
    try:
        yield
    finally:
        _IS_ON_DEMAND.reset(token)


@contextlib.contextmanager
def registering_late() -> Iterator[None]:
    """Lets t5 be imported after a script has locked gin, as `gin.finalize` does."""
    import gin

    with gin.unlock_config():
        yield
