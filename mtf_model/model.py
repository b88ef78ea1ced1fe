"""`MtfModel`, the front over everything else."""

import functools
import inspect
import itertools
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Concatenate, ParamSpec

import gin
import mesh_tensorflow as mtf

from mtf_model.assembly.loader import ModelLoader
from mtf_model.assembly.output_guard import OutputGuard
from mtf_model.assembly.spec_builder import SpecBuilder
from mtf_model.checkpoint.directory import ModelDirectory, is_one_step
from mtf_model.checkpoint.pretrained import open_pretrained, origin_name
from mtf_model.compat.quiet import quiet_loggers
from mtf_model.config import search_path, selectors
from mtf_model.config.given import Given
from mtf_model.convert import importing
from mtf_model.convert.export import ExportRequest, export
from mtf_model.data.tasks import find_task, is_mixture
from mtf_model.errors import UsageError
from mtf_model.forecast.forecast import Forecast, forecast
from mtf_model.inference import encoding, evaluation, generation, scoring
from mtf_model.inference.decoding import choose_decoding
from mtf_model.plan.settings import Arguments
from mtf_model.system import confinement, storage, text
from mtf_model.system.notices import log
from mtf_model.system.storage import PathLike
from mtf_model.training import lease
from mtf_model.training.report import report
from mtf_model.training.run import Run, RunLength
from mtf_model.training.start import Pretrained, find_start

_Parameters = ParamSpec("_Parameters")


def _taking(
    declared: Callable[_Parameters, object],
) -> Callable[[Callable[..., None]], Callable[Concatenate[Any, _Parameters], None]]:
    """Gives a constructor the signature of a dataclass, for callers, gin and type checkers alike.

    The constructor receives only the arguments that were passed. Those outrank gin, and defaults
    do not.
    """
    signature = inspect.signature(vars(declared)["__init__"])

    def decorate(init: Callable[..., None]) -> Callable[..., None]:
        def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
            passed = signature.bind(self, *args, **kwargs).arguments
            init(passed.pop("self"), passed)

        __init__.__qualname__ = init.__qualname__
        vars(__init__)["__signature__"] = signature
        return __init__

    return decorate


class MtfModel:
    """Trains, evaluates and runs a Mesh TensorFlow transformer that lives in `model_dir`.

    docs/reference.md describes every argument. One that is left out comes from gin, then from the
    model directory, and only then from its default here. The constructor checks the settings, but
    loads no weights, contacts no TPU and creates no file.
    """

    @_taking(Arguments)
    def __init__(self, passed: Mapping[str, Any]) -> None:
        self._directory = ModelDirectory(passed["model_dir"])
        vocabulary = passed.get("vocabulary")
        with quiet_loggers():
            given = Given(passed, passed.get("gin_file"), passed.get("extra_gin_bindings"))
            self._builder = SpecBuilder(self._directory, given, vocabulary)
            self._builder.check()
        self._guard = OutputGuard(self._directory, given, vocabulary)
        self._loader = ModelLoader(self._directory, self._builder)

    @property
    def model_dir(self) -> str:
        return self._directory.path

    @property
    def batch_size(self) -> int:
        """The rows in a global batch. Assign a number or a (method, value) pair to change it."""
        return self._builder.plan().batch_size

    @batch_size.setter
    def batch_size(self, batch_size: int | tuple[str, int]) -> None:
        self._change(batch_size=batch_size)

    @property
    def sequence_length(self) -> dict[str, int]:
        return self._builder.plan().lengths.as_dict()

    @sequence_length.setter
    def sequence_length(self, sequence_length: int | Mapping[str, int]) -> None:
        self._change(sequence_length=sequence_length)

    @property
    def mesh_shape(self) -> Any:
        """The mesh, as an `mtf.Shape`."""
        return mtf.convert_to_shape(list(self._builder.plan().whole_mesh.axes))

    @property
    def layout_rules(self) -> Any:
        """The layout, as `mtf.LayoutRules`."""
        return mtf.LayoutRules(self._builder.plan().mesh.rules)

    # Scripts written for the original read these.
    _model_dir, _batch_size, _sequence_length = model_dir, batch_size, sequence_length
    _mesh_shape, _layout_rules = mesh_shape, layout_rules

    @quiet_loggers()
    def train(
        self,
        mixture_or_task_name: Any,
        steps: int | None = None,
        init_checkpoint: PathLike | None = None,
        split: str = "train",
        *,
        epochs: float | None = None,
    ) -> None:
        """Trains up to the step `steps`, or for `epochs` in all. Called again, it resumes.

        Args:
            mixture_or_task_name: A seqio task or mixture, or its name.
            steps: The step to stop at, counting those of `init_checkpoint` and of earlier runs.
            init_checkpoint: A checkpoint to take the first weights and step from, if `model_dir`
                has none yet.
            split: The split to train on.
            epochs: The passes to make over the split, in place of `steps`.
        """
        length = RunLength(steps, epochs, extra=False)
        self._train(mixture_or_task_name, split, length, self._initial(init_checkpoint))

    @quiet_loggers()
    def finetune(
        self,
        mixture_or_task_name: Any,
        finetune_steps: int | None = None,
        pretrained_model_dir: PathLike | None = None,
        pretrained_checkpoint_step: int | str = -1,
        split: str = "train",
        *,
        epochs: float | None = None,
    ) -> None:
        """Trains for more steps than a pretrained model has had. Called again, it resumes.

        Args:
            mixture_or_task_name: A seqio task or mixture, or its name.
            finetune_steps: The number of extra steps.
            pretrained_model_dir: A model directory, a Hugging Face folder, or a name on the Hub.
            pretrained_checkpoint_step: Which of a directory's checkpoints. -1 is its latest.
            split: The split to train on.
            epochs: The passes to make over the split, in place of `finetune_steps`.
        """
        if pretrained_model_dir is None:
            raise UsageError(
                "finetune needs pretrained_model_dir. Use train to start from scratch."
            )
        pretrained = Pretrained(pretrained_model_dir, pretrained_checkpoint_step)
        self._train(
            mixture_or_task_name, split, RunLength(finetune_steps, epochs, True), pretrained
        )

    @quiet_loggers()
    def import_pretrained(self, source: PathLike, checkpoint_step: int | str = -1) -> None:
        """Saves a Hugging Face model, or another directory's weights, in `model_dir` at step 0."""
        importing.check_is_free(self._directory, source)
        model = open_pretrained(source, checkpoint_step, refresh=True)
        spec = self._builder.prepare(model)
        self._guard.check_saving(spec.vocabularies)
        importing.write_import(self._directory, spec, model, origin_name(source))

    @quiet_loggers()
    def eval(
        self,
        mixture_or_task_name: Any,
        checkpoint_steps: Any = -1,
        summary_dir: PathLike | None = None,
        split: str = "validation",
        eval_with_score: bool = False,
        compute_sequence_length: bool = True,
        *,
        beam_size: int | None = None,
        early_stopping: bool = False,
    ) -> Any:
        """Computes the loss and a task's metrics, and writes them with the predictions.

        Args:
            mixture_or_task_name: A seqio task or mixture, or its name.
            checkpoint_steps: -1 for the latest, a step, "best", a list, "all", or None to go on
                evaluating new checkpoints as they appear.
            summary_dir: Where to write. The default is `<model_dir>/<split>_eval`.
            split: The split to evaluate.
            eval_with_score: Whether the metrics get log-likelihoods in place of predictions.
            compute_sequence_length: Whether to raise the lengths so that no example is cut.
            beam_size: The number of beams. The default is greedy decoding.
            early_stopping: As for `generate`.

        Returns:
            A dict of `step`, `loss` and the metrics, which a mixture names "task/metric". For
            several checkpoints, a list of such dicts.
        """
        provider = find_task(mixture_or_task_name)
        folder = storage.as_path(summary_dir or self._directory.file(f"{split}_eval"))
        obstacle = storage.obstacle_to_writing(folder)
        if not obstacle and confinement.is_inside(folder, self.model_dir):
            obstacle = self._guard.link_among_results(folder, provider)
        if obstacle and summary_dir:
            raise UsageError(
                f"summary_dir={folder!r} cannot be written: {obstacle}. Choose another."
            )
        replaced = self._guard.results_in(folder, provider)
        self._guard.check("summary_dir", replaced, task=provider, split=split)
        examples, all_metrics = None, []
        search = {"beam_size": beam_size, "early_stopping": early_stopping}
        for model in self._loader.each(checkpoint_steps, task=provider):
            examples = examples or evaluation.read_split(model.spec, provider, split)
            if compute_sequence_length:
                model = evaluation.with_room_for(model, examples)
            results = [evaluation.evaluate(model, e, eval_with_score, **search) for e in examples]
            if obstacle:
                log.warning(f"The results are not saved, since {obstacle}. Give a summary_dir.")
            else:
                evaluation.write_results(folder, model.step, results)
            metrics = evaluation.combined(results, is_mixture(provider))
            all_metrics.append({"step": model.step, **metrics})
            if not is_one_step(checkpoint_steps):
                log.info(f"Step {model.step}: {evaluation.in_brief(metrics)}")
        return all_metrics[0] if is_one_step(checkpoint_steps) else all_metrics

    @quiet_loggers()
    def generate(
        self,
        inputs: str | Sequence[str],
        *,
        checkpoint_step: int | str = -1,
        beam_size: int | None = None,
        n_best: int | None = None,
        alpha: float | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        return_scores: bool = False,
        early_stopping: bool = False,
        vocabulary: Any = None,
    ) -> Any:
        """Returns an output for each input, in order. The model stays loaded for the next call.

        Args:
            inputs: Texts, or one text. A language model continues them.
            checkpoint_step: -1 for the latest, a step, or "best".
            beam_size: The number of beams. With neither it nor a temperature, decoding is greedy.
            n_best: How many of the beams to return.
            alpha: The exponent of beam search's length penalty. The default is 0.6.
            temperature: Above 0 to sample. At 1.0 the samples follow the model's probabilities.
            top_k: Sample only among this many of the likeliest tokens.
            top_p: Sample only among the fewest likeliest tokens that hold this much probability.
            seed: Makes sampling repeatable. The default is the model's seed, or else a fresh one.
            return_scores: Whether to return a `Hypothesis` in place of each text.
            early_stopping: Whether a search ends once no live beam would be among the best if it
                ended now. That is far sooner, but may miss a longer output with a better score.
            vocabulary: For a directory that does not keep its own.

        Returns:
            For each input, its text; or its `Hypothesis` with `return_scores`; or with `n_best`,
            a list of `Hypothesis`, best first. For one text as `inputs`, just its result.
        """
        model = self._loader.one(checkpoint_step, vocabulary)
        sampling = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "seed": seed}
        search = {"n_best": n_best, "alpha": alpha, "early_stopping": early_stopping}
        decoding = choose_decoding(model.spec, beam_size=beam_size, **search, **sampling)
        prompts = generation.encode_prompts(model, [inputs] if isinstance(inputs, str) else inputs)
        results: Sequence[Any]
        if n_best or return_scores:
            ranked = generation.hypotheses(model, prompts, decoding)
            results = ranked if n_best else [best for best, *_ in ranked]
        else:
            results = generation.generate(model, prompts, decoding)
        return results[0] if isinstance(inputs, str) else results

    @quiet_loggers()
    def encode(
        self,
        inputs: str | Sequence[str],
        *,
        checkpoint_step: int | str = -1,
        vocabulary: Any = None,
    ) -> Any:
        """Returns the encoder's last hidden states for each input, as float32 [tokens, d_model].

        The arguments are as for `generate`. The last token is the end-of-sequence token.
        """
        model = self._loader.one(checkpoint_step, vocabulary)
        prompts = generation.encode_prompts(model, [inputs] if isinstance(inputs, str) else inputs)
        states = encoding.hidden_states(model, prompts)
        return states[0] if isinstance(inputs, str) else states

    def predict(
        self,
        input_file: PathLike,
        output_file: PathLike,
        checkpoint_steps: Any = -1,
        beam_size: int | None = None,
        temperature: float | None = None,
        keep_top_k: int | None = None,
        vocabulary: Any = None,
        *,
        top_p: float | None = None,
        seed: int | None = None,
        early_stopping: bool = False,
        sentencepiece_model_path: PathLike | None = None,
    ) -> list[str]:
        """Writes one line of `<output_file>-<step>` for each line of `input_file`.

        `checkpoint_steps` is as for `eval`, and the rest as for `generate`.
        `sentencepiece_model_path` is the older name of `vocabulary`.

        Returns:
            The paths that were written.
        """
        lines = text.read_lines(input_file)
        vocabulary = vocabulary or sentencepiece_model_path
        options: dict[str, Any] = {
            "beam_size": beam_size,
            "temperature": temperature,
            "top_k": keep_top_k,
            "top_p": top_p,
            "early_stopping": early_stopping,
        }
        paths = []
        for step in self._directory.select(checkpoint_steps):
            paths.append(f"{storage.as_path(output_file)}-{step}")
            text.check_writable(paths[-1])
            self._guard.check("output_file", paths[-1:], [input_file], vocabulary)
            outputs = self.generate(
                lines, checkpoint_step=step, seed=seed, vocabulary=vocabulary, **options
            )
            text.write_lines(paths[-1], outputs)
        return paths

    @quiet_loggers()
    def score(
        self,
        inputs: scoring.Texts | None = None,
        targets: scoring.Texts | None = None,
        mixture_or_task_name: Any = None,
        mixture_or_task_split: str | None = None,
        scores_file: PathLike | None = None,
        checkpoint_steps: Any = -1,
        vocabulary: Any = None,
    ) -> Any:
        """Computes the log-likelihood of each target, in nats.

        Args:
            inputs: A list of texts, or a file with one to a line. A language model needs none.
            targets: The same: one for each input, several for each, or one for all.
            mixture_or_task_name: A task or mixture to score, in place of `inputs` and `targets`.
            mixture_or_task_split: Its split. The default is "validation".
            scores_file: Where to write `<scores_file>.scores`, `.targets` and `.lengths`. For
                several checkpoints, `-<step>` goes before those endings.
            checkpoint_steps: As for `eval`.
            vocabulary: For a directory that does not keep its own.

        Returns:
            The scores and the targets' texts, as two lists. For several checkpoints, a list of
            such pairs.
        """
        has_task = mixture_or_task_name is not None
        if has_task == (targets is not None) or (has_task and inputs is not None):
            raise UsageError("Give score either inputs and targets, or mixture_or_task_name.")
        provider = find_task(mixture_or_task_name) if has_task else None
        pairs = [] if targets is None else scoring.pair_up(inputs, targets)
        prefix = storage.as_path(scores_file) if scores_file else None
        if prefix:
            text.check_writable(f"{prefix}.scores")
        split_name = mixture_or_task_split or "validation"
        files = [given for given in (inputs, targets) if isinstance(given, str | os.PathLike)]
        results = []
        for model in self._loader.each(checkpoint_steps, vocabulary, provider):
            stem = prefix and (
                prefix if is_one_step(checkpoint_steps) else f"{prefix}-{model.step}"
            )
            written = [f"{stem}.{end}" for end in ("scores", "targets", "lengths") if stem]
            self._guard.check("scores_file", written, files, vocabulary, provider, split_name)
            if provider is None:
                scored = scoring.score_texts(model, pairs)
            else:
                split = evaluation.read_split(model.spec, provider, split_name)
                tokens = list(itertools.chain.from_iterable(task.tokens for task in split))
                scored = scoring.score_tokens(
                    model, tokens, [t for task in split for t in task.targets]
                )
            if stem:
                scored.write(stem)
            results.append((scored.scores, scored.targets))
        return results[0] if is_one_step(checkpoint_steps) else results

    @quiet_loggers()
    def estimator(
        self,
        vocabulary: Any = None,
        init_checkpoint: PathLike | None = None,
        disable_tpu: bool = False,
        score_in_predict_mode: bool = False,
        sequence_length: int | Mapping[str, int] | None = None,
    ) -> Any:
        """Returns a `TPUEstimator` for this model, to be given batches of ids by an `input_fn`.

        Args:
            vocabulary: The default is the model's.
            init_checkpoint: As for `train`.
            disable_tpu: Whether to run on one CPU, whatever the model's hardware.
            score_in_predict_mode: Whether `predict` scores the targets, in place of decoding.
            sequence_length: The lengths of the batches, if they are not the model's.
        """
        from mtf_model.training.estimator import standalone_estimator  # Slow to import.

        self._directory.check_folders()
        start = functools.partial(find_start, self._directory, self._initial(init_checkpoint))
        spec = self._builder.for_estimator(start().model, vocabulary, disable_tpu, sequence_length)
        return standalone_estimator(
            self._directory, spec, start, choose_decoding(spec), score_in_predict_mode
        )

    @quiet_loggers()
    def export(
        self,
        export_dir: PathLike | None = None,
        checkpoint_step: int | str = -1,
        beam_size: int | None = None,
        temperature: float | None = None,
        keep_top_k: int | None = None,
        vocabulary: Any = None,
        eval_with_score: bool = False,
        *,
        format: str = "saved_model",
        program: str | None = None,
        steps: int | None = None,
        sentencepiece_model_path: PathLike | None = None,
    ) -> str:
        """Writes the model for use elsewhere, and returns the folder that holds it.

        Args:
            export_dir: A SavedModel gets a new folder in here, or else in `model_dir`. The other
                formats go straight into it, or else into `<model_dir>/huggingface-<step>` or
                `<model_dir>/stablehlo-<program>-<step>`.
            checkpoint_step: -1 for the latest, a step, or "best".
            beam_size: As for `generate`. An exported program's way of decoding is fixed.
            temperature: The same.
            keep_top_k: The same.
            vocabulary: For a directory that does not keep its own.
            eval_with_score: Whether the export scores targets, in place of decoding.
            format: "saved_model" takes up to `batch_size` texts; "saved_model_ids" takes ids and
                has no custom ops; "huggingface" is a folder for transformers; "stablehlo" is a
                program for JAX alone, on a CPU, a GPU or a TPU.
            program: For "stablehlo": "decode", which is the default, "score" or "train".
            steps: For a train program, the step at which its schedule ends.
            sentencepiece_model_path: The older name of `vocabulary`.
        """
        request = ExportRequest(
            format, beam_size, temperature, keep_top_k, eval_with_score, program, steps
        )
        step, vocabulary = (
            self._directory.nearest(checkpoint_step),
            vocabulary or sentencepiece_model_path,
        )
        return export(self._directory, self._builder, step, vocabulary, export_dir, request)

    @quiet_loggers()
    def plan(
        self,
        *,
        compile: bool = False,
        vocab_size: int | None = None,
        pretrained: PathLike | None = None,
    ) -> Forecast:
        """Returns what training would use, as a dict that prints as a table. It makes no weights.

        A `tpu_topology` that was given applies here even with no `tpu`.

        Args:
            compile: Whether to compile the real step for those devices, and add its figures.
            vocab_size: Stands in for a vocabulary.
            pretrained: The model that would be fine-tuned.
        """
        trained = open_pretrained(pretrained) if pretrained else None
        return forecast(self._builder.for_planning(trained, vocab_size), compile)

    def report(self, output_file: PathLike | None = None) -> Any:
        """Returns a matplotlib Figure of the run's curves, and writes it if given a file's name."""
        return report(self.model_dir, storage.as_path(output_file) if output_file else None)

    def close(self) -> None:
        """Frees the weights and programs that are kept between calls. The model stays usable."""
        self._loader.close()

    def _train(
        self, task: Any, split: str, length: RunLength, pretrained: Pretrained | None
    ) -> None:
        provider = find_task(task)
        self._directory.check_writable()
        lease.refuse_if_held(self.model_dir)
        start = find_start(self._directory, pretrained)
        spec = self._builder.prepare(start.model, task=provider)
        self._guard.check_saving(spec.vocabularies, provider, split)
        self.close()
        Run(self._directory, spec, start).train(provider, split, length)

    def _initial(self, init_checkpoint: PathLike | None) -> Pretrained | None:
        source = init_checkpoint or self._builder.settings().init_checkpoint
        return Pretrained(source) if source else None

    def _change(self, **changes: Any) -> None:
        self._builder.check(**changes)  # A value that is refused leaves the model as it was.
        self._builder.given.arguments.update(changes)


gin.register("MtfModel", module=selectors.MTF_MODEL.rpartition(".")[0])(MtfModel)
# So that a script's own `gin.parse_config_file` finds the presets and t5's files by name.
for _folder in search_path.FOLDERS:
    gin.add_config_file_search_path(_folder)
