"""The flags of `MtfModel`'s settings, derived from their declarations."""

import argparse
import dataclasses
import re
import typing
from typing import Any

from mtf_model.cli import values
from mtf_model.plan import settings
from mtf_model.plan.declaration import Group, declaration_of, default_text_of


def add_groups(parser: argparse.ArgumentParser, *groups: Group) -> None:
    for group in groups:
        add_group(parser, group)


def add_group(parser: argparse.ArgumentParser, group: Group) -> Any:
    """Adds a section of flags, and returns it, so that a command can add its own there."""
    section = parser.add_argument_group(group.value)
    for name in names_in(group):
        add_flag(section, name)
    return section


def names_in(group: Group) -> list[str]:
    return [name for name, field in settings.FIELDS.items() if declaration_of(field).group is group]


def add_flag(parser: Any, name: str) -> None:
    """Adds one setting's flag. If it is left out its value is None, so gin may still give it."""
    field = settings.FIELDS[name]
    declared, kinds = declaration_of(field), {field.type, *typing.get_args(field.type)}
    options: dict[str, Any] = {"default": None, "help": help_of(field)}
    if bool in kinds:
        parser.add_argument(f"--{name}", action="store_true", **options)
        if field.default is not False:
            options["help"] = f"The opposite of --{name}"
            parser.add_argument(f"--no_{name}", dest=name, action="store_false", **options)
    elif name in values.LISTS:
        parser.add_argument(
            f"--{name}", action="extend", nargs="+", metavar=declared.metavar, **options
        )
    elif declared.choices:
        parser.add_argument(f"--{name}", choices=declared.choices, **options)
    else:
        plain = next((kind for kind in (int, float) if kind in kinds), str)
        read = values.SETTINGS.get(name, plain)
        parser.add_argument(f"--{name}", type=read, metavar=declared.metavar or "N", **options)


def help_of(field: dataclasses.Field[Any]) -> str:
    """Returns a setting's meaning and default as plain text."""
    declared = declaration_of(field)
    default = default_text_of(settings.FIELDS[declared.alias_of or field.name])
    text = declared.help if default in (None, "False") else f"{declared.help}. Default: {default}"
    return re.sub(r'\[(.*?)\]\(.*?\)|[`"]', r"\1", text).replace("%", "%%")


def given_in(flags: argparse.Namespace) -> dict[str, Any]:
    """Returns the constructor's arguments that the flags give."""
    return {k: v for k, v in vars(flags).items() if k in settings.FIELDS and v is not None}
