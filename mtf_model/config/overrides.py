"""What a user gave one model: arguments, gin bindings, gin files, and gin's global bindings."""

import functools
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from mtf_model.config import gin_internals, reading, selectors, settings
from mtf_model.config.bindings import Bindings
from mtf_model.config.gin_internals import Key
from mtf_model.config.precedence import Request, without_replaced_hardware
from mtf_model.errors import UsageError, one_of


class _GlobalBindings:
    """Gin's global bindings as they stood when a model was made.

    Scripts also bind between the constructor and `train`, so the newest model goes on following
    them. An older model does not, since later bindings are taken to be for the newer one.
    """

    _newest: object = None

    def __init__(self, follows_gin: bool = True) -> None:
        """`follows_gin` is False for a model that we open ourselves, such as a draft model."""
        self._token = object()
        if follows_gin:
            _GlobalBindings._newest = self._token
        self._seen = Bindings(*gin_internals.global_bindings())

    def bindings(self) -> Bindings:
        if self._token is _GlobalBindings._newest:
            values, imports = gin_internals.global_bindings()
            self._seen = Bindings({**self._seen.values, **values}, self._seen.imports | imports)
        return self._seen


class Overrides:
    """The user's arguments, gin files and gin bindings for one model.

    The files and bindings are parsed in the constructor, so that a mistake in them shows at once.
    """

    def __init__(
        self, passed: Mapping[str, Any], gin_files: Any, gin_bindings: Any, follows_gin: bool = True
    ) -> None:
        # None stands for "not given", but for `tpu`, where it is how to ask for no TPU.
        self.arguments = {
            name: value
            for name, value in settings.without_aliases(passed).items()
            if name in settings.NAMES and (value is not None or name == "tpu")
        }
        self._global = _GlobalBindings(follows_gin)
        self._used_elsewhere: frozenset[Key] = frozenset()
        files = map(reading.read_file, _listed("gin_file", gin_files))
        self._files = functools.reduce(Bindings.overridden_by, files, Bindings())
        if gin_bindings is None:
            bound = self._global.bindings().overridden_by(self._files)
            gin_bindings = bound.take(selectors.MTF_MODEL, "extra_gin_bindings")
        lines = "\n".join(_listed("extra_gin_bindings", gin_bindings))
        self._overrides = reading.read(lines, "the gin bindings", reading.Origin.OVERRIDE)
        if passed.get("layers") is not None:
            self._overrides = self._overrides.overridden_by(_as_bindings(passed["layers"]))

    def request(self, defaults: Bindings | None = None, **changes: Any) -> Request:
        """Returns all that was given, with some arguments changed for this call.

        Args:
            defaults: Bindings that were chosen for the user. The gin files override them.
            **changes: The arguments to change.
        """
        arguments = {**self.arguments, **changes}
        global_bindings = self._global.bindings()
        files = without_replaced_hardware(self._files, self.arguments)
        files = defaults.overridden_by(files) if defaults else files
        return Request(arguments, self._overrides, files, global_bindings, self._used_elsewhere)

    @property
    def gin_files(self) -> frozenset[str]:
        """The paths of the gin files that were given, and of those that they include."""
        return self._files.sources | self._overrides.sources

    def note_as_used(self, keys: Iterable[Key]) -> None:
        """Keeps overrides that the caller has acted on from being reported as unused."""
        self._used_elsewhere = frozenset(keys)


def _listed(name: str, value: Any) -> list[str]:
    items = [value] if isinstance(value, str | os.PathLike) else value or []
    if not isinstance(items, Sequence) or not all(isinstance(i, str | os.PathLike) for i in items):
        raise UsageError(f"{name}={value!r} must be a string or a list of strings.")
    return [os.fspath(item) for item in items]


def _as_bindings(layers: Any) -> Bindings:
    """Returns the bindings of `Layers` for a dict such as {"encoder/attention": "flash"}."""
    if not isinstance(layers, Mapping):
        raise UsageError(f"layers={layers!r} must be a dict, such as {{'recompute': 'full'}}.")
    values = {}
    for name, value in layers.items():
        scope, _, option = str(name).rpartition("/")
        one_of("layers' option", option, gin_internals.parameters_of(selectors.LAYERS))
        if scope:
            one_of("layers' stack", scope, ("encoder", "decoder"))
        values[scope, selectors.LAYERS, option] = value
    return Bindings(values)
