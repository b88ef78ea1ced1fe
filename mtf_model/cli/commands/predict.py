"""Write an output for each line of a text file, or for each row of a table."""

import sys
from argparse import ArgumentParser, Namespace

from mtf_model.cli import data_flags, decoding_flags, model_flags, output
from mtf_model.compat.quiet import quiet_loggers
from mtf_model.data.holdout import parse_holdout
from mtf_model.generate import resumable
from mtf_model.generate.sampling_params import GenerateParams
from mtf_model.io import storage


def add_flags(parser: ArgumentParser) -> None:
    model_flags.add_directory_or_pretrained(parser)
    parser.add_argument("--input_file", required=True, metavar="FILE", help="- for standard input")
    output.add_output_file(parser, "A .csv or .jsonl file gets each row's columns too. ")
    group = parser.add_argument_group("data")
    data_flags.add_reading(group, has_targets=False)
    data_flags.add_holdout(group)
    decoding_flags.add_decoding(parser, GenerateParams)
    model_flags.add_inference(parser)


def run(flags: Namespace) -> None:
    from mtf_model.generate import prediction_files  # It loads what `--help` does without.

    holdout = parse_holdout(flags.validation_share, flags.validation_seed)
    options = decoding_flags.given_in(flags)
    if flags.stream:
        model_flags.refuse(flags, ["output_file"], "gets whole outputs, and --stream prints pieces")
    name, step = flags.output_file or "", flags.checkpoint_step
    prediction_files.check_format(name)
    reading = data_flags.reading_of(flags)
    inputs = prediction_files.read_inputs(flags.model_dir, step, flags.input_file, reading, holdout)
    read = [storage.as_path(flags.input_file), *decoding_flags.files_in(flags)]
    workspace = output.open_for_output(flags, read)._workspace
    with quiet_loggers():
        call = (workspace, workspace.loader.one(step), inputs, options)
        if flags.stream:
            for piece in prediction_files.stream_answers(*call):
                output.once(output.write, [piece])
        else:
            is_read_by_a_person = not name and sys.stdout.isatty()
            destination = output.destination(flags)
            failures = prediction_files.write_answers(*call, destination, name, is_read_by_a_person)
            resumable.refuse_failures(failures)
