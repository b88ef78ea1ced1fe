"""Print the loss and metrics on a file or a task."""

from argparse import ArgumentParser, Namespace
from collections.abc import Iterator, Mapping
from typing import Any

from mtf_model.cli import data_flags, decoding_flags, model_flags, output
from mtf_model.cli.model_flags import open_model
from mtf_model.data.metrics import PER_CLASS
from mtf_model.generate.sampling_params import EvalParams
from mtf_model.io import json_files
from mtf_model.io.messages import aligned


def add_flags(parser: ArgumentParser) -> None:
    model_flags.add_directory_or_pretrained(parser)
    parser.add_argument("--json", action="store_true", help="Print one JSON object")
    parser.add_argument("--summary_dir", metavar="DIR", help="Default: DIR/<split>_eval")
    parser.add_argument("--limit", type=int, metavar="N", help="Only N examples, evenly spaced")
    decoding_flags.add_decoding(parser, EvalParams)
    data = data_flags.add_examples(parser)
    data_flags.add_metrics(data)
    data.add_argument("--objective", choices=["dpo"], help="Compare chosen and rejected answers")
    model_flags.add_inference(parser)


def run(flags: Namespace) -> None:
    output.require_output()
    data_flags.apply_saved_templates(flags)
    task = data_flags.task_of(flags, validation=flags.data)
    metrics = open_model(flags).eval(
        task,
        flags.checkpoint_step,
        flags.summary_dir,
        flags.split or "validation",
        compute_sequence_length=flags.sequence_length is None,
        limit=flags.limit,
        **decoding_flags.given_in(flags),
    )
    lines = [json_files.dumps(metrics)] if flags.json else _tables(metrics)
    output.once(output.write_lines, lines)


def _tables(metrics: Mapping[str, Any]) -> Iterator[str]:
    """Yields a line for each metric, and then a table of the metrics that each class has."""
    by_task: dict[str, dict[str, Any]] = {}
    for name, values in metrics.items():
        if name.endswith(PER_CLASS):
            task, _, metric = name.removesuffix(PER_CLASS).rpartition("/")
            by_task.setdefault(task, {})[metric] = values
    yield from aligned([(k, _figure(v)) for k, v in metrics.items() if not k.endswith(PER_CLASS)])
    for task, columns in by_task.items():
        rows = [
            (_printable(label), *(_figure(values[label]) for values in columns.values()))
            for label in next(iter(columns.values()))
        ]
        yield from ["", *aligned([(f"{task} class".strip(), *columns), *rows])]


def _printable(label: str) -> str:
    """Spells out line breaks and control characters, which a terminal would obey."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in label)


def _figure(value: Any) -> str:
    return f"{value:.4f}" if isinstance(value, float) else _printable(str(value))
