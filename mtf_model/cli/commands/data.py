"""Print a file's examples as JSON Lines."""

from argparse import ArgumentParser, Namespace
from collections.abc import Iterator

from mtf_model.cli import (
    data_flags,
    streams,
    task_flags,
)
from mtf_model.data.files.columns import Example
from mtf_model.data.files.examples import describe, read_examples
from mtf_model.data.holdout import Notices, parse_holdout
from mtf_model.system import strict_json
from mtf_model.system.notices import log


def add_flags(parser: ArgumentParser) -> None:
    parser.add_argument("files", nargs="+", metavar="FILE", help=data_flags.DATA_HELP)
    data_flags.add_reading(parser, has_model=False)
    task_flags.add_holdout(parser)


def run(flags: Namespace) -> None:
    streams.require_output()
    holdout = parse_holdout(flags.validation_share, flags.validation_seed)
    examples = read_examples(flags.files, data_flags.reading_of(flags))
    notices: Notices = []
    shown: Iterator[Example] = examples
    if holdout:
        keys = holdout.keys(flags.files, data_flags.reading_of(flags))
        shown = holdout.split(examples, True, describe(flags.files), notices, keys=keys)
    try:
        streams.write_lines(map(_as_json, shown))
    except BrokenPipeError as error:
        examples.throw(error)  # It says how it has read the file so far, and raises this again.
    for notice in notices:
        log.log(*notice)


def _as_json(example: Example) -> str:
    inputs = {} if example.inputs is None else {"inputs": example.inputs}
    answers = example.targets
    return strict_json.one_line({**inputs, "targets": answers if len(answers) > 1 else answers[0]})
