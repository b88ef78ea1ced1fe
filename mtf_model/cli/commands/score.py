"""Print the log-likelihood of each example's targets, in nats."""

from argparse import ArgumentParser, Namespace
from typing import Any

from mtf_model.cli import (
    data_flags,
    model_flags,
    output,
    task_flags,
)
from mtf_model.cli.model_flags import refuse
from mtf_model.data.files.examples import paths_in, read_examples


def add_flags(parser: ArgumentParser) -> None:
    model_flags.add_directory_or_pretrained(parser)
    output.add_output_file(parser)
    task_flags.add_examples(parser)
    model_flags.add_inference(parser)


def run(flags: Namespace) -> None:
    data_flags.apply_saved_templates(flags)
    what: dict[str, Any]
    if flags.data and flags.validation_share is None and flags.validation_seed is None:
        refuse(flags, ("split",), "applies to --task, and not to --data")
        examples = list(read_examples(flags.data, data_flags.reading_of(flags)))
        inputs = None if examples[0].inputs is None else [example.inputs for example in examples]
        what = {"inputs": inputs, "targets": [example.targets[0] for example in examples]}
        what["template"] = False  # Reading has applied it.
    else:
        what = {
            "mixture_or_task_name": task_flags.task_of(flags, validation=flags.data),
            "mixture_or_task_split": flags.split,
        }
    task = what.get("mixture_or_task_name")
    model = output.open_for_output(flags, paths_in(flags.data or []), task)
    scores, _ = model.score(checkpoint_steps=flags.checkpoint_step, **what)
    output.write(flags, (f"{value:.6f}" for value in scores))
