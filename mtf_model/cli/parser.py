"""The list of commands."""

import argparse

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


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="mtf-model",
        description="Train, evaluate and run Mesh TensorFlow transformers such as T5.",
        epilog="For example: mtf-model train --model_dir runs/mine --pretrained "
        "google-t5/t5-small --data train.csv --steps 300. With no command, it takes the flags of "
        "t5_mesh_transformer: see --helpfull.",
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, module in _COMMANDS.items():
        summary = module.__doc__
        command = subparsers.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        command.set_defaults(run=module.run)
        module.add_flags(command)
    return parser
