"""Mixtures of tasks, from a JSON or TOML file or from Python. They do not need seqio."""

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
from mtf_model.errors import UsageError, positive_number, suggestion
from mtf_model.io import storage
from mtf_model.io.text import read_text

# Rates are kept this far above zero, where a very low temperature would round them.
_MIN_RATE = 1e-300

SUFFIXES = (".json", ".toml")

_SPLITS = ("train", "validation", "test")
_SOURCE_KEYS = (
    *_SPLITS,
    *NAMES,
    *("objective", "metrics", "validation_share", "validation_seed", "rate"),
)

# Takes a task or a registered task's name, and returns the task. It refuses anything else.
_FindTask = Callable[[Any], Any]


@dataclasses.dataclass(frozen=True, eq=False)
class TaskMixture:
    """Tasks that are mixed at fixed `rates`, or else by their sizes.

    Attributes:
        sources: File tasks or seqio tasks, by their names.
        rates: The fixed rate of each source, by its name. They need not add up to 1.
        temperature: Without fixed rates, a rate is the source's size to the power 1 / temperature.
        path: The file that describes the mixture, if one does.
    """

    name: str
    sources: Mapping[str, Any]
    rates: Mapping[str, float]
    temperature: float | None = None
    path: str | None = None

    def __post_init__(self) -> None:
        if self.rates and self.temperature is not None:
            raise UsageError(
                f"temperature={self.temperature} sets every rate from the sources' sizes, and "
                f"{next(iter(self.rates))!r} has a fixed rate. Leave out one or the other."
            )
        self._check_rates([name for name, task in self.sources.items() if "train" in task.splits])

    @property
    def tasks(self) -> list[Any]:
        return list(self.sources.values())

    @property
    def splits(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(split for task in self.tasks for split in task.splits))

    def rates_of(self, counters: Mapping[str, Callable[[], int]]) -> list[float]:
        """Returns the rates of some sources, given for each a function that counts its examples."""
        self._check_rates(counters)
        if self.rates:
            return [self.rates[name] for name in counters]
        sizes = [count() for count in counters.values()]
        if self.temperature in (None, 1):
            return list(map(float, sizes))
        powers = [(size / max(sizes)) ** (1 / self.temperature) for size in sizes]
        # The last digits of a power differ from one C library to another, and hosts must agree.
        return [max(float(f"{power:.10g}"), _MIN_RATE) for power in powers]

    def _check_rates(self, names: Collection[str]) -> None:
        if self.rates and (lacking := [name for name in names if name not in self.rates]):
            raise UsageError(
                f"{next(iter(self.rates))!r} has a rate, and {lacking[0]!r} has none. Give every "
                "source that is trained on a rate, or give none to mix them by size."
            )


def read_mixture(path: storage.PathLike, find: _FindTask) -> TaskMixture:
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


def mixture_of(given: Any, find: _FindTask) -> TaskMixture:
    """Makes a mixture of what a user gave in Python.

    Args:
        given: A list of tasks, their names, or pairs of either and a rate; a dict from either to a
            rate, or from a new name to a source's settings; or a dict with one of those under
            "sources", as a file has.
    """
    is_whole = isinstance(given, Mapping) and "sources" in given
    return _mixture(given if is_whole else {"sources": given}, find, None)


def _mixture(spec: Mapping[str, Any], find: _FindTask, folder: str | None) -> TaskMixture:
    _check_keys(spec, ("sources", "temperature"))
    given = spec["sources"]
    if not isinstance(given, Mapping | list | tuple) or not given:
        raise UsageError(f"The mixture's sources are {reprlib.repr(given)}. Give at least one.")
    sources, rates = {}, {}
    for key, settings in given.items() if isinstance(given, Mapping) else map(_as_pair, given):
        settings = settings if isinstance(settings, Mapping) else {"rate": settings}
        with _within(f"The source {reprlib.repr(getattr(key, 'name', key))}"):
            _check_keys(settings, _SOURCE_KEYS)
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
    if not isinstance(metrics, str | list | tuple | None) and not callable(metrics):
        raise UsageError(f"metrics={metrics!r} must be names, such as ['bleu', 'rouge'].")
    options = ReadOptions(**{key: settings.get(key) for key in NAMES})
    holdout = parse_holdout(settings.get("validation_share"), settings.get("validation_seed"))
    return FileTask(name, files, options, metrics, None, objective, holdout)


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
