"""The checks of single settings. Each takes a name and a value, and returns the value to use."""

import inspect
import os
import re
from typing import Any

from mtf_model.errors import UsageError, is_number, whole_number
from mtf_model.plan import limits

MAX_SEED = 2**31 - 1


def seed(name: str, value: Any) -> int:
    if whole_number(name, value, minimum=0) > MAX_SEED:
        raise UsageError(f"{name}={value} is too large. Use a number from 0 to {MAX_SEED}.")
    return int(value)


def schedule(name: str, value: Any) -> Any:
    factors = value if isinstance(value, list | tuple) else [value]
    if not factors or not all(callable(f) or (is_number(f) and f >= 0) for f in factors):
        raise UsageError(
            f"{name}={value!r} must be a number that is not negative, a function of `step` such "
            "as those in mesh_tensorflow.transformer.learning_rate_schedules, or a list of both "
            "kinds to multiply."
        )
    if isinstance(value, list | tuple):
        return tuple(value)
    return value if callable(value) else float(value)


def function(name: str, value: Any) -> Any:
    if not callable(value):
        raise UsageError(f"{name}={value!r} must be a function or a class, not yet called.")
    return value


def callbacks(name: str, value: Any) -> tuple[Any, ...]:
    listed = tuple(value if isinstance(value, list | tuple) else [value])
    for callback in listed:
        function(name, callback)
        try:
            inspect.signature(callback, follow_wrapped=False).bind({})
        except TypeError:
            raise UsageError(
                f"{name} holds {callback!r}, which cannot be called with one argument. Give it "
                "one parameter, for the dict of a step's metrics."
            ) from None
        except ValueError:  # Some built-in functions do not say what they take.
            continue
    return listed


def variable_filter(name: str, value: Any) -> Any:
    if callable(value):
        return value
    return pattern(name, value, "a regular expression or a function of a variable")


def pattern(name: str, value: Any, kind: str = "a regular expression") -> str:
    try:
        return str(re.compile(value).pattern)
    except (re.error, TypeError) as error:
        raise UsageError(f"{name}={value!r} must be {kind}: {error}.") from None


def share(name: str, value: Any) -> float:
    if not is_number(value) or not 0 <= value <= 1:
        raise UsageError(f"{name}={value!r} must be a number from 0 to 1.")
    return float(value)


def dropout(name: str, value: Any) -> float:
    if not is_number(value) or not 0 <= value < 1:
        raise UsageError(f"{name}={value!r} must be a number from 0 up to, but not including, 1.")
    return float(value)


def words(name: str, value: Any) -> tuple[str, ...]:
    items = _items(value)
    if not items or not all(isinstance(item, str) and item for item in items):
        raise UsageError(f"{name}={value!r} must list one or more names, such as 'q,v'.")
    return tuple(sorted(set(items)))


def blocks(name: str, value: Any) -> tuple[int, ...]:
    items = [
        int(n) if isinstance(n, str) and re.fullmatch("[0-9]{1,9}", n) else n for n in _items(value)
    ]
    if not items:
        raise UsageError(f"{name}={value!r} must list one or more numbers, such as '0,2,5'.")
    limits.LAYERS.check_total(f"The length of {name}", len(items))
    return tuple(index(f"An item of {name}", item) for item in items)


def path(name: str, value: Any) -> Any:
    if not isinstance(value, str | os.PathLike) or not os.fspath(value):
        raise UsageError(f"{name}={value!r} must be a path, or a name on the Hub.")
    return value


def _items(value: Any) -> list[Any]:
    """Returns the items of a list, or of a text that has commas between them."""
    if isinstance(value, str):
        return [item.strip() for item in value.split(",")]
    return list(value) if isinstance(value, list | tuple | range) else []


def devices(name: str, value: Any) -> tuple[str, ...] | None:
    names = value.split(",") if isinstance(value, str) else value
    if not isinstance(names, list | tuple) or not all(isinstance(d, str) for d in names):
        raise UsageError(f"{name}={value!r} must list device names, such as ['gpu:0', 'gpu:1'].")
    return tuple(names) or None


def tokens(name: str, value: Any) -> tuple[str, ...]:
    if not isinstance(value, list | tuple):
        raise UsageError(f"{name}={value!r} must be a list of tokens, such as ['{{', '}}'].")
    limits.ADDED_TOKENS.check_total(name, len(value))
    for token in value:
        if not isinstance(token, str) or not re.fullmatch(r"[^\0\ud800-\udfff]+", token):
            raise UsageError(
                f"{name} holds {token!r}. A token must be Unicode text that is not empty, and has "
                "no null character."
            )
        limits.TOKEN.check_total(f"A token of {name}", len(token))
    return tuple(dict.fromkeys(value))


def index(name: str, value: Any) -> int:
    return whole_number(name, value, minimum=0)


def count_or_all(name: str, value: Any) -> int | None:
    """As in TensorFlow's Saver, 0 means all, and so does None."""
    return whole_number(name, value, minimum=0) or None
