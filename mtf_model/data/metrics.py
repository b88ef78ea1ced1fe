"""Metrics by name, for examples that may have several right answers. Shares are in percent.

Each library is imported only when its metric is asked for, since t5's takes seconds.
"""

import dataclasses
import importlib
import itertools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from mtf_model.errors import UsageError, one_of

Metric = Callable[..., Mapping[str, Any]]

# Ends the name of a metric whose value is a dict, from each class to its figure.
PER_CLASS = "_per_class"
_OF_ALL_ANSWERS = ("squad", "trivia_qa")
_OF_NUMBERS = ("pearson_corrcoef", "spearman_corrcoef")
_OF_CLASSES = ("precision", "recall", "f1")
_T5S = (
    *("accuracy", "sequence_accuracy", "all_match", "bleu", "rouge", "edit_distance"),
    *_OF_ALL_ANSWERS,
    *_OF_NUMBERS,
)
NAMES = (*_T5S, *_OF_CLASSES, "unknown_labels", "chrf")


def parse_metrics(metrics: Any) -> list[Metric]:
    """Reads names, "a,b", or functions of (targets, predictions) or of (targets, scores)."""
    if isinstance(metrics, str):
        metrics = metrics.split(",")
    return [_metric(metric) for metric in ([metrics] if callable(metrics) else metrics)]


def _metric(metric: Any) -> Metric:
    if not callable(metric):
        return NamedMetric(one_of("metric", str(metric).strip().lower(), NAMES))
    name = getattr(metric, "__name__", "")
    return NamedMetric(name) if name in _T5S and metric is _t5_metric(name) else metric


def answers_in(target: Any) -> list[Any]:
    return target if isinstance(target, list) else [target]


def closest_answer(prediction: str, answers: Sequence[str]) -> str:
    """Returns the target for a metric that takes only one: the one predicted, or else the first."""
    return prediction if prediction in answers else answers[0]


@dataclasses.dataclass(frozen=True)
class NamedMetric:
    name: str

    def __call__(
        self, targets: Sequence[Any], predictions: Sequence[str], labels: Collection[str] = ()
    ) -> Mapping[str, Any]:
        """Computes the metric. `labels` are known besides those among the targets."""
        name, answers, predictions = self.name, list(map(answers_in, targets)), list(predictions)
        closest = [closest_answer(*pair) for pair in zip(predictions, answers, strict=True)]
        if name == "accuracy":
            return {name: _percent([a == b for a, b in zip(closest, predictions, strict=True)])}
        if name == "unknown_labels":
            known = {*labels, *(answer for right in answers for answer in right)}
            return {name: _percent([prediction not in known for prediction in predictions])}
        if name in _OF_CLASSES:
            return _of_classes(name, closest, predictions)
        if name == "chrf":
            return {name: _chrf(answers, predictions)}
        if name in _OF_NUMBERS:
            # As in t5, a prediction that is not a number counts as -1.
            numbers = [_number(t, name) for t in closest], [_number(p) for p in predictions]
            return _t5_metric(name)(*numbers)
        return _t5_metric(name)(answers if name in _OF_ALL_ANSWERS else closest, predictions)


def _percent(truths: Sequence[bool]) -> float:
    return 100 * (sum(truths) / len(truths))


def _of_classes(name: str, targets: Sequence[str], predictions: Sequence[str]) -> dict[str, Any]:
    """Returns the macro average over the targets' classes. Any other output is only a miss."""
    import sklearn.metrics

    classes = sorted(set(targets))
    # As numbers, since NumPy would pad every text to the length of the longest output.
    number = {label: place for place, label in enumerate(classes)}
    figures = getattr(sklearn.metrics, f"{name}_score")(
        [number[target] for target in targets],
        [number.get(prediction, -1) for prediction in predictions],
        labels=list(number.values()),
        average=None,
        zero_division=0,
    )
    by_class = dict(zip(classes, (100 * figures).tolist(), strict=True))
    return {name: 100 * figures.mean(), name + PER_CLASS: by_class}


def _chrf(answers: Sequence[Sequence[str]], predictions: Sequence[str]) -> float:
    import sacrebleu

    references = [list(nth) for nth in itertools.zip_longest(*answers)]
    return sacrebleu.corpus_chrf(predictions, references).score


def _t5_metric(name: str) -> Metric:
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
