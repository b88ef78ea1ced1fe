"""The flags that say how data files are read."""

from argparse import Namespace
from typing import Any

from mtf_model.data.files.reading import NAMES, Reading

DATA_HELP = "A CSV, TSV, JSON or text file, a glob, or INPUTS,TARGETS for parallel files"


def add_reading(parser: Any) -> None:
    add = parser.add_argument
    add(
        "--columns",
        metavar="A,B",
        help="Names or numbers of the inputs' and targets' columns. Default: inputs and targets, "
        "or the two columns of a two-column file",
    )
    add("--template", metavar="TEXT", help="Makes the inputs from columns: 'question: {text}'")
    add("--target_template", metavar="TEXT", help="Makes the targets from columns")
    header = parser.add_mutually_exclusive_group().add_argument
    header("--header", action="store_const", const=True, help="The first row names the columns")
    header(
        "--no_header",
        dest="header",
        action="store_const",
        const=False,
        help="The first row is an example",
    )
    add("--delimiter", metavar="CHARACTER", help="Such as ';' or tab. Default: detected")
    add("--encoding", metavar="NAME", help="Such as cp1252 or shift_jis. Default: detected")


def reading_of(flags: Namespace) -> Reading:
    return Reading(**{name: getattr(flags, name, None) for name in NAMES})
