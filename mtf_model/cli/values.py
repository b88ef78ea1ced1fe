"""Reads the flag values that have a syntax of their own. `MtfModel` checks what they mean."""

import argparse
import ast
from collections.abc import Callable
from typing import Any


def batch_size(text: str) -> int | tuple[str, int]:
    method, _, number = text.rpartition("=")
    size = _integer(number, text, "32 or tokens_per_batch=65536")
    return (method.strip(), size) if method else size


def sequence_length(text: str) -> int | dict[str, int]:
    examples = "512 or inputs=64,targets=16"
    if "=" not in text:
        return _integer(text, text, examples)
    pairs = (part.partition("=") for part in text.split(","))
    return {name.strip(): _integer(number, text, examples) for name, _, number in pairs}


def model_parallelism(text: str) -> Any:
    if text == "auto":
        return text
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError):
        raise _not_like(text, "2, auto or [('batch', None), ('model', [2, 1, 2])]") from None


def checkpoint_step(text: str) -> int | str:
    if text in ("best", "auto"):
        return text
    return _integer(text, text, "1000, -1 for the latest, best or auto")


def _integer(number: str, text: str, examples: str) -> int:
    try:
        return int(number)
    except ValueError:
        raise _not_like(text, examples) from None


def _not_like(text: str, examples: str) -> argparse.ArgumentTypeError:
    return argparse.ArgumentTypeError(f"{text!r} must be like {examples}")


# Their items may hold any separator, so each is a word of the command.
LISTS = ("add_tokens",)
SETTINGS: dict[str, Callable[[str], Any]] = {
    "batch_size": batch_size,
    "model_parallelism": model_parallelism,
    "sequence_length": sequence_length,
}
