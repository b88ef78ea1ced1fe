"""Show a run's curves, its evaluations and its mistakes."""

import os
from argparse import ArgumentParser, Namespace

from mtf_model.cli import model_flags, output
from mtf_model.evaluate.report import Report
from mtf_model.io import storage
from mtf_model.io.messages import log


def add_flags(parser: ArgumentParser) -> None:
    model_flags.add_directory(parser)
    parser.add_argument(
        "--output_file",
        metavar="FILE",
        help="An .html page, or the curves alone as .png, .svg or .pdf. Default: DIR/report.png, "
        "and after an eval DIR/report.html too",
    )


def run(flags: Namespace) -> None:
    report = Report(storage.as_path(flags.model_dir))
    picture, page = (os.path.join(flags.model_dir, f"report.{end}") for end in ("png", "html"))
    path = flags.output_file or (picture if report.records else page)
    report.write(storage.as_path(path))
    if report.evaluations and not flags.output_file and path != page:
        report.write(storage.as_path(page))
        log.info(f"The evaluations and the mistakes are in {page}.")
    elif report.evaluations and not path.lower().endswith(".html"):
        log.info("A picture has the curves alone. Give an .html file for the evaluations too.")
    output.write_lines([path])
