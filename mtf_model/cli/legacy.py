"""`t5_mesh_transformer`: what its flags ask for, done by `MtfModel`."""

import contextlib
import itertools
import os
import shlex
import sys
from argparse import Namespace
from typing import Any

import gin
import t5.data

from mtf_model.cli import model_flags, streams
from mtf_model.cli.gin_job import named_task, run_gin_job, show
from mtf_model.cli.legacy_flags import API_FLAGS
from mtf_model.config import reading
from mtf_model.errors import UsageError, one_of
from mtf_model.model import MtfModel
from mtf_model.system import confinement, storage

_HARDWARE_FLAGS = (
    "tpu",
    "tpu_job_name",
    "tpu_zone",
    "gcp_project",
    "tpu_topology",
    "model_parallelism",
)


def run(flags: Namespace) -> None:
    for module in flags.module_import:
        model_flags.import_module(module)
    if flags.t5_tfds_data_dir:
        t5.data.set_tfds_data_dir_override(flags.t5_tfds_data_dir)
    t5.data.add_global_cache_dirs(flags.additional_task_cache_dirs)
    for folder in flags.gin_location_prefix:
        gin.add_config_file_search_path(folder)

    names = (*_HARDWARE_FLAGS, "runtime", "precision", "vocabulary")
    options = {name: value for name in names if (value := getattr(flags, name))}
    if not flags.tpu:
        options.setdefault("precision", "float32")  # t5's decoding files bind bfloat16 for a TPU.
    with reading.ignoring(flags.additional_deprecated_gin_references, flags.skip_all_gin_unknowns):
        options.update(gin_file=flags.gin_file, extra_gin_bindings=flags.gin_param)
        (_model_api if flags.use_model_api else run_gin_job)(flags, options)
    _record_command(flags.model_dir)


def _model_api(flags: Namespace, options: dict[str, Any]) -> None:
    if flags.mode is None:
        raise UsageError("--use_model_api needs --mode, such as --mode=finetune.")
    if flags.batch_size:
        options["batch_size"] = flags.batch_size
    has_lengths = flags.input_sequence_length or flags.target_sequence_length
    for name, (_, default) in API_FLAGS.items():
        if getattr(flags, name) is None:
            setattr(flags, name, default)
    if has_lengths:
        options["sequence_length"] = {
            "inputs": flags.input_sequence_length,
            "targets": flags.target_sequence_length,
        }

    way = one_of("--checkpoint_mode", flags.checkpoint_mode, ("all", "latest", "specific"))
    if (way == "specific") != bool(flags.checkpoint_steps):
        raise UsageError(
            "--checkpoint_steps and --checkpoint_mode=specific go together. Give both."
        )
    steps = {"latest": -1, "all": "all", "specific": flags.checkpoint_steps}[way]
    if isinstance(steps, list) and len(steps) == 1:
        (steps,) = steps
    if flags.mode.startswith(("finetune", "export")) and not isinstance(steps, int):
        raise UsageError(f"--mode={flags.mode} takes one checkpoint. Give one step, or the latest.")

    model = MtfModel(flags.model_dir, **options)
    decoding = (flags.beam_size, flags.temperature, flags.keep_top_k)
    if flags.mode == "train":
        model.train(named_task(flags.mixture_or_task), flags.train_steps)
    elif flags.mode == "finetune":
        source = _needed(flags, "pretrained_model_dir")
        model.finetune(named_task(flags.mixture_or_task), flags.train_steps, source, steps)
    elif flags.mode == "eval":
        show(
            model.eval(
                named_task(flags.mixture_or_task), steps, flags.eval_summary_dir, flags.eval_split
            )
        )
    elif flags.mode == "predict":
        model.predict(_needed(flags, "input_file"), _needed(flags, "output_file"), steps, *decoding)
    elif flags.mode == "score":
        files = (flags.input_file or None, _needed(flags, "target_file"))
        model.score(*files, scores_file=_needed(flags, "output_file"), checkpoint_steps=steps)
    else:
        scores = flags.mode == "export_score"
        path = model.export(flags.export_dir, steps, *decoding, eval_with_score=scores)
        streams.write_lines([path])


def _needed(flags: Namespace, name: str) -> Any:
    if not getattr(flags, name):
        raise UsageError(f"--mode={flags.mode} needs --{name}.")
    return getattr(flags, name)


def _record_command(model_dir: str) -> None:
    """Adds the command line to `commands/`, as the original does, if that can be written."""
    folder = os.path.join(model_dir, "commands")
    with contextlib.suppress(OSError):
        taken = storage.names_in(folder)
        names = (f"command.{n}" if n else "command" for n in itertools.count(len(taken)))
        name = next(name for name in names if name not in taken)
        if not confinement.link_in(folder):
            storage.write(os.path.join(folder, name), shlex.join(sys.argv))
