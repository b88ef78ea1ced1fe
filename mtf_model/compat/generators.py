"""Seeds what a function draws from `random` and `numpy.random`, without reseeding either.

Their global generators belong to the user, whose other threads may be drawing from them. So the
calling thread gets generators of its own, which give the numbers that the global ones would.
"""

import contextlib
import functools
import random
import sys
import threading
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import numpy as np

from mtf_model.compat.replacing import replaced

_GLOBAL = {random: vars(random)["_inst"], np.random: vars(np.random.mtrand)["_rand"]}
# The search for names cannot see those that another thread has replaced.
_LOCK = threading.RLock()
_this_thread = threading.local()


def _redirected(home: ModuleType, method: Any) -> Callable[..., Any]:
    # A module that is first imported while this is in place may keep it, so it must stay valid.
    def draw(*args: Any, **kwargs: Any) -> Any:
        generator = getattr(_this_thread, "generators", _GLOBAL)[home]
        return getattr(generator, method.__name__)(*args, **kwargs)

    return functools.wraps(method)(draw)


# Functions such as `random.shuffle` are methods of the global generator. The keys are their ids.
_REDIRECTED = {
    id(method): _redirected(home, method)
    for home, generator in _GLOBAL.items()
    for method in vars(home).values()
    if getattr(method, "__self__", None) is generator
}


class PrivateGenerators:
    """Stands in for the global generators, under whatever name a module has imported them."""

    @functools.cached_property
    def _places(self) -> list[tuple[ModuleType, str, Any]]:
        """Searches the loaded modules, since any may have run `from random import shuffle`."""
        return [
            (module, name, _REDIRECTED[id(value)])
            for module in list(sys.modules.values())
            if type(module) is ModuleType
            and not _REDIRECTED.keys().isdisjoint(map(id, vars(module).values()))
            for name, value in list(vars(module).items())
            if id(value) in _REDIRECTED
        ]

    @contextlib.contextmanager
    def seeded(self, seed: int) -> Iterator[None]:
        """Has this thread draw from new generators with this seed, within the context."""
        own = {random: random.Random(seed), np.random: np.random.RandomState(seed)}
        with _LOCK, contextlib.ExitStack() as patches:
            patches.callback(vars(_this_thread).clear)
            _this_thread.generators = own
            for place in self._places:
                patches.enter_context(replaced(*place))
            # scikit-learn and `np.random.seed` use the generator itself.
            patches.enter_context(replaced(np.random.mtrand, "_rand", own[np.random]))
            yield
