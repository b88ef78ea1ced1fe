"""Print the loss and metrics on a file or a task."""

from argparse import ArgumentParser, Namespace

from mtf_model.cli import (
    decoding_flags,
    model_flags,
    streams,
    task_flags,
)
from mtf_model.cli.model_flags import open_model
from mtf_model.system import strict_json


def add_flags(parser: ArgumentParser) -> None:
    model_flags.add_directory(parser)
    parser.add_argument("--json", action="store_true", help="Print one JSON object")
    parser.add_argument("--summary_dir", metavar="DIR", help="Default: DIR/<split>_eval")
    task_flags.add_metrics(task_flags.add_examples(parser))
    decoding_flags.add_decoding(parser, "beam_size", "early_stopping")
    model_flags.add_inference(parser)


def run(flags: Namespace) -> None:
    streams.require_output()
    task = task_flags.task_of(flags, validation=flags.data)
    metrics = open_model(flags).eval(
        task,
        flags.checkpoint_step,
        flags.summary_dir,
        flags.split or "validation",
        compute_sequence_length=flags.sequence_length is None,
        beam_size=flags.beam_size,
        early_stopping=flags.early_stopping,
    )
    if flags.json:
        streams.write_lines([strict_json.dumps(metrics)])
    else:
        width = max(map(len, metrics))
        streams.write_lines(
            f"{name:<{width}}  {f'{value:.4f}' if isinstance(value, float) else value}"
            for name, value in metrics.items()
        )
