"""Reads gin's global state, and gives a thread its own, so that each model has its own bindings.

A binding's key here is (scope, complete selector, parameter).
"""

import contextlib
import inspect
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from gin import config, config_parser

from mtf_model.compat.patching import replaced

Key = tuple[str, str, str]
Table = dict[tuple[str, str], dict[str, Any]]

# Builders also rely on this lock, since they patch layer objects that threads share.
_LOCK = threading.RLock()


@contextlib.contextmanager
def swapped_in(values: Mapping[Key, Any], operative: Table) -> Iterator[None]:
    """Makes `values` gin's whole configuration in this thread, and records uses in `operative`.

    Other threads keep the user's configuration. What the user's code binds within the context, as
    a metric or a `dataset_fn` might, is copied to the user's configuration at the end.
    """
    table = _as_table(values)
    own = {
        "_CONFIG": table,
        "_OPERATIVE_CONFIG": operative,
        "_IMPORTS": set(),
        "_SINGLETONS": {},
        "_PARSE_CONTEXTS": config._PARSE_CONTEXTS[:1],
        "config_is_locked": lambda: False,
        "_set_config_is_locked": lambda _: None,
    }
    outer = config._CONFIG
    with _LOCK, contextlib.ExitStack() as patches:
        for name, value in own.items():
            patches.enter_context(replaced(config, name, value))
        try:
            yield
        finally:
            for key, value in flattened(table).items():
                if key not in values or values[key] is not value:
                    outer.setdefault(key[:2], {})[key[2]] = value


def global_bindings() -> tuple[dict[Key, Any], frozenset[str]]:
    """Returns what has been bound through gin itself, and the modules imported for it."""
    return flattened(config._CONFIG), frozenset(s.module for s in config._IMPORTS.copy())


def search_paths() -> list[str]:
    return list(config._LOCATION_PREFIXES)


def flattened(table: Table) -> dict[Key, Any]:
    return {
        (*place, name): value
        for place, row in table.copy().items()
        for name, value in row.copy().items()
    }


def render(values: Mapping[Key, Any], imports: Iterable[str]) -> str:
    """Returns a gin file of the bindings that can be written as text."""
    with swapped_in({}, {}):
        writable = {k: v for k, v in values.items() if config._is_literally_representable(v)}
        lines = [f"import {module}" for module in sorted(imports)]
        return "\n".join([*lines, "", config._config_str(_as_table(writable))])


@contextlib.contextmanager
def parsing(
    text: str, stand_in: Callable[[str, list[str]], Any]
) -> Iterator[tuple[Any, Callable[..., None]]]:
    """Yields a text's statements, not yet applied, and a function that executes an import.

    `stand_in` is called with each `@reference`'s name and the complete selectors that it could
    mean. If it returns anything but None, that replaces the reference.
    """

    class Delegate(config.ParserDelegate):  # type: ignore[misc]
        def configurable_reference(self, scoped_selector: str, evaluate: bool) -> Any:
            matches = selectors_matching(scoped_selector.rpartition("/")[2])
            other = stand_in(scoped_selector, matches)
            return other or super().configurable_reference(scoped_selector, evaluate)

    with swapped_in({}, {}), config._parse_scope() as context:
        yield config_parser.ConfigParser(text, Delegate()), context.process_import


def selectors_matching(selector: str) -> list[str]:
    """Returns the complete selectors that a partial one could mean."""
    if config._parse_context()._dynamic_registration:
        with contextlib.suppress(NameError, AttributeError):
            return [config._parse_context().get_configurable(selector).selector]
    return list(config._REGISTRY.matching_selectors(selector))


def selectors() -> list[str]:
    """Returns the complete selector of every configurable."""
    return [selector for selector, _ in config._REGISTRY.items()]


def takes(selector: str, parameter: str) -> bool:
    """Whether gin may bind a parameter of the configurable with this complete selector."""
    found = config._REGISTRY[selector]
    allowed = parameter in (found.allowlist or [parameter]) and parameter not in (
        found.denylist or []
    )
    return allowed and bool(config._might_have_parameter(found.wrapper, parameter))


def parameters_of(selector: str) -> list[str]:
    return list(inspect.signature(config._REGISTRY[selector].wrapped).parameters)


def as_reference(value: Any) -> Any:
    """Replaces the configurables in a value with `@references`, which can be written as gin."""
    if isinstance(value, list | tuple):
        return [as_reference(v) for v in value] if any(map(callable, value)) else value
    found = config._inverse_lookup(value, allow_decorators=False) if callable(value) else None
    return config.ConfigurableReference(found.selector, evaluate=False) if found else value


def _as_table(values: Mapping[Key, Any]) -> Table:
    table: Table = {}
    for (scope, selector, parameter), value in values.items():
        table.setdefault((scope, selector), {})[parameter] = value
    return table
