"""Finds gin files, and reads gin text into `Bindings` as strictly as its origin calls for.

Published configs name modules and parameters that are long gone. What cannot change the model is
skipped, with one notice. What could is refused by name.
"""

import contextlib
import contextvars
import dataclasses
import difflib
import enum
import functools
import importlib.util
import os
import pathlib
import tokenize
from collections.abc import Callable, Collection, Iterator
from typing import Any, NoReturn

from gin import config_parser

from mtf_model.compat import t5_repairs
from mtf_model.config import allowed, gin_internals, selectors
from mtf_model.config.bindings import MACRO, Bindings
from mtf_model.errors import UsageError, suggestion
from mtf_model.io import path_guards, storage
from mtf_model.io.messages import say_once
from mtf_model.io.text import read_text


def _folder_of(package: str) -> pathlib.Path:
    spec = importlib.util.find_spec(package)
    if spec is None or spec.origin is None:
        raise ModuleNotFoundError(f"{package} is not installed")
    return pathlib.Path(spec.origin).parent


# A wheel carries the checkout's gin/ folder inside the package.
_INSTALLED_PRESETS = _folder_of("mtf_model") / "presets"
PRESETS = (
    _INSTALLED_PRESETS if _INSTALLED_PRESETS.is_dir() else _folder_of("mtf_model").parent / "gin"
)
_T5_FILES = _folder_of("t5") / "models" / "gin"
_MESH_TENSORFLOW_FILES = _folder_of("mesh_tensorflow") / "transformer" / "gin"
FOLDERS = (str(PRESETS), str(_T5_FILES), str(_MESH_TENSORFLOW_FILES))
DEFAULTS = str(_MESH_TENSORFLOW_FILES / "defaults.gin")
# An unknown name that is this similar to a known one is taken for a typo, and refused.
_TYPO_SIMILARITY = 0.88
_IGNORED: contextvars.ContextVar[Callable[[str, bool], bool]] = contextvars.ContextVar(
    "ignored", default=lambda selector, is_known: False
)


def presets() -> list[str]:
    return sorted(path.name for path in PRESETS.glob("*.gin"))


def find(name: str, beside: str | None = None) -> str:
    """Returns the path of a gin file. `.gin` may be left off.

    Args:
        name: A path, or a name on the search path.
        beside: The file that includes it, whose folder is searched as well.
    """
    folders = [*gin_internals.search_paths(), *FOLDERS]
    if beside:
        folders.insert(1, os.path.dirname(beside))
    name = storage.as_path(name)
    candidates = [os.path.join(folder, name) for folder in folders]
    if os.path.dirname(name) in ("gin", "models"):
        candidates.append(str(PRESETS / os.path.basename(name)))
    for path in [name] if not storage.is_local(name) else candidates:
        for found in (path, f"{path}.gin"):
            if found != beside and storage.exists(found) and not storage.is_directory(found):
                return found

    known = presets() + [str(path.relative_to(_T5_FILES)) for path in _T5_FILES.rglob("*.gin")]
    included = f", which {beside} includes," if beside else ""
    raise UsageError(
        f"The gin file {name!r}{included} is not a file, a preset or one of t5's."
        f"{suggestion(name, known)} The presets are: {', '.join(presets())}."
    )


def _find_for_a_directory(name: str, config: str, beside: str) -> str:
    """Returns the path of a file that a directory's `config` includes, directly or not.

    It must be one of the libraries' gin files, or lie in the directory.
    """
    is_a_presets = any(path_guards.is_inside(beside, library) for library in FOLDERS)
    # A Hugging Face model's config is made here, and so has no folder.
    own = [os.path.dirname(config)] if storage.exists(config) and not is_a_presets else []
    file = name.removesuffix(".gin") + ".gin"
    if path_guards.is_relative(name):
        paths = [path_guards.to_read(folder, file) for folder in own]
        paths += [os.path.join(library, file) for library in FOLDERS]
        if os.path.dirname(name) in ("gin", "models"):
            paths.append(str(PRESETS / os.path.basename(file)))
        for path in paths:
            if path != beside and storage.exists(path):
                return path
    raise UsageError(
        f"{beside} includes {name!r}. A directory's config may include only a preset, one of t5's "
        "files, or a .gin file in the directory. Copy it there, or remove the line."
    )


class Origin(enum.Enum):
    """Where gin text comes from. A directory's config may use only what `allowed` lists."""

    OVERRIDE = enum.auto()  # Typed for this run: nothing in it is skipped.
    FILE = enum.auto()
    DIRECTORY = enum.auto()


@dataclasses.dataclass(frozen=True)
class Unknown:
    """A reference to a configurable that is not registered. It is an error only if it is used."""

    name: str
    source: str

    def fail(self, *_: Any, **__: Any) -> NoReturn:
        raise UsageError(
            f"{self.source} refers to @{self.name}, which no imported module defines, or several "
            f"do.{_nearest_selector(self.name)} Import its module first: in Python, with "
            "--module_import, or with a gin binding 'import the_module'."
        )

    def __deepcopy__(self, memo: Any) -> NoReturn:
        """Fails, since gin copies each value as it passes it to a configurable."""
        self.fail()


class _Forbidden(Unknown):
    """A reference that a directory may not make. Published configs hold some, unused."""

    def fail(self, *_: Any, **__: Any) -> NoReturn:
        raise UsageError(
            f"{self.source} refers to @{self.name}, which is no part of a model. A directory's "
            "config may call only layers, optimizers, schedules, preprocessors and what your own "
            "modules define. Remove that binding, or give it yourself with --gin_param."
        )


@contextlib.contextmanager
def ignoring(selectors_to_skip: Collection[str], all_unknown: bool) -> Iterator[None]:
    """Skips bindings that would be refused: of these configurables, or of any that is unknown."""
    token = _IGNORED.set(
        lambda selector, is_known: selector in selectors_to_skip or (all_unknown and not is_known)
    )
    try:
        yield
    finally:
        _IGNORED.reset(token)


def read_file(name: str) -> Bindings:
    path = find(name)
    return read(read_text(path), path, Origin.FILE)


def read(text: str, source: str, origin: Origin) -> Bindings:
    """Returns the bindings in a text. `source` names it in messages."""
    if origin is Origin.DIRECTORY:
        return _read_once(text, source, len(gin_internals.selectors()), True)
    return _Reader(origin).read(text, source)


def read_model(text: str, source: str) -> Bindings:
    """Reads a directory's config without t5's data bindings, for a call that reads no task."""
    with t5_repairs.not_on_demand():
        return _read_once(text, source, len(gin_internals.selectors()), False)


@functools.lru_cache(maxsize=32)
def _read_once(text: str, source: str, configurables: int, with_data: bool) -> Bindings:
    """Parses a text, with a cache. The result depends on which modules have been imported."""
    return _Reader(Origin.DIRECTORY, with_data).read(text, source)


class _Reader:
    def __init__(self, origin: Origin, with_data: bool = True) -> None:
        self._origin, self._with_data = origin, with_data
        self._values: dict[gin_internals.Key, Any] = {}
        self._imports: set[str] = set()
        self._skipped: list[str] = []
        self._sources: set[str] = set()

    def read(self, text: str, source: str) -> Bindings:
        self._read(text, (source,))
        if self._skipped:
            names = ", ".join(dict.fromkeys(self._skipped))
            say_once(f"Skipped in {source}, as unknown here and no part of the model: {names}.")
        return Bindings(self._values, self._imports, self._sources)

    def _read(self, text: str, sources: tuple[str, ...]) -> None:
        source = sources[-1]
        if text.strip():
            self._sources.add(source)
        stand_in = functools.partial(self._stand_in, source=source)
        try:
            with gin_internals.parsing(text, stand_in) as (statements, do_import):
                for statement in statements:
                    if isinstance(statement, config_parser.BindingStatement):
                        self._bind(statement, f"{source}, line {statement.location.line_num}")
                    elif isinstance(statement, config_parser.ImportStatement):
                        self._import(statement, do_import, source)
                    elif isinstance(statement, config_parser.IncludeStatement):
                        path = self._included(statement.filename, sources)
                        if path in sources:
                            raise UsageError(f"{source} includes {path} in a circle. Remove one.")
                        self._read(read_text(path), (*sources, path))
        except (SyntaxError, tokenize.TokenError) as error:
            line = getattr(error, "lineno", None)
            shown = (getattr(error, "text", None) or text.strip()[-80:]).strip()
            raise UsageError(
                f"{source}{f', line {line},' if line else ''} is not valid gin: {shown!r} "
                f"({str(error.args[0]).splitlines()[0].rstrip('.')}). Write `name = value`, with "
                "quotes around text."
            ) from None

    def _included(self, name: str, sources: tuple[str, ...]) -> str:
        if self._origin is Origin.DIRECTORY:
            return _find_for_a_directory(name, config=sources[0], beside=sources[-1])
        return find(name, beside=sources[-1])

    def _stand_in(self, name: str, matches: list[str], source: str) -> Unknown | None:
        if len(matches) == 1:
            is_allowed = self._origin is not Origin.DIRECTORY or allowed.may_call(matches[0])
            return None if is_allowed else _Forbidden(name, source)
        reference = Unknown(name, source)
        if self._origin is Origin.OVERRIDE:
            reference.fail()
        return reference

    def _import(self, statement: Any, do_import: Callable[..., None], source: str) -> None:
        module = statement.module
        if self._origin is Origin.DIRECTORY and not allowed.may_import(module):
            return
        if not self._with_data and module.startswith("t5."):
            return
        try:
            do_import(statement)
        except ImportError as error:
            if self._origin is Origin.OVERRIDE:
                raise UsageError(
                    f"{source} imports {module}, which fails: {error}. Install it, or put its "
                    "folder on PYTHONPATH."
                ) from None
            self._skipped.append(f"import {module}")
        else:
            if not statement.is_from:
                self._imports.add(module)

    def _bind(self, statement: Any, where: str) -> None:
        scope, selector, parameter, value, _ = statement
        if not parameter:
            self._values["/".join(filter(None, [scope, selector])), MACRO, "value"] = value
            return
        matches = gin_internals.selectors_matching(selector)
        if len(matches) == 1 and gin_internals.takes(matches[0], parameter):
            if self._origin is not Origin.DIRECTORY or allowed.may_bind(matches[0]):
                self._values[scope, matches[0], parameter] = value
            return

        if not matches:
            problem = f"there is no configurable named {selector!r}."
            hint = _nearest_selector(selector)
            matters = self._origin is Origin.FILE and bool(
                _nearest_selector(selector, _TYPO_SIMILARITY)
            )
        elif len(matches) > 1:
            problem, hint = f"{selector!r} could be any of {matches}.", ""
            matters = all(map(selectors.is_about_the_model, matches))
        else:
            known = gin_internals.parameters_of(matches[0])
            problem, hint = (
                f"{selector} has no parameter {parameter!r}.",
                suggestion(parameter, known),
            )
            is_typo = bool(difflib.get_close_matches(parameter, known, cutoff=_TYPO_SIMILARITY))
            # A retired option that was switched off changes nothing by being gone.
            matters = (self._origin is Origin.FILE and is_typo) or (
                selectors.is_about_the_model(matches[0]) and value not in (None, False, "", [])
            )
        is_ignored = _IGNORED.get()(selector, bool(matches))
        if (matters or self._origin is Origin.OVERRIDE) and not is_ignored:
            raise UsageError(
                f"{where} binds {selector}.{parameter} = {value!r}, but {problem}{hint} Correct "
                "the binding, or remove it if the model does not depend on it."
            )
        if matches or self._with_data:
            self._skipped.append(f"{selector}.{parameter}" if matches else selector)


def _nearest_selector(selector: str, cutoff: float = 0.6) -> str:
    last = selector.rpartition("/")[2].rpartition(".")[2]
    known = {name.rpartition(".")[2] for name in gin_internals.selectors()} - {last}
    return suggestion(last, difflib.get_close_matches(last, known, cutoff=cutoff))
