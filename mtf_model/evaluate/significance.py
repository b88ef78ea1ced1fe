"""Bootstrap intervals of an evaluation's metrics, and the paired test of two evaluations.

Both resample the examples as SacreBLEU's `--confidence` and `--paired-bs` do (Koehn, 2004), with
its seed, and so give its figures. One resample is in memory at a time.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from mtf_model.data import metrics
from mtf_model.data.metrics import NamedMetric, answers_in, as_compared
from mtf_model.evaluate import sacrebleu_internals
from mtf_model.evaluate.evaluation import TaskResult

_RESAMPLES, _SEED = 1000, 12345
# Each figure of these metrics is the mean of the examples' own.
_MEANS = ("accuracy", "sequence_accuracy", "rouge", "squad", "trivia_qa")


@dataclasses.dataclass(frozen=True)
class _Figure:
    """A figure as a function of the sums of its `statistics`, which are [examples, any]."""

    statistics: np.ndarray
    of_sums: Callable[[np.ndarray], float] = lambda sums: sums[0] / max(1, sums[1])
    signature: str | None = None

    @property
    def value(self) -> float:
        return self.of_sums(self.statistics.sum(axis=0))

    @functools.cached_property
    def resampled(self) -> np.ndarray:
        """Its value on each resample. Figures with as many examples have the same resamples."""
        random, count = np.random.default_rng(_SEED), len(self.statistics)
        draws = (random.integers(count, size=count) for _ in range(_RESAMPLES))
        sums = (np.bincount(each, minlength=count) @ self.statistics for each in draws)
        return np.array(list(map(self.of_sums, sums)))

    @property
    def half_interval(self) -> float:
        """Half the width of the interval that holds the middle 95% of the resamples."""
        ordered, tail = np.sort(self.resampled), _RESAMPLES // 40
        return float(ordered[-tail - 1] - ordered[tail]) / 2

    def p_value(self, other: "_Figure") -> float:
        gaps = np.abs(self.resampled - other.resampled)
        # SacreBLEU counts only larger gaps, and so finds two identical systems different.
        as_large = np.sum(gaps - gaps.mean() >= abs(self.value - other.value))
        return float(as_large + 1) / (_RESAMPLES + 1)


def with_significance(result: TaskResult, baseline: TaskResult | None) -> TaskResult:
    """Adds SacreBLEU's signatures and intervals to the metrics, and any baseline's figures."""
    ours = dict(_figures(result) if baseline else _sacrebleu_figures(result))
    theirs = dict(_figures(baseline)) if baseline else {}
    if baseline and baseline.counts != result.counts:
        del theirs["loss"]  # A loss for each token says nothing across vocabularies.
    found: dict[str, Any] = {}
    for name, value in result.metrics.items():
        found[name] = value
        if figure := ours.get(name):
            found[f"{name}_ci"] = figure.half_interval
            if baseline and name in theirs:
                found[f"{name}_baseline"] = baseline.metrics[name]
                found[f"{name}_p_value"] = figure.p_value(theirs[name])
    found |= {f"{name}_signature": each.signature for name, each in ours.items() if each.signature}
    return dataclasses.replace(result, metrics=found)


def _named_metrics(result: TaskResult) -> list[NamedMetric]:
    asked = result.examples.task.predict_metric_fns if result.is_decoded else ()
    return [metric for metric in asked if isinstance(metric, NamedMetric)]


def _sacrebleu_figures(result: TaskResult) -> Iterator[tuple[str, _Figure]]:
    for name in (m.name for m in _named_metrics(result) if m.name in metrics.OF_SACREBLEU):
        answers = list(map(answers_in, result.examples.processed_targets()))
        predictions = list(map(as_compared, result.predictions))
        metric, references = metrics.sacrebleu_metric(name, answers), metrics.references(answers)
        statistics = sacrebleu_internals.statistics_of(metric, predictions, references)
        signature = metric.get_signature()
        signature.update("bs", _RESAMPLES)
        signature.update("seed", _SEED)
        of_sums = functools.partial(sacrebleu_internals.score_of, metric)
        yield name, _Figure(statistics, of_sums, str(signature))


def _figures(result: TaskResult) -> Iterator[tuple[str, _Figure]]:
    """Yields every figure that can be resampled."""
    yield from _sacrebleu_figures(result)
    by_example: dict[str, Any] = dict(result.by_example)
    for metric in (each for each in _named_metrics(result) if each.name in _MEANS):
        pairs = zip(result.examples.processed_targets(), result.predictions, strict=True)
        rows: list[Mapping[str, float]] = [metric([target], [said]) for target, said in pairs]
        by_example |= {name: [row[name] for row in rows] for name in rows[0]}
    for name, values in by_example.items():
        yield name, _Figure(np.column_stack([values, np.ones(len(values))]))
    yield "loss", _Figure(np.column_stack([np.negative(result.scores), result.counts]))
