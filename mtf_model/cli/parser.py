"""The list of commands."""

import argparse
import itertools
import re
from collections.abc import Sequence

from mtf_model import __version__
from mtf_model.cli.commands import (
    data,
    evaluate,
    export,
    importing,
    plan,
    predict,
    report,
    score,
    serve,
    train,
    vocabulary,
)
from mtf_model.errors import likeliest

_COMMANDS = {
    "train": train,
    "eval": evaluate,
    "predict": predict,
    "score": score,
    "serve": serve,
    "import": importing,
    "export": export,
    "plan": plan,
    "report": report,
    "vocabulary": vocabulary,
    "data": data,
}


class _Command(argparse.ArgumentParser):
    """Parses one command's flags, and names the flag that an unknown one was probably meant as."""

    def parse_known_args(  # type: ignore[override]
        self, args: Sequence[str] | None = None, namespace: argparse.Namespace | None = None
    ) -> tuple[argparse.Namespace, list[str]]:
        known = re.findall(r"--(\w+)", self.format_usage())
        for argument in itertools.takewhile("--".__ne__, args or ()):
            flag = re.fullmatch(r"--([\w-]+)(=.*)?", argument, re.DOTALL)
            if flag and flag[1] not in (*known, "help"):
                meant = likeliest(flag[1].replace("-", "_"), known)
                hint = f"Did you mean --{meant}?" if meant else f"See {self.prog} --help."
                self.exit(2, f"{self.prog}: error: --{flag[1]} is not one of its flags. {hint}\n")
        return super().parse_known_args(args, namespace)


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="mtf-model",
        description="Train, evaluate and run Mesh TensorFlow transformers such as T5.",
        epilog="For example: mtf-model train --model_dir runs/mine --pretrained "
        "google-t5/t5-small --data train.csv --steps 300. With no command, it takes the flags of "
        "t5_mesh_transformer: see --helpfull.",
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    subparsers = parser.add_subparsers(
        title="commands", metavar="COMMAND", required=True, parser_class=_Command
    )
    for name, module in _COMMANDS.items():
        summary = module.__doc__
        command = subparsers.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        command.set_defaults(run=module.run)
        module.add_flags(command)
    return parser
