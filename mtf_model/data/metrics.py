"""t5's metrics by name, for examples that may have several right answers."""

import importlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from mtf_model.errors import UsageError, one_of

Metric = Callable[..., Mapping[str, Any]]

_OF_ALL_ANSWERS = ("squad", "trivia_qa")
_OF_NUMBERS = ("pearson_corrcoef", "spearman_corrcoef")
NAMES = (
    *("accuracy", "sequence_accuracy", "all_match", "bleu", "rouge", "edit_distance"),
    *_OF_ALL_ANSWERS,
    *_OF_NUMBERS,
)


def parse_metrics(metrics: Any) -> list[Metric]:
    """Reads names, "a,b", or functions of (targets, predictions) or of (targets, scores)."""
    if isinstance(metrics, str):
        metrics = metrics.split(",")
    return [_metric(metric) for metric in ([metrics] if callable(metrics) else metrics)]


def _metric(metric: Any) -> Metric:
    if callable(metric):
        name = getattr(metric, "__name__", "")
        if name not in NAMES or metric is not _t5_metric(name):
            return metric  # type: ignore[no-any-return]
    else:
        name = one_of("metric", str(metric).strip().lower(), NAMES)

    def compute(targets: Sequence[Any], predictions: Sequence[str]) -> Mapping[str, Any]:
        answers = [target if isinstance(target, list) else [target] for target in targets]
        # Where a metric takes one target, it gets the answer that was predicted, or the first.
        closest = [
            p if p in right else right[0] for p, right in zip(predictions, answers, strict=True)
        ]
        if name in _OF_NUMBERS:
            # As in t5, a prediction that is not a number counts as -1.
            numbers = [_number(t, name) for t in closest], [_number(p) for p in predictions]
            return _t5_metric(name)(*numbers)
        return _t5_metric(name)(answers if name in _OF_ALL_ANSWERS else closest, list(predictions))

    return compute


def _t5_metric(name: str) -> Metric:
    """Imports t5's metrics only when one is needed, since that takes seconds."""
    metric: Metric = getattr(importlib.import_module("t5.evaluation.metrics"), name)
    return metric


def _number(text: str, needed_by: str | None = None) -> float:
    try:
        return float(text)
    except ValueError:
        if needed_by:
            raise UsageError(
                f"The metric {needed_by} needs numbers as targets, and one is {text!r}. Choose "
                "another metric."
            ) from None
        return -1.0
