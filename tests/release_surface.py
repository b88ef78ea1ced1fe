"""Describes what programs can be written against: names, arguments, flags, gin names and presets.

Run with a release first on the path, it prints that release's record for `fixtures/`.
"""

import argparse
import importlib
import inspect
import json
from unittest import mock

from mtf_model.cli import legacy_flags
from mtf_model.cli.parser import build_parser

PUBLIC_MODULES = ("mtf_model", "mtf_model.layers", "mtf_model.pipeline")
ALSO_PUBLIC = ("mtf_model.cli.main", "mtf_model.hub.DownloadError", "mtf_model.model.MtfModel")


def parameters(function):
    """Returns the name, kind and default of each parameter. A class of errors has none."""
    try:
        listed = inspect.signature(function).parameters.values()
    except ValueError:
        return []
    return [[p.name, p.kind.name, _default(p.default)] for p in listed]


def _default(value):
    if value is inspect.Parameter.empty:
        return None
    return value.__qualname__ if inspect.isroutine(value) else repr(value)


def callables():
    paths = [f"{m}.{name}" for m in PUBLIC_MODULES for name in importlib.import_module(m).__all__]
    found = {}
    for path in [*paths, *ALSO_PUBLIC]:
        module, _, name = path.rpartition(".")
        value = getattr(importlib.import_module(module), name)
        found[path] = parameters(value) if path not in ALSO_PUBLIC[1:] else []
        for member, item in (
            vars(value).items() if path in paths and isinstance(value, type) else []
        ):
            if not member.startswith("_") and (callable(item) or isinstance(item, property)):
                found[f"{path}.{member}"] = parameters(item) if callable(item) else []
    return found


def flags():
    (commands,) = (a.choices for a in build_parser()._actions if isinstance(a.choices, dict))
    with mock.patch.object(argparse.ArgumentParser, "parse_args", lambda parser, _: parser):
        parsers = {**commands, "t5_mesh_transformer": legacy_flags.parse([])}
    return {
        f"{command} {name}": {
            "nargs": action.nargs,
            "choices": list(action.choices or []),
            "required": action.required,
        }
        for command, parser in parsers.items()
        for action in parser._actions
        for name in action.option_strings or [action.dest]
    }


def gin_names():
    import gin

    callables()  # Imports every module that registers a name.
    return {
        selector: [name for name, *_ in parameters(configurable.wrapped)]
        for selector, configurable in gin.config._REGISTRY.items()
        if selector.startswith(("mtf_model.", "t5.models.mtf_model."))
    }


def presets():
    from mtf_model.config import search_path

    return list(search_path.presets())


if __name__ == "__main__":
    record = {part.__name__: part() for part in (callables, flags, gin_names)}
    parts = [
        f'"{name}": {{\n'
        + ",\n".join(f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in part.items())
        + "\n}"
        for name, part in record.items()
    ]
    print("{" + ",\n".join([*parts, f'"presets": {json.dumps(presets())}']) + "}")
