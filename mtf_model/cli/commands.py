"""What each command does. TensorFlow is loaded only once a command's flags and files look right."""

import dataclasses
import importlib
import os
import re
import sys
from argparse import Namespace
from collections.abc import Iterable
from types import ModuleType
from typing import Any

import mtf_model
from mtf_model.cli import streams
from mtf_model.compat import tensorflow_api
from mtf_model.data.files.columns import Example, parse_columns
from mtf_model.data.files.examples import list_files, paths_in, read_examples
from mtf_model.errors import UsageError
from mtf_model.plan import settings
from mtf_model.system import storage, strict_json, text
from mtf_model.training.report import report as plot_run

_CONSTRUCTOR_FLAGS = settings.NAMES | {"vocabulary", "gin_file", "extra_gin_bindings"}
# A plan writes nothing, so it needs only a path at which there can be no model.
_NO_DIRECTORY = os.path.join(os.devnull, "model")


def train(flags: Namespace) -> None:
    if flags.data and not flags.validation:
        _refuse(
            flags, ("validate_every", "metrics", "patience", "best_metric"), "needs --validation"
        )
    if flags.validation and flags.validate_every is None:
        flags.validate_every = (
            flags.save_checkpoints_steps or settings.Settings.save_checkpoints_steps
        )
    task = _task(flags, train=flags.data, validation=flags.validation)
    model, split = open_model(flags), flags.split or "train"
    if flags.pretrained:
        model.finetune(task, flags.steps, flags.pretrained, split=split, epochs=flags.epochs)
    else:
        model.train(task, flags.steps, split=split, epochs=flags.epochs)


def evaluate(flags: Namespace) -> None:
    streams.require_output()
    task = _task(flags, validation=flags.data)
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


def predict(flags: Namespace) -> None:
    lines = text.read_lines(flags.input_file)
    model = _open_for_output(flags, [storage.as_path(flags.input_file)])
    search = ("beam_size", "alpha", "n_best", "early_stopping")
    names = ("checkpoint_step", *search, "temperature", "top_k", "top_p")
    outputs = model.generate(lines, **{name: getattr(flags, name) for name in names})
    if flags.n_best:
        outputs = [_json([dataclasses.asdict(each) for each in best]) for best in outputs]
    _write(flags, outputs)


def score(flags: Namespace) -> None:
    if flags.data:
        _refuse(flags, ("split",), "applies to --task, and not to --data")
        examples = list(read_examples(flags.data, parse_columns(flags.columns)))
        inputs = None if examples[0].inputs is None else [example.inputs for example in examples]
        what = {"inputs": inputs, "targets": [example.targets[0] for example in examples]}
    else:
        what = {"mixture_or_task_name": _task(flags), "mixture_or_task_split": flags.split}
    model = _open_for_output(flags, paths_in(flags.data or []))
    scores, _ = model.score(checkpoint_steps=flags.checkpoint_step, **what)
    _write(flags, (f"{value:.6f}" for value in scores))


def import_model(flags: Namespace) -> None:
    open_model(flags).import_pretrained(flags.source, flags.checkpoint_step)


def export(flags: Namespace) -> None:
    if flags.format != "stablehlo":
        of_the_mesh = ("tpu_topology", "model_parallelism", "mesh_shape", "layout_rules")
        others = ("precision", "weight_dtype", "fully_sharded", "scan_layers")
        _refuse(flags, of_the_mesh + others, "applies only to --format stablehlo")
    decoding = (flags.beam_size, flags.temperature, flags.top_k)
    options = {n: getattr(flags, n) for n in ("eval_with_score", "format", "program", "steps")}
    path = open_model(flags).export(flags.export_dir, flags.checkpoint_step, *decoding, **options)
    streams.write_lines([path])


def plan(flags: Namespace) -> None:
    streams.require_output()
    flags.model_dir = flags.model_dir or _NO_DIRECTORY
    options = {name: getattr(flags, name) for name in ("compile", "vocab_size", "pretrained")}
    forecast = open_model(flags).plan(**options)
    streams.write_lines([strict_json.dumps(forecast) if flags.json else forecast])


def report(flags: Namespace) -> None:
    path = flags.output_file or os.path.join(flags.model_dir, "report.png")
    plot_run(storage.as_path(flags.model_dir), storage.as_path(path))
    streams.write_lines([path])


def vocabulary(flags: Namespace) -> None:
    from mtf_model.data.vocabulary_training import train_vocabulary

    columns = parse_columns(flags.columns)
    train_vocabulary(flags.data, columns, flags.vocab_size, flags.extra_ids, flags.output_file)


def show_data(flags: Namespace) -> None:
    def as_json(example: Example) -> str:
        inputs = {} if example.inputs is None else {"inputs": example.inputs}
        answers = example.targets
        return _json({**inputs, "targets": answers if len(answers) > 1 else answers[0]})

    streams.require_output()
    streams.write_lines(map(as_json, read_examples(flags.files, parse_columns(flags.columns))))


def open_model(flags: Namespace) -> Any:
    """Returns the `MtfModel` of the flags. What they omit is left to gin and the directory."""
    for module in flags.module_import:
        import_module(module)
    given = {k: v for k, v in vars(flags).items() if k in _CONSTRUCTOR_FLAGS and v is not None}
    return mtf_model.MtfModel(flags.model_dir, **given)


def import_module(module: str) -> ModuleType:
    """Imports a module by name or by its file, from the current folder too."""
    tensorflow_api.load_whole()
    folder, name = os.path.split(module.removesuffix(".py"))
    sys.path.append(os.path.abspath(folder))
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise UsageError(
            f"--module_import {module} fails: {error}. Give its .py file, or install it."
        ) from None


def _task(flags: Namespace, **files: Any) -> Any:
    """Returns the name of --task, or a task made of the files and named after the first."""
    if flags.task:
        _refuse(
            flags,
            ("columns", "metrics", "validation", "objective"),
            "applies to --data, and not to --task",
        )
        return flags.task
    _refuse(flags, ("split",), "applies to --task, and not to --data")
    columns = parse_columns(flags.columns)
    for given in filter(None, files.values()):
        list_files(given)
    name = re.sub(r"\W", "_", os.path.basename(flags.data[0]).partition(".")[0]) or "data"
    from mtf_model.data.file_task import FileTask

    splits = {split: given for split, given in files.items() if given}
    return FileTask(
        name, splits, columns, flags.metrics or "accuracy", None, getattr(flags, "objective", None)
    )


def _refuse(flags: Namespace, names: Iterable[str], reason: str) -> None:
    for name in names:
        if getattr(flags, name, None) is not None:
            raise UsageError(f"--{name} {reason}. Leave it out, or change the other flags.")


def _open_for_output(flags: Namespace, data: list[str]) -> Any:
    """Opens the model of a command that writes to --output_file, or else to standard output."""
    if not flags.output_file:
        streams.require_output()
        return open_model(flags)
    flags.output_file = storage.as_path(flags.output_file)
    text.check_writable(flags.output_file)
    model = open_model(flags)
    modules = [getattr(import_module(name), "__file__", None) for name in flags.module_import]
    files = [*data, *filter(None, modules)]
    task, split = getattr(flags, "task", None), getattr(flags, "split", None) or "validation"
    model._guard.check("--output_file", [flags.output_file], files, task=task, split=split)
    return model


def _write(flags: Namespace, lines: Iterable[object]) -> None:
    if flags.output_file:
        text.write_lines(flags.output_file, lines)
    else:
        streams.write_lines(map(text.one_line, lines))


def _json(value: Any) -> str:
    """Returns readable JSON in which no character counts as a line break."""
    written = strict_json.dumps(value, ensure_ascii=False)
    return re.sub("[\x85\u2028\u2029]", lambda match: f"\\u{ord(match[0]):04x}", written)
