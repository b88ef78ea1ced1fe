"""Runs a patch at the moment another library's module is imported."""

import contextlib
import importlib.abc
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_Execute = Callable[[ModuleType], None]
_Wrapper = Callable[[ModuleType, _Execute], None]

_WRAPPERS: dict[str, list[_Wrapper]] = {}


def before(name: str, patch: Callable[[], None]) -> None:
    """Calls `patch` just before the module `name` runs, or now if it already has."""

    def wrapper(module: ModuleType, execute: _Execute) -> None:
        patch()
        execute(module)

    if name in sys.modules:
        patch()
    else:
        _register(name, wrapper)


def preparing(name: str, patch: _Execute) -> None:
    """Calls `patch` with the module `name`, still empty, just before it runs."""

    def wrapper(module: ModuleType, execute: _Execute) -> None:
        patch(module)
        execute(module)

    _register(name, wrapper)


def after(name: str, patch: _Execute) -> None:
    """Calls `patch` with the module `name` once it has run, or now if it already has."""

    def wrapper(module: ModuleType, execute: _Execute) -> None:
        execute(module)
        patch(module)

    if name in sys.modules:
        patch(sys.modules[name])
    else:
        _register(name, wrapper)


def around(name: str, patch: Callable[[], contextlib.AbstractContextManager[None]]) -> None:
    """Runs the module `name` inside the context that `patch` returns."""

    def wrapper(module: ModuleType, execute: _Execute) -> None:
        with patch():
            execute(module)

    _register(name, wrapper)


def instead(name: str, fill: _Execute) -> None:
    """Lets `fill` populate the module `name`, in place of the module's own code."""
    _register(name, lambda module, _: fill(module))


def _register(name: str, wrapper: _Wrapper) -> None:
    if not _WRAPPERS:
        sys.meta_path.insert(0, _Finder())
    _WRAPPERS.setdefault(name, []).append(wrapper)


class _Finder(importlib.abc.MetaPathFinder):
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in _WRAPPERS:
            return None
        for finder in sys.meta_path:
            spec = None if finder is self else finder.find_spec(name, path, target)
            if spec is not None:
                if spec.loader is not None:
                    spec.loader = _Loader(spec.loader, _WRAPPERS[name])
                return spec
        return None


class _Loader(importlib.abc.Loader):
    """A module's own loader, with the wrappers around it in the order they were registered."""

    def __init__(self, loader: importlib.abc.Loader, wrappers: list[_Wrapper]) -> None:
        self._loader = loader
        self._wrappers = wrappers

    def exec_module(self, module: ModuleType) -> None:
        if self._wrappers:
            self._wrappers[0](module, _Loader(self._loader, self._wrappers[1:]).exec_module)
        else:
            self._loader.exec_module(module)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)
