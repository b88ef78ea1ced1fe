"""A task's metrics and loss on one split, and the files that record them."""

import contextlib
import dataclasses
import json
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import seqio
import tensorflow as tf

from mtf_model import storage
from mtf_model.config import selectors
from mtf_model.data.file_task import FileTask
from mtf_model.data.tasks import tokens_in
from mtf_model.data.text import write_lines
from mtf_model.data.tokenizing import Tokenizer, Tokens
from mtf_model.errors import UsageError
from mtf_model.inference import generation, scoring
from mtf_model.inference.decoding import choose_decoding
from mtf_model.inference.loaded import Loaded
from mtf_model.plan.batch import Lengths
from mtf_model.plan.settings import is_number
from mtf_model.preparation import Prepared
from mtf_model.summaries import Summaries


@dataclasses.dataclass(frozen=True)
class TaskExamples:
    """One task's split, in memory: seqio's records, and each side's text."""

    task: Any
    name: str
    records: Sequence[Mapping[str, Any]]
    inputs: list[Any]
    targets: list[Any]

    @property
    def tokens(self) -> list[Tokens]:
        return [tokens_in(record) for record in self.records]

    def processed_targets(self) -> list[Any]:
        pairs = zip(self.targets, self.records, strict=True)
        return [self.task.postprocess_fn(text, example=r, is_target=True) for text, r in pairs]


@dataclasses.dataclass(frozen=True)
class TaskResult:
    examples: TaskExamples
    metrics: dict[str, Any]
    outputs: list[Any]
    predictions: list[Any]


def read_split(prepared: Prepared, provider: Any, split: str) -> list[TaskExamples]:
    reader = prepared.task_reader(selectors.EVAL_DATASET)
    most = prepared.network.bindings.take(selectors.EVAL_DATASET, "num_eval_examples")
    found = []
    for _, task in reader.tasks(provider, split):
        records = reader.records(task, split, seed=0, shuffle=False)
        if most is not None and most >= 0:
            records = (record for _, record in zip(range(most), records, strict=False))
        kept = list(records)
        name = task.describe(split) if isinstance(task, FileTask) else f"the task {task.name!r}"
        if not kept:
            raise UsageError(f"The split {split!r} of {name} is empty. Check its source.")
        reader.tokenizer.report_unknown_characters(name)
        texts = ([_text(r, side, reader.tokenizer) for r in kept] for side in ("inputs", "targets"))
        found.append(TaskExamples(task, name, kept, *texts))
    return found


def _text(record: Mapping[str, Any], side: str, tokenizer: Tokenizer) -> Any:
    if (given := record.get(f"{side}_pretokenized")) is not None:
        return tf.compat.as_text(given) if isinstance(given, bytes) else given
    return tokenizer.decode(record[side], side) if side in record else ""


def with_room_for(model: Loaded, split: Sequence[TaskExamples]) -> Loaded:
    """Returns the model with its lengths raised as far as it takes to cut no example."""
    records = [record for examples in split for record in examples.records]
    longest = {side: max(len(r.get(side, ())) for r in records) for side in ("inputs", "targets")}
    given = model.prepared.plan.lengths.as_dict()
    lengths = Lengths(**{side: max(length, longest[side]) for side, length in given.items()})
    return dataclasses.replace(model, prepared=model.prepared.with_lengths(lengths))


def evaluate(
    model: Loaded, examples: TaskExamples, with_score: bool = False, **decoding: Any
) -> TaskResult:
    """Computes the loss and the task's metrics.

    With `with_score`, the metrics get each target's log-likelihood in place of a prediction.
    """
    task, tokens = examples.task, examples.tokens
    shaper = model.prepared.shaper()
    shaped = [shaper.shape(example) for example in tokens]
    shaper.report_cuts(examples.name)
    scores, counts = scoring.log_likelihoods(model, shaped, use_predict_fn=with_score)
    metrics: dict[str, Any] = {}

    outputs: list[Any] = []
    metric_fns = list(task.predict_metric_fns)
    if with_score:
        outputs = scores
        metric_fns *= not isinstance(task, FileTask)  # A file's metrics compare text.
    elif metric_fns and "inputs" in tokens[0]:
        prompts = [shaper.shape({"inputs": example["inputs"]}) for example in tokens]
        outputs = generation.generate(model, prompts, choose_decoding(model.prepared, **decoding))
    with model.prepared.network.bindings.active():
        pairs = zip(outputs, examples.records, strict=False)
        predictions = [task.postprocess_fn(output, example=record) for output, record in pairs]
        targets = examples.processed_targets()
        for metric_fn in metric_fns if outputs else []:
            metrics.update(metric_fn(targets, predictions))
        for metric_fn in task.score_metric_fns:
            metrics.update(metric_fn(targets, scores))
    metrics.update(
        loss=-sum(scores) / max(1, sum(counts)), examples=len(tokens), tokens=sum(counts)
    )
    return TaskResult(examples, {k: _plain(v) for k, v in metrics.items()}, outputs, predictions)


def _plain(value: Any) -> Any:
    if isinstance(value, seqio.metrics.Scalar):
        value = value.value
    return value.tolist() if isinstance(value, np.generic | np.ndarray) else value


def combined(results: Sequence[TaskResult], is_mixture: bool) -> dict[str, Any]:
    """Returns a task's metrics, or a mixture's as "task/metric" with a `loss` over all tokens."""
    if not is_mixture:
        return dict(results[0].metrics)
    nats = sum(result.metrics["loss"] * result.metrics["tokens"] for result in results)
    return {
        **{f"{r.examples.task.name}/{k}": v for r in results for k, v in r.metrics.items()},
        "loss": nats / max(1, sum(result.metrics["tokens"] for result in results)),
    }


def in_brief(metrics: Mapping[str, Any]) -> str:
    return ", ".join(f"{name} {value:.5g}" for name, value in metrics.items() if is_number(value))


def write_results(folder: str, step: int, results: Sequence[TaskResult]) -> None:
    """Writes the files that the original wrote, under its names, and the metrics as JSON."""
    storage.make_directory(folder)
    with contextlib.closing(Summaries(folder)) as summaries:
        for result in results:
            examples, name = result.examples, result.examples.task.name
            start = os.path.join(folder, name)
            write_lines(f"{start}_inputs", examples.inputs)
            write_lines(f"{start}_targets", examples.processed_targets())
            if result.outputs:
                write_lines(f"{start}_{step}_outputs", result.outputs)
                write_lines(f"{start}_{step}_predictions", result.predictions)
            record = json.dumps({"step": step, **result.metrics}, default=str)
            write_lines(f"{start}_{step}_metrics.json", [record])
            summaries.write(step, {f"eval/{name}/{k}": v for k, v in result.metrics.items()})
