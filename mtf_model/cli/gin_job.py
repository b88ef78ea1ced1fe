"""The old command's default way: gin's `utils.run` says what to do, and `MtfModel` does it."""

import importlib
from argparse import Namespace
from collections.abc import Callable
from typing import Any

import seqio
from mesh_tensorflow.transformer import utils as mtf_utils

from mtf_model.checkpoint.directory import ModelDirectory
from mtf_model.cli import output, streams
from mtf_model.cli.legacy_flags import API_FLAGS
from mtf_model.compat.seqio_tasks import without_metrics
from mtf_model.config import reading, selectors
from mtf_model.config.bindings import Bindings
from mtf_model.config.given import Given
from mtf_model.data.files.reading import Reading
from mtf_model.data.seqio_file_task import SeqioFileTask
from mtf_model.data.tasks import find_task
from mtf_model.errors import UsageError, one_of
from mtf_model.inference.evaluation import in_brief
from mtf_model.model import MtfModel

_UTILS = selectors.RUN.rpartition(".")[0]
_TSV_DATASET = "t5.models.mesh_transformer.tsv_dataset_fn"
_MODES = (
    *("train", "eval", "score_eval", "perplexity_eval", "infer"),
    *("score_from_strings", "score_from_dataset", "export", "export_infer", "export_score"),
)


def run_gin_job(flags: Namespace, options: dict[str, Any]) -> None:
    if stray := [name for name in ("mode", *API_FLAGS) if getattr(flags, name) is not None]:
        raise UsageError(f"--{stray[0]} needs --use_model_api. Add that, or bind utils.run in gin.")
    given = Given({}, flags.gin_file, flags.gin_param).request()
    job = _Job(given.files.overridden_by(given.overrides))
    if vocabulary := options.get("vocabulary") or job.vocabulary():
        options["vocabulary"] = vocabulary
    mode = one_of("utils.run.mode", job.run("mode", "train"), _MODES)
    is_new = not ModelDirectory(flags.model_dir).steps()
    if mode == "train" and is_new and job.run("batch_size") is None:
        options["batch_size"] = ("tokens_per_replica", 2048)
    job.do(mode, lambda: job.model(flags.model_dir, options))


class _Job:
    """The bindings that say what to do, as against those that describe the model."""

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
            show(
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
            streams.write_lines([path])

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
            return SeqioFileTask("tsv", files, Reading(("1", "2")), "accuracy", vocabularies=None)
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
        return named_task(name)

    def _needed(self, function: str, parameter: str) -> Any:
        value = self._bindings.take(f"{_UTILS}.{function}", parameter)
        if value is None or str(value).startswith("/path/to/"):
            raise UsageError(f"This mode needs {function}.{parameter}. Bind it with --gin_param.")
        return value


def named_task(name: str) -> str:
    """Registers t5's own tasks if they are wanted. That takes seconds, so it is not done always."""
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


def show(metrics: Any) -> None:
    lines = map(in_brief, metrics if isinstance(metrics, list) else [metrics])
    output.once(streams.write_lines, lines)
