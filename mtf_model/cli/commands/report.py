"""Plot a run's curves."""

import os
from argparse import ArgumentParser, Namespace

from mtf_model.cli import (
    model_flags,
    streams,
)
from mtf_model.system import storage
from mtf_model.training.report import report


def add_flags(parser: ArgumentParser) -> None:
    model_flags.add_directory(parser)
    parser.add_argument(
        "--output_file", metavar="FILE", help=".png, .svg or .pdf. Default: DIR/report.png"
    )


def run(flags: Namespace) -> None:
    path = flags.output_file or os.path.join(flags.model_dir, "report.png")
    report(storage.as_path(flags.model_dir), storage.as_path(path))
    streams.write_lines([path])
