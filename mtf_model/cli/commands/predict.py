"""Write one line of output for each line of input."""

import dataclasses
from argparse import ArgumentParser, Namespace

from mtf_model.cli import (
    decoding_flags,
    model_flags,
    output,
)
from mtf_model.system import storage, text


def add_flags(parser: ArgumentParser) -> None:
    model_flags.add_directory(parser)
    parser.add_argument("--input_file", required=True, metavar="FILE", help="- for standard input")
    output.add_output_file(parser)
    decoding_flags.add_decoding(parser, *decoding_flags.NAMES)
    model_flags.add_inference(parser)


def run(flags: Namespace) -> None:
    lines = text.read_lines(flags.input_file)
    model = output.open_for_output(flags, [storage.as_path(flags.input_file)])
    names = ("checkpoint_step", *decoding_flags.NAMES)
    outputs = model.generate(lines, **{name: getattr(flags, name) for name in names})
    if flags.n_best:
        outputs = [output.json_line([dataclasses.asdict(h) for h in best]) for best in outputs]
    output.write(flags, outputs)
