"""The flags that say how to decode, derived from the keywords of `generate` of the same names."""

import functools
import typing
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from typing import Any

from mtf_model.cli.model_flags import function_named
from mtf_model.generate import sampling_params
from mtf_model.generate.sampling_params import OPTIONS, TYPES
from mtf_model.io import storage, text

_FLAGS = [name for name, option in OPTIONS.items() if option.metavar]
_OLDER_NAMES = {"top_k": ["--keep_top_k"]}
_READERS = {
    "choices": lambda path: [line for line in text.read_lines(path) if line.strip()],
    "json_schema": lambda path: "\n".join(text.read_lines(path)),
}
_OTHER_WAYS_TO_STOP = {
    "--no_early_stopping": (False, "The opposite of --early_stopping"),
    "--never_stop_early": ("never", "Search until no beam could win at any length"),
}


def add_decoding(parser: ArgumentParser, params: type, has_splits: bool = False) -> None:
    """Adds a flag for each option in one of the classes of `sampling_params`.

    In a command that `has_splits`, `--split` names a part of the data, and is not `--split_inputs`.
    """
    group = parser.add_argument_group("decoding (by default as the model asks, or else greedy)")
    for name in filter(_FLAGS.__contains__, sampling_params.names(params)):
        flags = (f"--{name}", *_OLDER_NAMES.get(name, []))
        if name == "split_inputs" and not has_splits:
            flags += ("--split",)
        group.add_argument(*flags, default=None, help=OPTIONS[name].help, **_form_of(name))
    for flag, (value, meaning) in _OTHER_WAYS_TO_STOP.items():
        group.add_argument(
            flag, dest="early_stopping", action="store_const", const=value, help=meaning
        )


def add_sampling(parser: ArgumentParser) -> None:
    """Adds a flag for each option that GRPO's samples can follow."""
    group = parser.add_argument_group("sampling, with --objective grpo")
    for name in filter(_FLAGS.__contains__, sampling_params.FOR_GRPO):
        group.add_argument(f"--{name}", default=None, help=OPTIONS[name].help, **_form_of(name))


def _form_of(name: str) -> dict[str, Any]:
    """Returns what argparse needs to read an option's value."""
    kinds, metavar = {TYPES[name], *typing.get_args(TYPES[name])}, OPTIONS[name].metavar
    if bool in kinds:
        return {"action": "store_true"}
    if name not in _READERS and Sequence[str] in kinds:
        return {"nargs": "+", "action": "extend", "metavar": metavar}
    return {"type": next((kind for kind in (int, float) if kind in kinds), str), "metavar": metavar}


def given_in(flags: Namespace) -> dict[str, Any]:
    """Returns the keywords for the flags that were given, with the contents of their files."""
    values = {name: getattr(flags, name, None) for name in _FLAGS}
    readers: dict[str, Any] = {
        **_READERS,
        "mbr_utility": functools.partial(function_named, "--mbr_utility"),
    }
    return {
        name: readers[name](value) if name in readers else value
        for name, value in values.items()
        if value is not None
    }


def files_in(flags: Namespace) -> list[str]:
    return [storage.as_path(path) for name in _READERS if (path := getattr(flags, name))]
