"""Validation during a run: the metrics, the best step so far, and when to give up."""

import numbers
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from mtf_model.assembly.loaded_model import LoadedModel, ProgramCache
from mtf_model.assembly.spec import ModelSpec
from mtf_model.data.metrics import PER_CLASS
from mtf_model.data.tasks import is_mixture
from mtf_model.errors import UsageError, is_number, suggestion
from mtf_model.graph.weights import Weights
from mtf_model.inference import evaluation
from mtf_model.inference.decoding import choose_decoding
from mtf_model.inference.engine import Output
from mtf_model.system.notices import log
from mtf_model.vocabulary.tokenizing import Tokenizer

_COUNTS = ("examples", "tokens")


class Validation:
    """Evaluates a split every `every` steps. Making one refuses what could be known to fail.

    Attributes:
        best: The `step`, `metric` and `value` of the best validation so far, across resumes.
    """

    def __init__(
        self, spec: ModelSpec, provider: Any, model_dir: str, best: Mapping[str, Any] | None
    ) -> None:
        settings = spec.settings
        assert settings.validate_every
        if spec.plan.runtime == "estimator" and settings.tpu:
            raise UsageError(
                f"validate_every={settings.validate_every} needs a second session, and a TPU under "
                "the estimator runtime takes one. Use runtime='xla' on the TPU VM, or run eval "
                "with checkpoint_steps=None on another machine."
            )
        self.every = settings.validate_every
        self._metric, self._patience = settings.best_metric, settings.patience
        is_comparable = best and best["metric"] == self._metric and is_number(best["value"])
        self.best = best if is_comparable else None
        self._split = evaluation.read_split(spec, provider, settings.validation_split)
        self._spec = spec.with_lengths(evaluation.lengths_for(spec, self._split))
        self._is_mixture = is_mixture(provider)
        self._programs = ProgramCache(model_dir, announce=False)
        rehearsed = [self._rehearsed(examples) for examples in self._split]
        if spec.has_pairs:
            rehearsed[0].metrics[evaluation.PREFERENCE_ACCURACY] = 0.0
        self._metrics_of(rehearsed)

    def run(self, step: int, state: Weights) -> dict[str, Any]:
        """Returns the metrics, each named `validation_...`, and updates `best`."""
        model = LoadedModel(self._spec, state, step, self._programs)
        metrics = self._metrics_of([evaluation.evaluate(model, each) for each in self._split])
        log.info(f"Validation at step {step}: {evaluation.in_brief(metrics)}")
        sign = -1 if self._metric.endswith(("loss", "_edit", "unknown_labels")) else 1
        value = metrics[self._metric]
        if not is_number(value):
            log.warning(f"{self._metric} is {value} at step {step}, so that step is not the best.")
        elif self.best is None or sign * value > sign * self.best["value"]:
            self.best = {"step": step, "metric": self._metric, "value": value}
        return {f"validation_{name}": value for name, value in metrics.items()}

    def has_stalled(self, step: int) -> bool:
        """Whether `patience` validations in a row, up to this step, have brought no new best."""
        if self._patience is None or self.best is None:
            return False
        return bool(step // self.every - self.best["step"] // self.every >= self._patience)

    def close(self) -> None:
        self._programs.close()

    def _metrics_of(self, results: Sequence[evaluation.TaskResult]) -> dict[str, Any]:
        """Returns the results as one dict, which must have a number for the best metric."""
        metrics = evaluation.combined(results, self._is_mixture)
        metrics = {
            name: value
            for name, value in metrics.items()
            if name.rpartition("/")[2] not in _COUNTS and not name.endswith(PER_CLASS)
        }
        if self._metric not in metrics:
            raise UsageError(
                f"best_metric={self._metric!r} is not among the task's metrics, {list(metrics)}."
                f"{suggestion(self._metric, metrics)}"
            )
        if not isinstance(value := metrics[self._metric], numbers.Real):
            raise UsageError(
                f"best_metric={self._metric!r} is a {type(value).__name__}, and only a number can "
                "rank steps. Choose another metric."
            )
        return metrics

    def _rehearsed(self, examples: evaluation.TaskExamples) -> evaluation.TaskResult:
        """Computes a task's metrics with no model: its targets stand in for the outputs."""
        spec, tokens = self._spec, examples.tokens
        spec.shaper().shape(tokens[0])
        outputs = []
        if examples.needs_outputs:
            choose_decoding(spec)
            tokenizer = Tokenizer(spec.vocabularies)
            outputs = [tokenizer.decode(example["targets"]) for example in tokens]
        counts = [len(example["targets"]) for example in tokens]
        scores = [-float(count) for count in counts]
        pairs = zip(tokens, scores, strict=True) if outputs else ()
        decoded = [Output(example["targets"].tolist(), score) for example, score in pairs]
        # A sound metric may fail on outputs that are all right, so wrong ones are tried as well.
        for shift in (0, 1):
            tried, ids = outputs[shift:] + outputs[:shift], decoded[shift:] + decoded[:shift]
            try:
                with warnings.catch_warnings(action="ignore"):
                    return evaluation.measured(spec, examples, tried, ids, scores, counts)
            except UsageError:
                raise
            except Exception as error:
                failure = error
        raise UsageError(
            f"The metrics of {examples.name} fail when they are tried on its own targets, so "
            f"training has not begun: {type(failure).__name__}: {failure}. Mend them, or train "
            "without validate_every."
        ) from failure
