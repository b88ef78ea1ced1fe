"""What is declared about a setting. Its check, flag, gin binding and reference row follow."""

import dataclasses
import enum
import inspect
from collections.abc import Callable, Sequence
from typing import Any, Concatenate, ParamSpec

from mtf_model.errors import one_of

_Parameters = ParamSpec("_Parameters")


class Group(enum.Enum):
    """A section of `--help`. Each command chooses the groups whose flags it takes."""

    MODEL = "model"
    MESH = "mesh and precision"
    HARDWARE = "hardware"
    TRAINING = "training"
    COMPILING = "compiling a train step"
    TUNING = "LoRA, distillation and DPO"
    WATCHING = "watching a run"
    INFERENCE = "inference"


class Kept(enum.Enum):
    """Which later runs take a setting from the model directory that saved it."""

    FOR_THE_RUN = "Later calls on the same directory use it."
    FOR_THE_MODEL = "So does a run that fine-tunes the model in another directory."


@dataclasses.dataclass(frozen=True)
class Declaration:
    """A setting, beyond its name, type and default.

    Attributes:
        help: What it means, in Markdown, for the reference page and for `--help`.
        check: Takes its name and a value that was given, and returns the value to use or raises.
        choices: The values that it may have, in place of a `check`.
        default_text: The default in words, where the value alone would not say it.
        group: Where its flag goes. A setting with no group has no flag.
        metavar: What stands for its value in `--help`.
        kept: Whether a model directory remembers it.
        alias_of: The setting that it is another name for.
    """

    help: str
    check: Callable[[str, Any], Any] | None
    choices: Sequence[str]
    default_text: str | None
    group: Group | None
    metavar: str | None
    kept: Kept | None
    alias_of: str | None

    def checked(self, name: str, value: Any) -> Any:
        if self.choices:
            # A dtype stands for its name.
            return one_of(name, getattr(value, "name", value), self.choices)
        return self.check(name, value) if self.check else value


def setting(
    help: str,
    *,
    default: Any = None,
    check: Callable[[str, Any], Any] | None = None,
    choices: Sequence[str] = (),
    default_text: str | None = None,
    group: Group | None = None,
    metavar: str | None = None,
    kept: Kept | None = None,
    alias_of: str | None = None,
) -> Any:
    """Returns a dataclass field that carries a `Declaration`."""
    declared = Declaration(help, check, choices, default_text, group, metavar, kept, alias_of)
    return dataclasses.field(default=default, metadata={Declaration: declared})


def declaration_of(field: dataclasses.Field[Any]) -> Declaration:
    return field.metadata[Declaration]


def default_text_of(field: dataclasses.Field[Any]) -> str | None:
    """Returns the default as the reference page and `--help` give it, if there is one to give."""
    if declaration_of(field).default_text:
        return declaration_of(field).default_text
    if field.default in (None, (), dataclasses.MISSING):
        return None
    return f'`"{field.default}"`' if isinstance(field.default, str) else str(field.default)


def taking(
    declared: Callable[_Parameters, object],
) -> Callable[[Callable[..., None]], Callable[Concatenate[Any, _Parameters], None]]:
    """Gives a constructor the signature of a dataclass, for callers, gin and type checkers alike.

    The constructor receives only the arguments that were passed. Those override gin, and defaults
    do not.
    """
    signature = inspect.signature(vars(declared)["__init__"])

    def decorate(init: Callable[..., None]) -> Callable[..., None]:
        def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
            passed = signature.bind(self, *args, **kwargs).arguments
            init(passed.pop("self"), passed)

        __init__.__qualname__ = init.__qualname__
        vars(__init__)["__signature__"] = signature
        return __init__

    return decorate
