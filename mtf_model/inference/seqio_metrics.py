"""The metrics of a seqio task that take more than text: `metric_objs`, and those with `aux_values`.

They get what `seqio.Evaluator` would give them. As in T5X, the one auxiliary value is `scores`, the
log-likelihood of each output.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from mtf_model.data.file_task import FileTask
from mtf_model.errors import UsageError
from mtf_model.inference.engine import Output
from mtf_model.system.notices import say_once

# The members of `seqio.metrics.ModelOutputType`.
_SCORES, _IDS, _IDS_AND_SCORES = "SCORE", "PREDICTION", "PREDICTION_WITH_AUX"


def need_outputs(task: Any) -> bool:
    return any(metric.model_output_type.name != _SCORES for metric in _metrics_of(task))


def need_scored_outputs(task: Any) -> bool:
    return any(metric.model_output_type.name == _IDS_AND_SCORES for metric in _metrics_of(task))


def computed(
    task: Any,
    records: Sequence[Mapping[str, Any]],
    outputs: Sequence[Output],
    scores: Sequence[float],
) -> dict[str, Any]:
    """Returns their values, for any `outputs` that were decoded and the targets' `scores`."""
    given: dict[str, Any] = {_SCORES: np.array(scores)}
    if outputs and need_outputs(task):
        longest = max(len(output.ids) for output in outputs)
        ids = np.array([[*o.ids, *[0] * (longest - len(o.ids))] for o in outputs], np.int32)
        given[_IDS] = ids
        given[_IDS_AND_SCORES] = (ids, {"scores": np.array([output.score for output in outputs])})
    values = {}
    for metric in _metrics_of(task):
        if (output := given.get(metric.model_output_type.name)) is None:
            say_once(f"Nothing is decoded, so some metrics of the task {task.name!r} are left out.")
            continue
        collected = metric.from_model_output(records, output, task.output_features, "targets")
        if hasattr(collected, "actual_compute"):
            values.update(collected.actual_compute(records, task.output_features, "targets")[0])
        else:
            values.update(collected.compute())
    return values


def _metrics_of(task: Any) -> list[Any]:
    if isinstance(task, FileTask):
        return []
    # After the task's own objects come wrappers of its functions, those with `aux_values` last.
    every, plain = task.metric_objs, len(task.predict_metric_fns) + len(task.score_metric_fns)
    own = len(every) - len(task.metric_fns)
    metrics = [*every[:own], *every[own + plain :]]
    for metric in metrics:
        if (kind := metric.model_output_type.name) not in (_SCORES, _IDS, _IDS_AND_SCORES):
            raise UsageError(
                f"The metric {type(metric).__name__} of the task {task.name!r} takes {kind}, which "
                f"no model here gives. Remove it, or have it take {_SCORES}, {_IDS} or "
                f"{_IDS_AND_SCORES}."
            )
    return metrics
