"""Write an output for each line of a text file, or for each row of a table."""

import itertools
from argparse import ArgumentParser, Namespace

from mtf_model.cli import (
    data_flags,
    decoding_flags,
    model_flags,
    output,
    streams,
    task_flags,
)
from mtf_model.cli.decoding_flags import CONTROLS, DETAILS, SAMPLING, SEARCH
from mtf_model.data.holdout import parse_holdout
from mtf_model.inference import prediction_files
from mtf_model.system import storage, text


def add_flags(parser: ArgumentParser) -> None:
    model_flags.add_directory_or_pretrained(parser)
    parser.add_argument("--input_file", required=True, metavar="FILE", help="- for standard input")
    output.add_output_file(parser, "A .csv or .jsonl file gets each row's columns too. ")
    group = parser.add_argument_group("data")
    data_flags.add_reading(group, has_targets=False)
    task_flags.add_holdout(group)
    decoding_flags.add_decoding(parser, *SEARCH, *SAMPLING, *DETAILS, "stream", *CONTROLS)
    model_flags.add_inference(parser)


def run(flags: Namespace) -> None:
    holdout = parse_holdout(flags.validation_share, flags.validation_seed)
    options = decoding_flags.given_in(flags)
    if flags.stream:
        model_flags.refuse(flags, ["output_file"], "gets whole outputs, and --stream prints pieces")
    prompts = prediction_files.open_inputs(
        flags.model_dir, flags.input_file, flags.output_file, data_flags.reading_of(flags), holdout
    )
    read = [storage.as_path(flags.input_file), *decoding_flags.files_in(flags)]
    answers = output.open_for_output(flags, read).generate(
        prompts.texts, checkpoint_step=flags.checkpoint_step, template=False, **options
    )
    path, is_detailed = flags.output_file, not options.keys().isdisjoint(DETAILS)
    if flags.stream:
        for piece in itertools.chain.from_iterable(itertools.chain(each, "\n") for each in answers):
            output.once(streams.write, [piece])
    elif path:
        contents = prediction_files.contents(path, prompts, answers, is_detailed)
        output.once(text.write_text, path, contents)
    else:
        output.once(streams.write_lines, prediction_files.lines_of(answers, is_detailed))
