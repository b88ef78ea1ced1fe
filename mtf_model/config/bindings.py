"""A set of gin bindings as a value, apart from gin's global state."""

import contextlib
import copy
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import gin

from mtf_model.config import gin_internals
from mtf_model.config.gin_internals import Key
from mtf_model.errors import UsageError

MACRO = "gin.macro"
_GIN_CONTEXT = "\n  In call to configurable"


class UndefinedMacroError(UsageError):
    pass


class Bindings:
    """Values by (scope, complete selector, parameter). Equal bindings build equal models.

    Attributes:
        imports: The modules that their text imports.
        sources: The files that they were read from, includes among them.
    """

    def __init__(
        self,
        values: Mapping[Key, Any] | None = None,
        imports: Iterable[str] = (),
        sources: Iterable[str] = (),
    ) -> None:
        self.values = dict(values or {})
        self.imports = frozenset(imports)
        self.sources = frozenset(sources)
        self._operative: gin_internals.Table = {}
        # Gin's references compare equal whatever their scope, so the text is compared instead.
        self._text = repr(sorted(self.values.items(), key=lambda item: item[0]))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Bindings) and self._text == other._text

    def __hash__(self) -> int:
        return hash(self._text)

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """Makes these, and no others, gin's bindings for the length of the context."""
        try:
            with gin_internals.swapped_in(self.values, self._operative):
                yield
        except UsageError as error:
            message, gin_added_to_it, _ = str(error).partition(_GIN_CONTEXT)
            if gin_added_to_it:
                raise UsageError(message) from None
            raise

    @property
    def origin(self) -> str:
        """Where the bindings were written, for a message about a bad one."""
        return ", ".join(sorted(self.sources)) or "the gin bindings"

    @contextlib.contextmanager
    def blamed_for(self, subject: str) -> Iterator[None]:
        """Activates the bindings, and turns any error in the context into one that names them."""
        try:
            with self.active():
                yield
        except UsageError:
            raise
        except Exception as error:  # The library takes whatever is bound, and checks nothing.
            cause = " ".join(str(error).partition(_GIN_CONTEXT)[0].split())
            raise UsageError(
                f"{subject} fails as it is configured: {type(error).__name__}: {cause}. Check its "
                f"bindings in {self.origin}."
            ) from error

    def evaluate(self, value: Any) -> Any:
        """Resolves the macros and references in a bound value."""
        for reference in gin.config.iterate_references(value):
            name = "/".join(reference.scopes)
            if (
                reference.configurable.selector == MACRO
                and (name, MACRO, "value") not in self.values
            ):
                raise UndefinedMacroError(
                    f"Gin refers to %{name}, which nothing defines in {self.origin}. Bind it, as "
                    f'in --gin_param "{name} = ...".'
                )
        with self.blamed_for(repr(value)):
            return copy.deepcopy(value)

    def take(self, selector: str, parameter: str, default: Any = None) -> Any:
        """Returns an unscoped parameter's value, and marks it as used, without a call by gin."""
        key = ("", selector, parameter)
        return self._read(key) if key in self.values else default

    def take_macro(self, name: str) -> Any:
        """Returns a macro's value, or None."""
        key = (name, MACRO, "value")
        return self._read(key) if key in self.values else None

    def _read(self, key: Key) -> Any:
        self._operative.setdefault(key[:2], {})[key[2]] = self.values[key]
        return self.evaluate(self.values[key])

    def used(self) -> dict[Key, Any]:
        """Returns every parameter read so far under these bindings, defaults included."""
        return gin_internals.flattened(self._operative)

    def where(self, keep: Callable[[Key], bool]) -> "Bindings":
        kept = {key: value for key, value in self.values.items() if keep(key)}
        return Bindings(kept, self.imports, self.sources)

    def overridden_by(self, higher: "Bindings") -> "Bindings":
        """Returns both sets in one, `higher` winning.

        In gin a scoped binding beats an unscoped one, and an operative config scopes nearly
        everything. Here `higher` wins first, so `SelfAttention.dropout_rate` reaches both stacks.
        Lists of layers are the exception: the unscoped one is the language model's own.
        """

        def survives(key: Key) -> bool:
            scope, selector, parameter = key
            if selector == MACRO or parameter == "layers":
                return True
            parts = scope.split("/")
            wider = ("/".join(parts[:depth]) for depth in range(len(parts)))
            return not any((outer, selector, parameter) in higher.values for outer in wider)

        return Bindings(
            {**self.where(survives).values, **higher.values},
            self.imports | higher.imports,
            self.sources | higher.sources,
        )


def name_of(key: Key) -> str:
    """Returns a key as a person would write it."""
    scope, selector, parameter = key
    if selector == MACRO:
        return scope
    name = f"{selector.rpartition('.')[2]}.{parameter}"
    return f"{scope}/{name}" if scope else name
