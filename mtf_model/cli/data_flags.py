"""The flags that say how data files are read."""

from argparse import Namespace
from typing import Any

from mtf_model.checkpoint.history import History, read_history
from mtf_model.data.files.reading import NAMES, Reading
from mtf_model.data.files.saved_templates import with_saved, with_saved_columns

DATA_HELP = (
    "A CSV, TSV, JSON, Parquet, Arrow, Excel, TMX or text file, a glob, or INPUTS,TARGETS for "
    "parallel files"
)


def add_reading(parser: Any, has_model: bool = True, has_targets: bool = True) -> None:
    """Adds the flags of `Reading`, less those that a command with no model or targets lacks."""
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
    header = parser.add_mutually_exclusive_group().add_argument
    _add_switch(header, "--header", "header", True, "The first row names the columns")
    _add_switch(header, "--no_header", "header", False, "The first row is an example")
    add("--delimiter", metavar="CHARACTER", help="Such as ';' or tab. Default: detected")
    add("--encoding", metavar="NAME", help="Such as cp1252 or shift_jis. Default: detected")


def _add_switch(add: Any, flag: str, setting: str, value: Any, help_text: str) -> None:
    add(flag, dest=setting, action="store_const", const=value, help=help_text)


def reading_of(flags: Namespace) -> Reading:
    return Reading(**{name: getattr(flags, name, None) for name in NAMES})


def apply_saved_templates(flags: Namespace) -> None:
    """Sets the flags to the templates and columns for --data, which may be those of training."""
    if flags.data:
        given = reading_of(flags)
        is_off = given.template == ""
        history = History() if is_off else read_history(flags.model_dir, flags.checkpoint_step)
        reading = with_saved_columns(flags.data, given, history.sources)
        reading = with_saved(flags.data, reading, history.templates)
        flags.template = False if reading.is_verbatim else reading.template
        for name in ("target_template", "columns", "delimiter"):
            setattr(flags, name, getattr(reading, name))
