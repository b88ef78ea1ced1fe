"""Makes a mixture from a JSON or TOML file, or from the same description in Python."""

import contextlib
import dataclasses
import glob
import json
import os
import reprlib
import tomllib
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

from mtf_model import limits
from mtf_model.data.file_task import FileTask, check_name
from mtf_model.data.files.read_options import NAMES, ReadOptions
from mtf_model.data.holdout import parse_holdout
from mtf_model.data.mixture import TaskMixture
from mtf_model.errors import UsageError, positive_number, suggestion
from mtf_model.io import storage
from mtf_model.io.text import read_text

SUFFIXES = (".json", ".toml")

_SPLITS = ("train", "validation", "test")
_OF_A_SOURCE = (
    *_SPLITS,
    *NAMES,
    *("objective", "metrics", "validation_share", "validation_seed", "rate"),
)

# Returns a task as it is, or the registered one of a name, and refuses anything else.
FindTask = Callable[[Any], Any]


def read_mixture(path: storage.PathLike, find: FindTask) -> TaskMixture:
    """Reads a mixture's file. The paths in it are relative to its folder."""
    path = storage.as_path(path)
    name, suffix = os.path.splitext(os.path.basename(path))
    if suffix.lower() not in SUFFIXES:
        raise UsageError(f"{path} is not named as a mixture is. Give a .json or a .toml file.")
    text = read_text(path)
    with _within(path):
        try:
            is_json = suffix.lower() == ".json"
            spec = json.loads(text, object_pairs_hook=_unique) if is_json else tomllib.loads(text)
        except (json.JSONDecodeError, tomllib.TOMLDecodeError, RecursionError) as error:
            raise UsageError(f"This is not valid {suffix[1:].upper()}: {error}. Mend it.") from None
        if not isinstance(spec, dict) or not isinstance(spec.get("sources"), dict):
            _check_keys(spec if isinstance(spec, dict) else (), ("sources", "temperature"))
            raise UsageError(
                "A mixture has the key 'sources', which holds each source's settings under its "
                "name. Add that, or give a file of examples with --data or register_task."
            )
        mixture = _mixture(spec, find, os.path.dirname(path))
    return dataclasses.replace(mixture, name=name, path=path)


def mixture_of(given: Any, find: FindTask) -> TaskMixture:
    """Makes a mixture of what a user gave in Python.

    Args:
        given: A list of tasks, their names, or pairs of either and a rate; a dict from either to a
            rate, or from a new name to a source's settings; or a dict with one of those under
            "sources", as a file has.
    """
    is_whole = isinstance(given, Mapping) and "sources" in given
    return _mixture(given if is_whole else {"sources": given}, find, None)


def _mixture(spec: Mapping[str, Any], find: FindTask, folder: str | None) -> TaskMixture:
    _check_keys(spec, ("sources", "temperature"))
    given = spec["sources"]
    if not isinstance(given, Mapping | list | tuple) or not given:
        raise UsageError(f"The mixture's sources are {reprlib.repr(given)}. Give at least one.")
    sources, rates = {}, {}
    for key, settings in given.items() if isinstance(given, Mapping) else map(_as_pair, given):
        settings = settings if isinstance(settings, Mapping) else {"rate": settings}
        with _within(f"The source {reprlib.repr(getattr(key, 'name', key))}"):
            _check_keys(settings, _OF_A_SOURCE)
            is_new = settings.keys() - {"rate"}
            task = _file_task(key, settings, folder) if is_new else find(key)
            if task.name in sources:
                raise UsageError("It is there twice. List it once, or give each its own name.")
            if settings.get("rate") is not None:
                rates[task.name] = positive_number("rate", settings["rate"])
        sources[task.name] = task
        limits.SOURCES.check_total("The mixture", len(given))
    temperature = spec.get("temperature")
    temperature = None if temperature is None else positive_number("temperature", temperature)
    return TaskMixture("+".join(sources), sources, rates, temperature)


def _as_pair(item: Any) -> tuple[Any, Any]:
    """Returns the task and the rate, or None, of an item in a list of sources."""
    if isinstance(item, Mapping):
        raise UsageError(
            f"The source {reprlib.repr(item)} has no name. Give a dict from each source's name to "
            "its settings, or make a task of rows with register_task."
        )
    return tuple(item) if isinstance(item, tuple | list) and len(item) == 2 else (item, None)


def _file_task(name: Any, settings: Mapping[str, Any], folder: str | None) -> FileTask:
    check_name(name)
    files = {split: settings[split] for split in _SPLITS if settings.get(split) is not None}
    if not files:
        raise UsageError(
            "It has settings, and no data. Give 'train' or 'validation', or for a registered task "
            "only a rate."
        )
    if folder is not None:
        files = {split: _located(given, folder) for split, given in files.items()}
    objective, metrics = settings.get("objective"), settings.get("metrics")
    if objective and metrics:
        raise UsageError(f"objective={objective!r} has only a loss. Leave out 'metrics'.")
    if not isinstance(metrics, str | list | tuple | None) and not callable(metrics):
        raise UsageError(f"metrics={metrics!r} must be names, such as ['bleu', 'rouge'].")
    reading = ReadOptions(**{key: settings.get(key) for key in NAMES})
    holdout = parse_holdout(settings.get("validation_share"), settings.get("validation_seed"))
    return FileTask(name, files, reading, metrics, None, objective, holdout)


def _located(given: Any, folder: str) -> Any:
    """Returns a file's value for a split as `register_task` takes it, with paths from `folder`."""
    if isinstance(given, list) and given:
        return [_located(item, folder) for item in given]
    if isinstance(given, dict) and given.keys() == {"inputs", "targets"}:
        return (_located(given["inputs"], folder), _located(given["targets"], folder))
    if not isinstance(given, str) or not given:
        raise UsageError(
            f"{reprlib.repr(given)} is not a path. Give a path, a glob, a list of them, or for "
            "parallel files the keys 'inputs' and 'targets'."
        )
    if not storage.is_local(given):
        return given
    path = os.path.join(folder, storage.as_path(given))
    if storage.exists(path):
        return path
    if given.count(",") == 1:
        return tuple(_located(side, folder) for side in given.split(","))
    # The folder's own name is no pattern, whatever characters it has.
    return os.path.join(glob.escape(folder), storage.as_path(given))


def _check_keys(given: Collection[Any], known: Collection[str]) -> None:
    for key in given:
        if key not in known:
            raise UsageError(
                f"The key {key!r} is unknown.{suggestion(str(key), known)} Use any of: "
                f"{', '.join(known)}."
            )


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Refuses a JSON object with one key twice, of which the first would be lost."""
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise UsageError(f"The key {key!r} is there twice. Rename or remove one.")
        found[key] = value
    return found


@contextlib.contextmanager
def _within(place: str) -> Iterator[None]:
    """Starts any `UsageError` with the place that it is about."""
    try:
        yield
    except UsageError as error:
        raise UsageError(f"{place}: {error}") from None
