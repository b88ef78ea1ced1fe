"""The flags that say how data files are read."""

from typing import Any

DATA_HELP = "A CSV, TSV, JSON or text file, a glob, or INPUTS,TARGETS for parallel files"


def add_reading(parser: Any) -> None:
    parser.add_argument(
        "--columns",
        metavar="A,B",
        help="Names or numbers of the inputs' and targets' columns. Default: inputs and targets, "
        "or the two columns of a two-column file",
    )
