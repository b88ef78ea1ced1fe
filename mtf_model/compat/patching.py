"""Patches another library temporarily, for the calling thread only.

While any thread has an attribute replaced, its module or class holds a `_PerThread` proxy, which
gives each thread its own replacement and all other threads the original. The original goes back
when the last replacement ends.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any


class _Patch:
    """One attribute's original value, and each thread's stack of replacements for it."""

    def __init__(self, holder: Any, name: str) -> None:
        # `getattr` would unwrap a class's static method.
        self.original = vars(holder)[name]
        self.stacks: dict[int, list[Any]] = {}

    def current(self) -> Any:
        return (self.stacks.get(threading.get_ident()) or [self.original])[-1]


class _PerThread:
    """Forwards every use to the calling thread's value. A module's own functions see this proxy."""

    def __init__(self, patch: _Patch) -> None:
        object.__setattr__(self, "current", patch.current)

    def __getattribute__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "current")(), name)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self.__get__(instance, owner)  # Not recursive: this is the value's own `__get__`.


def _forwarding(name: str) -> Callable[..., Any]:
    return lambda proxy, /, *args, **kwargs: getattr(proxy, name)(*args, **kwargs)


# Python looks these up on the type, without calling `__getattribute__`.
for _name in ("call", "contains", "getitem", "setitem", "iter", "len"):
    setattr(_PerThread, f"__{_name}__", _forwarding(f"__{_name}__"))
setattr(_PerThread, "__bool__", lambda p: bool(object.__getattribute__(p, "current")()))  # noqa: B010

_LOCK = threading.RLock()
_PATCHES: dict[Any, dict[str, _Patch]] = {}


@contextlib.contextmanager
def replaced(holder: Any, name: str, replacement: Any) -> Iterator[None]:
    """Replaces a module's attribute or a class's method in this thread, within the context.

    Any other holder is an object of ours that one thread uses at a time, so it is simply changed.
    """
    if not isinstance(holder, ModuleType | type):
        original = getattr(holder, name)
        setattr(holder, name, replacement)
        try:
            yield
        finally:
            setattr(holder, name, original)
        return
    thread = threading.get_ident()
    with _LOCK:
        patch = _PATCHES.get(holder, {}).get(name) or _install(holder, name)
        stack = patch.stacks.setdefault(thread, [])
        stack.append(replacement)
    try:
        yield
    finally:
        with _LOCK:
            stack.pop()
            if not stack:
                del patch.stacks[thread]
            if not patch.stacks:
                _uninstall(holder, name)


def _install(holder: Any, name: str) -> _Patch:
    patch = _PATCHES.setdefault(holder, {})[name] = _Patch(holder, name)
    _set_module_class(holder)
    _store(holder, name, _PerThread(patch))
    return patch


def _uninstall(holder: Any, name: str) -> None:
    _store(holder, name, _PATCHES[holder][name].original)
    del _PATCHES[holder][name]
    _set_module_class(holder)


def _store(holder: Any, name: str, value: Any) -> None:
    if isinstance(holder, ModuleType):
        vars(holder)[name] = value
    else:
        setattr(holder, name, value)


def _set_module_class(holder: Any) -> None:
    if isinstance(holder, ModuleType):
        holder.__class__ = _module_class(frozenset(_PATCHES[holder]))


@functools.cache
def _module_class(names: frozenset[str]) -> type[ModuleType]:
    """Returns a class of module whose attributes of these names read as the thread's own value.

    Code that saves `module.name`, in order to wrap it, must get a function and not the proxy.
    """

    def attribute(name: str) -> property:
        def read(module: ModuleType) -> Any:
            value = vars(module)[name]
            is_proxy = type(value) is _PerThread
            return object.__getattribute__(value, "current")() if is_proxy else value

        def write(module: ModuleType, value: Any) -> None:
            with _LOCK:
                if patch := _PATCHES[module].get(name):
                    patch.original = value
                else:
                    vars(module)[name] = value

        return property(read, write)

    return type("module", (ModuleType,), {n: attribute(n) for n in names}) if names else ModuleType
