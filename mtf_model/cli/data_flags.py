"""The flags that name a command's examples and how to read them, and the task that they give."""

import os
import re
from argparse import ArgumentParser, Namespace
from typing import Any

from mtf_model.checkpoint.history import History, read_history
from mtf_model.cli.model_flags import function_named, import_module, refuse
from mtf_model.data import OBJECTIVES
from mtf_model.data.files.examples import list_files
from mtf_model.data.files.formats import without_compression
from mtf_model.data.files.read_options import NAMES, ReadOptions
from mtf_model.data.files.saved_templates import with_saved, with_saved_columns
from mtf_model.data.holdout import parse_holdout
from mtf_model.errors import UsageError
from mtf_model.tokenizers.language_codes import SETTINGS

DATA_HELP = (
    "A CSV, TSV, JSON, Parquet, Arrow, Excel, TMX or text file, a folder, a glob, or "
    "INPUTS,TARGETS for parallel files"
)
_DATA_FLAGS = (
    *NAMES,
    "metrics",
    "validation",
    "validation_share",
    "validation_seed",
    "objective",
    "reward",
)
_VALIDATION_FLAGS = ("validate_every", "metrics", "patience", "best_metric")


def add_reading(parser: Any, has_model: bool = True, has_targets: bool = True) -> None:
    """Adds the flags of `ReadOptions`, less those that a command with no model or targets lacks."""
    add = parser.add_argument
    which = "inputs' and targets' columns" if has_targets else "inputs' column"
    add(
        "--columns",
        metavar="A,B" if has_targets else "A",
        help=f"The {which}, by name or number. Default: as the names say",
    )
    template = parser.add_mutually_exclusive_group().add_argument
    saved = ". Default: the model's. A name chooses among a mixture's" if has_model else ""
    template(
        "--template", metavar="TEXT", help=f"Makes inputs from columns: 'question: {{text}}'{saved}"
    )
    if has_model:
        _add_switch(template, "--no_template", "template", False, "Turn off the model's templates")
    if has_targets:
        add("--target_template", metavar="TEXT", help="Makes targets from columns")
    if has_model:
        add_languages(parser)
    header = parser.add_mutually_exclusive_group().add_argument
    _add_switch(header, "--header", "header", True, "The first row names the columns")
    _add_switch(header, "--no_header", "header", False, "The first row is an example")
    add("--delimiter", metavar="CHARACTER", help="Such as ';' or tab. Default: detected")
    add("--encoding", metavar="NAME", help="Such as cp1252 or shift_jis. Default: detected")


def add_languages(parser: Any) -> None:
    for side, whose in (("source", "inputs'"), ("target", "outputs'")):
        parser.add_argument(
            f"--{side}_language",
            metavar="CODE",
            help=f"A translator's {whose} language, such as de, or a column: '{{lang}}'. "
            "Default: the model's",
        )


def _add_switch(add: Any, flag: str, setting: str, value: Any, help_text: str) -> None:
    add(flag, dest=setting, action="store_const", const=value, help=help_text)


def reading_of(flags: Namespace) -> ReadOptions:
    options = ReadOptions(**{name: getattr(flags, name, None) for name in NAMES})
    reward = _reward_of(flags)
    return reward.reading(options, bool(flags.metrics)) if reward else options


def _reward_of(flags: Namespace) -> Any:
    if not getattr(flags, "reward", None):
        return None
    from mtf_model.data.rewards import Reward

    weights = {}
    for term in flags.reward:
        name, _, weight = term.partition("=")
        scorer = function_named("--reward", name) if ":" in name else name
        try:
            weights[scorer] = float(weight or 1)
        except ValueError:
            raise UsageError(f"--reward {term} must end in a number, as in chrf=0.5.") from None
    return Reward.of(weights)


def apply_saved_templates(flags: Namespace) -> None:
    """Fills in the template and column flags that were left out, from the model's training."""
    if flags.data:
        given = reading_of(flags)
        is_off = given.template == ""
        history = History() if is_off else read_history(flags.model_dir, flags.checkpoint_step)
        options = with_saved_columns(flags.data, given, history.sources)
        options = with_saved(flags.data, options, history.templates)
        flags.template = False if options.is_verbatim else options.template
        for name in ("target_template", "columns", "delimiter", *SETTINGS):
            setattr(flags, name, getattr(options, name))


def add_examples(parser: ArgumentParser) -> Any:
    """Adds the data flags that `train`, `eval` and `score` share, and returns their group."""
    group = parser.add_argument_group("data")
    source = group.add_mutually_exclusive_group(required=True)
    source.add_argument("--data", nargs="+", action="extend", metavar="FILE", help=DATA_HELP)
    source.add_argument("--task", metavar="NAME", help="A seqio task or mixture")
    source.add_argument("--mixture", metavar="FILE", help="A JSON or TOML file of sources to mix")
    group.add_argument(
        "--split", help="The split of --task or --mixture. Default: train, or else validation"
    )
    add_reading(group)
    add_holdout(group)
    return group


def add_holdout(parser: Any) -> None:
    parser.add_argument(
        "--validation_share",
        type=float,
        metavar="SHARE",
        help="The share of --data, such as 0.1, that train holds out. The directory remembers "
        "those rows, and other commands take them. 0 uses every row",
    )
    parser.add_argument(
        "--validation_seed",
        type=int,
        metavar="N",
        help="Decides which rows those are. Default: the run's, or 0",
    )


def add_training_examples(parser: ArgumentParser) -> None:
    group = add_examples(parser)
    group.add_argument(
        "--objective",
        choices=OBJECTIVES,
        help="Pre-train on the plain text of --data. Or with dpo, learn from its prompt, "
        "chosen and rejected columns. Or with grpo, learn from a --reward",
    )
    group.add_argument(
        "--validation", nargs="+", metavar="FILE", help="Data to validate on, with --data"
    )
    add_metrics(group)


def add_metrics(parser: Any) -> None:
    parser.add_argument("--metrics", metavar="A,B", help="Such as bleu,rouge. Default: accuracy")
    parser.add_argument(
        "--reward",
        nargs="+",
        action="extend",
        metavar="NAME[=WEIGHT]",
        help="With --objective grpo: a metric, such as accuracy or chrf, or FILE.py:FUNCTION",
    )


def training_task(flags: Namespace) -> Any:
    given = [name for name in _VALIDATION_FLAGS if getattr(flags, name) not in (None, 0)]
    lacks_data = flags.data and not flags.validation and flags.validation_share is None
    if (
        given
        and lacks_data
        and not any(h.share for h in read_history(flags.model_dir, -1).holdouts)
    ):
        refuse(flags, given, "needs --validation or --validation_share")
    return task_of(flags, train=flags.data, validation=flags.validation)


def task_of(flags: Namespace, **files: Any) -> Any:
    """Returns the name of --task, the --mixture, or a task of the files, named after the first."""
    if flags.task:
        refuse(flags, _DATA_FLAGS, "applies to --data, and not to --task")
        return flags.task
    if flags.mixture is not None:
        refuse(
            flags, _DATA_FLAGS, "applies to --data, and a mixture's file sets it for each source"
        )
        from mtf_model.data.tasks import find_mixture

        for module in flags.module_import:  # It may register a task that the file names.
            import_module(module)
        return find_mixture(flags.mixture)
    refuse(flags, ("split",), "applies to --task, and not to --data")
    options, is_for_training = reading_of(flags), "train" in files
    holdout = parse_holdout(flags.validation_share, flags.validation_seed)
    if holdout and holdout.validates:
        refuse(flags, ("validation",), "cannot go with --validation_share")
        files = {"train": flags.data}
    splits = {split: given for split, given in files.items() if given}
    for given in splits.values():
        list_files(given)
    name = _name_of(flags.data[0], is_for_training)
    from mtf_model.data.file_task import FileTask

    objective = getattr(flags, "objective", None)
    metrics = getattr(flags, "metrics", None) or None
    return FileTask(
        name, splits, options, metrics, None, objective, holdout, reward=_reward_of(flags)
    )


def _name_of(path: str, is_for_training: bool) -> str:
    """Names a task after its file. Results keep the `en` of test.en.csv, to stay apart."""
    file = without_compression(os.path.basename(path.rstrip("/")))
    stem = file.partition(".")[0] if is_for_training else os.path.splitext(file)[0]
    return re.sub(r"\W", "_", stem) or "data"
