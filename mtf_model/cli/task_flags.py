"""The flags that name a command's examples, and the task that they give."""

import os
import re
from argparse import ArgumentParser, Namespace
from typing import Any

from mtf_model.cli import data_flags
from mtf_model.cli.model_flags import import_module, refuse
from mtf_model.data import OBJECTIVES
from mtf_model.data.files.examples import list_files
from mtf_model.data.files.reading import NAMES
from mtf_model.data.holdout import parse_holdout

_OF_DATA = (*NAMES, "metrics", "validation", "validation_share", "validation_seed", "objective")


def add_examples(parser: ArgumentParser) -> Any:
    """Adds the section of flags that `eval` and `score` have too, and returns it."""
    group = parser.add_argument_group("data")
    source = group.add_mutually_exclusive_group(required=True)
    source.add_argument(
        "--data", nargs="+", action="extend", metavar="FILE", help=data_flags.DATA_HELP
    )
    source.add_argument("--task", metavar="NAME", help="A seqio task or mixture")
    source.add_argument("--mixture", metavar="FILE", help="A JSON or TOML file of sources to mix")
    group.add_argument(
        "--split", help="The split of --task or --mixture. Default: train, or else validation"
    )
    data_flags.add_reading(group)
    add_holdout(group)
    return group


def add_holdout(parser: Any) -> None:
    parser.add_argument(
        "--validation_share",
        type=float,
        metavar="SHARE",
        help="The share of --data, such as 0.1, that train holds out and other commands then take",
    )
    parser.add_argument(
        "--validation_seed", type=int, metavar="N", help="Decides which rows those are. Default: 0"
    )


def add_training_examples(parser: ArgumentParser) -> None:
    group = add_examples(parser)
    group.add_argument(
        "--objective",
        choices=OBJECTIVES,
        help="Pre-train on the plain text of --data. Or with dpo, learn from its prompt, "
        "chosen and rejected columns",
    )
    group.add_argument(
        "--validation", nargs="+", metavar="FILE", help="Data to validate on, with --data"
    )
    add_metrics(group)


def add_metrics(parser: Any) -> None:
    parser.add_argument("--metrics", metavar="A,B", help="Such as bleu,rouge. Default: accuracy")


def training_task(flags: Namespace) -> Any:
    if flags.data and not flags.validation and flags.validation_share is None:
        refuse(
            flags,
            ("validate_every", "metrics", "patience", "best_metric"),
            "needs --validation or --validation_share",
        )
    return task_of(flags, train=flags.data, validation=flags.validation)


def validates(task: Any) -> bool:
    """Whether what `training_task` returned has data that the user gave to validate on."""
    return not isinstance(task, str) and "validation" in task.splits


def task_of(flags: Namespace, **files: Any) -> Any:
    """Returns the name of --task, the --mixture, or a task of the files, named after the first."""
    if flags.task:
        refuse(flags, _OF_DATA, "applies to --data, and not to --task")
        return flags.task
    if flags.mixture is not None:
        refuse(flags, _OF_DATA, "applies to --data, and a mixture's file sets it for each source")
        from mtf_model.data.tasks import find_mixture

        for module in flags.module_import:  # It may register a task that the file names.
            import_module(module)
        return find_mixture(flags.mixture)
    refuse(flags, ("split",), "applies to --task, and not to --data")
    reading = data_flags.reading_of(flags)
    holdout = parse_holdout(flags.validation_share, flags.validation_seed)
    if holdout and holdout.validates:
        refuse(flags, ("validation",), "cannot go with --validation_share")
        files = {"train": flags.data}
    splits = {split: given for split, given in files.items() if given}
    for given in splits.values():
        list_files(given)
    name = re.sub(r"\W", "_", os.path.basename(flags.data[0]).partition(".")[0]) or "data"
    from mtf_model.data.file_task import FileTask

    objective = getattr(flags, "objective", None)
    metrics = getattr(flags, "metrics", None) or "accuracy"
    return FileTask(name, splits, reading, metrics, None, objective, holdout)
