"""Train or fine-tune a model. Run again, it resumes and stops at the same step."""

from argparse import ArgumentParser, Namespace

from mtf_model.cli import data_flags, model_flags
from mtf_model.cli.model_flags import PRETRAINED_HELP, open_model
from mtf_model.config.declaration import Group


def add_flags(parser: ArgumentParser) -> None:
    model_flags.add_directory(parser)
    parser.add_argument("--pretrained", metavar="NAME_OR_DIR", help=PRETRAINED_HELP)
    length = parser.add_mutually_exclusive_group(required=True)
    length.add_argument(
        "--steps",
        type=int,
        metavar="N",
        help="The step to stop at, or extra steps with --pretrained",
    )
    length.add_argument("--epochs", type=float, metavar="N", help="Passes over the data")
    data_flags.add_training_examples(parser)
    model_flags.add_groups(parser, Group.TRAINING, Group.TUNING, Group.WATCHING)
    model_flags.add_model(parser, Group.MESH, Group.COMPILING, Group.HARDWARE)


def run(flags: Namespace) -> None:
    task = data_flags.training_task(flags)
    model, split = open_model(flags), flags.split or "train"
    if flags.pretrained:
        model.finetune(task, flags.steps, flags.pretrained, split=split, epochs=flags.epochs)
    else:
        model.train(task, flags.steps, split=split, epochs=flags.epochs)
