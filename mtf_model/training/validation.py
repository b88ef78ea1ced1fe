"""Validation during a run: the metrics, the best step so far, and when to give up."""

from collections.abc import Mapping
from typing import Any

import seqio

from mtf_model.checkpoint.weights import Weights
from mtf_model.errors import UsageError, suggestion
from mtf_model.inference import evaluation
from mtf_model.inference.loaded import Loaded, Runners
from mtf_model.notices import log
from mtf_model.preparation import Prepared

_COUNTS = ("examples", "tokens")


class Validation:
    """Evaluates a split every `every` steps.

    Attributes:
        best: The `step`, `metric` and `value` of the best validation so far, across resumes.
    """

    def __init__(
        self, prepared: Prepared, provider: Any, model_dir: str, best: Mapping[str, Any] | None
    ) -> None:
        settings = prepared.settings
        assert settings.validate_every
        if prepared.plan.runtime == "estimator" and settings.tpu:
            raise UsageError(
                f"validate_every={settings.validate_every} needs a second session, and a TPU under "
                "the estimator runtime takes one. Use runtime='xla' on the TPU VM, or run eval "
                "with checkpoint_steps=None on another machine."
            )
        self.every = settings.validate_every
        self._metric, self._patience = settings.best_metric, settings.patience
        self.best = best if best and best["metric"] == self._metric else None
        self._split = evaluation.read_split(prepared, provider, settings.validation_split)
        self._prepared = prepared
        self._is_mixture = isinstance(provider, seqio.Mixture)
        self._runners = Runners(model_dir, announce=False)

    def run(self, step: int, state: Weights) -> dict[str, Any]:
        """Returns the metrics, each named `validation_...`, and updates `best`."""
        model = evaluation.with_room_for(
            Loaded(self._prepared, state, step, self._runners), self._split
        )
        results = [evaluation.evaluate(model, examples) for examples in self._split]
        metrics = evaluation.combined(results, self._is_mixture)
        metrics = {k: v for k, v in metrics.items() if k.rpartition("/")[2] not in _COUNTS}
        log.info(f"Validation at step {step}: {evaluation.in_brief(metrics)}")
        if self._metric not in metrics:
            raise UsageError(
                f"best_metric={self._metric!r} is not among the task's metrics, {list(metrics)}."
                f"{suggestion(self._metric, metrics)}"
            )
        sign = -1 if self._metric.endswith(("loss", "_edit")) else 1
        value = metrics[self._metric]
        if self.best is None or sign * value > sign * self.best["value"]:
            self.best = {"step": step, "metric": self._metric, "value": value}
        return {f"validation_{name}": value for name, value in metrics.items()}

    def has_stalled(self, step: int) -> bool:
        """Whether `patience` validations in a row, up to this step, have brought no new best."""
        if self._patience is None or self.best is None:
            return False
        return bool(step // self.every - self.best["step"] // self.every >= self._patience)

    def close(self) -> None:
        self._runners.close()
