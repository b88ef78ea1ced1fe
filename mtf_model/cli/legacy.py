"""Runs `t5_mesh_transformer`'s jobs with `MtfModel`, from its flags or from gin's `utils.run`."""

import contextlib
import importlib
import itertools
import os
import shlex
import sys
from argparse import Namespace
from collections.abc import Callable
from typing import Any

import gin
import seqio
import t5.data
from mesh_tensorflow.transformer import utils as mtf_utils

from mtf_model.checkpoint.directory import ModelDirectory
from mtf_model.cli import model_flags, output
from mtf_model.cli.legacy_flags import API_FLAGS
from mtf_model.config import reading, selectors
from mtf_model.config.bindings import Bindings
from mtf_model.config.overrides import Overrides
from mtf_model.data.files.read_options import ReadOptions
from mtf_model.data.seqio_file_task import SeqioFileTask
from mtf_model.data.seqio_internals import without_metrics
from mtf_model.data.tasks import find_task
from mtf_model.errors import UsageError, one_of
from mtf_model.evaluate.evaluation import in_brief
from mtf_model.io import path_guards, storage
from mtf_model.model import MtfModel

_UTILS = selectors.RUN.rpartition(".")[0]
_TSV_DATASET = "t5.models.mesh_transformer.tsv_dataset_fn"
_MODES = (
    *("train", "eval", "score_eval", "perplexity_eval", "infer"),
    *("score_from_strings", "score_from_dataset", "export", "export_infer", "export_score"),
)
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
        (_model_api if flags.use_model_api else _run_gin_job)(flags, options)
    _record_command(flags.model_dir)


def _run_gin_job(flags: Namespace, options: dict[str, Any]) -> None:
    if stray := [name for name in ("mode", *API_FLAGS) if getattr(flags, name) is not None]:
        raise UsageError(f"--{stray[0]} needs --use_model_api. Add that, or bind utils.run in gin.")
    given = Overrides({}, flags.gin_file, flags.gin_param).request()
    job = _Job(given.files.overridden_by(given.overrides))
    if vocabulary := options.get("vocabulary") or job.vocabulary():
        options["vocabulary"] = vocabulary
    mode = one_of("utils.run.mode", job.run("mode", "train"), _MODES)
    is_new = not ModelDirectory(flags.model_dir).steps()
    if mode == "train" and is_new and job.run("batch_size") is None:
        options["batch_size"] = ("tokens_per_replica", 2048)
    job.do(mode, lambda: job.model(flags.model_dir, options))


class _Job:
    """A job that gin's `utils.run` describes: its mode, its data and its files."""

    def __init__(self, bindings: Bindings) -> None:
        self._bindings = bindings

    def run(self, parameter: str, default: Any = None) -> Any:
        return self._bindings.take(selectors.RUN, parameter, default)

    def model(self, model_dir: str, options: dict[str, Any]) -> MtfModel:
        """Makes the model, which will not report as unused the bindings that were read here."""
        model = MtfModel(model_dir, **options)
        model._workspace.builder.given.note_as_used(self._bindings.used())
        return model

    def vocabulary(self) -> Any:
        """Returns `run.vocabulary`, unless it only says to take the task's."""
        reference = self._bindings.values.get(("", selectors.RUN, "vocabulary"))
        is_the_tasks = isinstance(reference, reading.Unknown) or "get_vocabulary" in repr(reference)
        return None if is_the_tasks else self.run("vocabulary")

    def do(self, mode: str, make_model: Callable[[], MtfModel]) -> None:
        steps, split = self.run("eval_checkpoint_step"), self.run("dataset_split", "train")
        if mode == "train":
            task, last = self._task("train_dataset_fn"), self.run("train_steps")
            model = make_model()
            if not isinstance(last, int):
                with self._bindings.active():
                    last = (last or mtf_utils.auto_train_steps)(
                        model.batch_size, model.sequence_length
                    )
            model.train(task, last, split=split)
        elif mode.endswith("eval"):
            task, folder = (
                self._task("eval_dataset_fn", "train_dataset_fn"),
                self.run("eval_summary_dir"),
            )
            if mode == "perplexity_eval":
                task = _without_metrics(task)
            _show(
                make_model().eval(task, steps, folder, split, eval_with_score=mode == "score_eval")
            )
        elif mode == "infer":
            source = self._needed("decode_from_file", "input_filename")
            target = self._needed("decode_from_file", "output_filename")
            self._bindings.take(f"{_UTILS}.infer_model", "decode_fn")
            make_model().predict(source, target, steps)
        elif mode.startswith("score"):
            what = {"scores_file": self._needed("save_scores", "scores_filename")}
            if mode == "score_from_dataset":
                what.update(mixture_or_task_name=self._task(), mixture_or_task_split=split)
            else:
                what["inputs"] = self._bindings.take(f"{_UTILS}.{mode}", "inputs")
                what["targets"] = self._needed(mode, "targets")
            make_model().score(checkpoint_steps=-1 if steps is None else steps, **what)
        else:
            folder, step = self.run("export_path"), self.run("export_checkpoint_step") or -1
            path = make_model().export(folder, step, eval_with_score=mode == "export_score")
            output.write_lines([path])

    def _task(self, *parameters: str) -> Any:
        """Returns the task that the first of these dataset functions reads, or MIXTURE_NAME."""
        keys = [("", selectors.RUN, parameter) for parameter in parameters]
        function = next(filter(None, map(self._bindings.values.get, keys)), None)
        selector = getattr(getattr(function, "configurable", None), "selector", None)
        for parameter in parameters:
            self.run(parameter)
        if selector == _TSV_DATASET:
            path = self._bindings.take(selector, "filename")
            files = dict.fromkeys(("train", self.run("dataset_split", "train")), path)
            return SeqioFileTask(
                "tsv", files, ReadOptions(("1", "2")), "accuracy", vocabularies=None
            )
        if selector not in (None, selectors.TRAIN_DATASET, selectors.EVAL_DATASET):
            raise UsageError(
                f"The dataset function {function!r} makes its own batches, which this command does "
                "not read. Register its data as a seqio task, or feed it to MtfModel.estimator()."
            )
        name = self._bindings.take(selector or selectors.EVAL_DATASET, "mixture_or_task_name")
        name = name or self._bindings.take_macro("MIXTURE_NAME")
        if not name:
            raise UsageError(
                "Nothing names the data. Add --gin_file=dataset.gin and "
                "--gin_param=\"MIXTURE_NAME = 'my_task'\", or bind tsv_dataset_fn."
            )
        return _named_task(name)

    def _needed(self, function: str, parameter: str) -> Any:
        value = self._bindings.take(f"{_UTILS}.{function}", parameter)
        if value is None or str(value).startswith("/path/to/"):
            raise UsageError(f"This mode needs {function}.{parameter}. Bind it with --gin_param.")
        return value


def _named_task(name: str) -> str:
    """Returns a task's name, after registering t5's own tasks (which is slow) if it is unknown."""
    if name not in (*seqio.TaskRegistry.names(), *seqio.MixtureRegistry.names()):
        importlib.import_module("t5.data.mixtures")
    return name


def _without_metrics(task: Any) -> Any:
    """Returns a copy of a task or mixture for which `eval` decodes nothing."""
    provider = find_task(task)
    copies = [without_metrics(each) for each in seqio.get_subtasks(provider)]
    return (
        seqio.Mixture(provider.name, copies, 1.0)
        if isinstance(provider, seqio.Mixture)
        else copies[0]
    )


def _show(metrics: Any) -> None:
    lines = map(in_brief, metrics if isinstance(metrics, list) else [metrics])
    output.once(output.write_lines, lines)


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
        model.train(_named_task(flags.mixture_or_task), flags.train_steps)
    elif flags.mode == "finetune":
        source = _needed(flags, "pretrained_model_dir")
        model.finetune(_named_task(flags.mixture_or_task), flags.train_steps, source, steps)
    elif flags.mode == "eval":
        _show(
            model.eval(
                _named_task(flags.mixture_or_task), steps, flags.eval_summary_dir, flags.eval_split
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
        output.write_lines([path])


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
        if not path_guards.link_in(folder):
            storage.write(os.path.join(folder, name), shlex.join(sys.argv))
