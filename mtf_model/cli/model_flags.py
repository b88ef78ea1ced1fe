"""The flags that describe a model and its hardware, and the `MtfModel` that they give."""

import importlib
import os
import sys
from argparse import Action, ArgumentParser, Namespace
from collections.abc import Iterable
from types import ModuleType
from typing import Any

import mtf_model
from mtf_model.checkpoint.steps import DEFAULT_STEP
from mtf_model.cli import setting_flags, values
from mtf_model.compat import tensorflow_api
from mtf_model.errors import UsageError
from mtf_model.plan import settings
from mtf_model.plan.declaration import Group

PRETRAINED_HELP = "A name on the Hugging Face Hub, its folder, a PEFT folder, or a model directory"


def add_directory(parser: ArgumentParser) -> None:
    parser.add_argument("--model_dir", required=True, metavar="DIR", help="The model's directory")


class _Pretrained(Action):
    """Stores the name as `model_dir` too, which is what messages and file checks go by."""

    def __call__(self, _: Any, flags: Namespace, name: Any, option_string: Any = None) -> None:
        flags.model_dir, flags.from_pretrained = name, True


def add_directory_or_pretrained(parser: ArgumentParser) -> None:
    """Adds the two ways to name a model for a command that only runs it."""
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--model_dir", metavar="DIR", help="The model's directory")
    source.add_argument(
        "--pretrained",
        action=_Pretrained,
        dest="from_pretrained",
        metavar="NAME_OR_DIR",
        help=f"{PRETRAINED_HELP}. It is run where it is, with no import",
    )


def add_checkpoint(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--checkpoint_step",
        type=values.checkpoint_step,
        default=DEFAULT_STEP,
        metavar="STEP",
        help="A step, -1 (the latest) or best. Default: the best after an early stop, or else -1",
    )


def add_model(parser: ArgumentParser, *groups: Group) -> None:
    """Adds the flags that say what the model is, and then those of the groups."""
    add = setting_flags.add_group(parser, Group.MODEL).add_argument
    for flag, name, metavar in (
        ("gin_file", "gin_file", "FILE"),
        ("gin_param", "extra_gin_bindings", "BINDING"),
    ):
        help_text = setting_flags.help_of(settings.FIELDS[name])
        add(f"--{flag}", dest=name, action="append", metavar=metavar, help=help_text)
    add(
        "--module_import",
        action="append",
        default=[],
        metavar="MODULE",
        help="A module that defines tasks or layers",
    )
    setting_flags.add_groups(parser, *groups)


def add_inference(parser: ArgumentParser) -> None:
    """Adds the flags of any command that runs a saved model."""
    add_checkpoint(parser)
    add_model(parser, Group.INFERENCE, Group.MESH, Group.HARDWARE)


def open_model(flags: Namespace) -> Any:
    """Returns the `MtfModel` of the flags. What they omit is left to gin and the directory."""
    for module in flags.module_import:
        import_module(module)
    given = setting_flags.given_in(flags)
    if getattr(flags, "from_pretrained", False):
        return mtf_model.MtfModel.from_pretrained(given.pop("model_dir"), **given)
    return mtf_model.MtfModel(**given)


def import_module(module: str) -> ModuleType:
    """Imports a module by name or by its file, from the current folder too."""
    tensorflow_api.load_whole()
    folder, name = os.path.split(module.removesuffix(".py"))
    sys.path.append(os.path.abspath(folder))
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise UsageError(
            f"--module_import {module} fails: {error}. Give its .py file, or install it."
        ) from None


def refuse(flags: Namespace, names: Iterable[str], reason: str) -> None:
    """Raises if any of the flags was given, since the others leave it nothing to do."""
    for name in names:
        if getattr(flags, name, None) is not None:
            raise UsageError(f"--{name} {reason}. Leave it out, or change the other flags.")
