"""Print the log-likelihood of each example's targets, in nats."""

from argparse import ArgumentParser, Namespace

from mtf_model.cli import data_flags, model_flags, output
from mtf_model.cli.model_flags import refuse
from mtf_model.compat.quiet import quiet_loggers
from mtf_model.data.files.columns import Example
from mtf_model.data.files.examples import examples_or_errors, paths_in
from mtf_model.errors import UsageError
from mtf_model.generate.resumable import MAX_WINDOW, Row, Rows


def add_flags(parser: ArgumentParser) -> None:
    model_flags.add_directory_or_pretrained(parser)
    output.add_output_file(parser)
    data_flags.add_examples(parser)
    model_flags.add_inference(parser)


def run(flags: Namespace) -> None:
    # These load TensorFlow, which `--help` does without.
    from mtf_model.data.conversations import find_layout
    from mtf_model.evaluate import score_request

    data_flags.apply_saved_templates(flags)
    task, rows = None, None
    reading = data_flags.reading_of(flags)
    is_whole_file = flags.data and flags.validation_share is None and flags.validation_seed is None
    if is_whole_file and not find_layout(flags.data, reading):
        refuse(flags, ("split",), "applies to --task, and not to --data")
        rows = Rows(map(_as_row, examples_or_errors(flags.data, reading)), MAX_WINDOW)
    else:
        task = data_flags.task_of(flags, validation=flags.data)
    workspace = output.open_for_output(flags, paths_in(flags.data or []), task)._workspace
    with quiet_loggers():
        step, destination = flags.checkpoint_step, output.destination(flags)
        if rows:
            score_request.write_scores(workspace.loader.one(step), rows, destination)
        else:
            score_request.write_scores_of_task(workspace, step, task, flags.split, destination)


def _as_row(found: Example | UsageError) -> Row:
    return Row(found if isinstance(found, UsageError) else (found.inputs, found.targets[0]))
