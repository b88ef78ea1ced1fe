"""What every public call has in common: helpful errors for keywords, and short tracebacks."""

import functools
import inspect
import typing
from collections.abc import Callable, Iterable
from typing import Any, ParamSpec, TypeVar

from mtf_model.compat.quiet import is_verbose, quiet_loggers
from mtf_model.config import settings
from mtf_model.errors import KeywordError, UsageError, likeliest, suggestion

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")


def public(function: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
    """Decorates a function or method that users call.

    A `UsageError` says all that its reader needs, so its traceback ends at the user's own line,
    unless `MTF_MODEL_VERBOSE` is set.
    """

    @functools.wraps(function)
    def call(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Result:
        try:
            _check_keywords(function, kwargs)
            with quiet_loggers():
                return function(*args, **kwargs)
        except UsageError as error:
            if is_verbose():
                raise
            error.__suppress_context__ = error.__cause__ is None
            raise error.with_traceback(None)  # noqa: B904  It is the same error.

    return call


def _check_keywords(function: Callable[..., Any], given: Iterable[str]) -> None:
    if (known := _keywords_of(function)) is None:
        return
    for name in (name for name in given if name not in known):
        where = function.__qualname__.removesuffix(".__init__")
        hint = suggestion(name, known)
        setting = likeliest(name, settings.FIELDS)
        if setting and setting not in known and (setting == name or not hint):
            hint = f" Give it to the model, as in MtfModel(..., {setting}=...)."
        raise KeywordError(f"{name!r} is not a keyword of {where}.{hint}")


@functools.cache
def _keywords_of(function: Callable[..., Any]) -> frozenset[str] | None:
    """Returns the keywords, with those of an unpacked `TypedDict`, or None if any will do."""
    names = set()
    for name, parameter in inspect.signature(function).parameters.items():
        if parameter.kind is not parameter.VAR_KEYWORD:
            names.add(name)
        elif unpacked := typing.get_args(parameter.annotation):
            names.update(unpacked[0].__annotations__)
        else:
            return None
    return frozenset(names - {"self", "cls"})
