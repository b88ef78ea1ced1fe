"""Make a model directory from a pretrained model."""

from argparse import ArgumentParser, Namespace

from mtf_model.cli import model_flags
from mtf_model.cli.model_flags import PRETRAINED_HELP, open_model


def add_flags(parser: ArgumentParser) -> None:
    parser.add_argument("source", metavar="SOURCE", help=PRETRAINED_HELP)
    model_flags.add_directory(parser)
    model_flags.add_checkpoint(parser)
    for name in ("checkpoint_dtype", "add_tokens", "lora_rank"):
        model_flags.add_flag(parser, name)
    model_flags.add_model(parser)


def run(flags: Namespace) -> None:
    open_model(flags).import_pretrained(flags.source, flags.checkpoint_step)
