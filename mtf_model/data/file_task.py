"""A seqio task made of data files."""

import contextlib
import re
from collections.abc import Iterator, Mapping
from typing import Any

import seqio
import t5.data
import tensorflow as tf

from mtf_model.data import OBJECTIVES
from mtf_model.data.columns import Columns, Example, parse_columns
from mtf_model.data.files import Files, read_examples
from mtf_model.data.metrics import parse_metrics
from mtf_model.data.vocabulary import Vocabularies, open_vocabulary
from mtf_model.errors import UsageError, one_of


class FileTask(seqio.Task):  # type: ignore[misc]
    """A task that `MtfModel` tokenizes with the model's own vocabulary, unless it names one.

    Read through seqio itself, a task that names none has T5's.
    """

    def __init__(
        self,
        name: str,
        files: Mapping[str, Files],
        columns: Columns | None,
        metrics: Any,
        vocabularies: Vocabularies | None,
        objective: str | None = None,
    ) -> None:
        self.objective = objective and one_of("objective", objective, OBJECTIVES)
        self.files = files
        self.vocabularies = vocabularies
        self._columns = columns
        # Reading one example now reports a missing file or column where the task is defined.
        with_inputs = {split: next(self.examples(split)).inputs is not None for split in files}
        if len(set(with_inputs.values())) > 1:
            raise UsageError(
                f"The splits of {name!r} differ in whether they have inputs ({with_inputs}). Give "
                "files with the same columns."
            )
        if objective and any(with_inputs.values()):
            raise UsageError(
                f"objective={objective!r} makes inputs and targets from plain text, and {name!r} "
                "has two columns. Choose one with --columns."
            )
        sides = ["inputs"] * any(with_inputs.values()) + ["targets"]
        named = vocabularies or Vocabularies(*[t5.data.get_default_vocabulary()] * 2)
        super().__init__(
            name,
            seqio.FunctionDataSource(self._dataset, list(files)),
            {side: seqio.Feature(getattr(named, side)) for side in sides},
            preprocessors=[seqio.preprocessors.tokenize, seqio.preprocessors.append_eos_after_trim],
            postprocess_fn=_all_answers,
            metric_fns=parse_metrics(metrics),
        )

    def examples(self, split: str) -> Iterator[Example]:
        return read_examples(self.files[split], self._columns)

    def describe(self, split: str) -> str:
        """Returns what to call a split in a message."""
        files = self.files[split]
        return ", ".join(map(str, files)) if isinstance(files, list | tuple) else str(files)

    def num_input_examples(self, split: str) -> int:
        return sum(1 for _ in self.examples(split))

    def _dataset(self, split: str, shuffle_files: bool, seed: int | None = None) -> Any:
        specs = {side: tf.TensorSpec([], tf.string) for side in self.output_features}
        specs["answers"] = tf.TensorSpec([None], tf.string)

        def records() -> Iterator[dict[str, Any]]:
            for example in self.examples(split):
                record = {"inputs": example.inputs, "targets": example.targets[0]}
                yield {name: record.get(name, list(example.targets)) for name in specs}

        return tf.data.Dataset.from_generator(records, output_signature=specs)


def _all_answers(text: Any, example: Any = None, is_target: bool = False) -> Any:
    if is_target and len(example["answers"]) > 1:
        return [tf.compat.as_text(answer) for answer in example["answers"]]
    return text


def register_task(
    name: str,
    train: Files | None = None,
    validation: Files | None = None,
    test: Files | None = None,
    *,
    columns: Any = None,
    metrics: Any = "accuracy",
    vocabulary: Any = None,
    objective: str | None = None,
) -> FileTask:
    """Makes a seqio task from CSV, TSV, JSON or text files. A second call for a name replaces it.

    Args:
        name: What `MtfModel`'s methods and seqio mixtures call the task.
        train: A path, a glob or a list of them; or a tuple of two parallel text files.
        validation: The same, for the split that `eval` takes by default.
        test: The same, for the split "test".
        columns: The names or numbers of the inputs' and targets' columns, or the targets' alone.
            The default is `inputs` and `targets`, or else the two columns of a two-column file.
        metrics: Names of t5's metrics, such as "bleu" and "rouge", or seqio metric functions.
        vocabulary: As for `MtfModel`. By default the task takes the model's.
        objective: To pre-train on plain text: "span_corruption", "prefix_lm" or "lm".
    """
    splits = {"train": train, "validation": validation, "test": test}
    files = {split: given for split, given in splits.items() if given is not None}
    if not files:
        raise UsageError(f"The task {name!r} has no data. Give train=, validation= or test=.")
    if not isinstance(name, str) or not re.fullmatch(r"[\w.:#]+", name):
        raise UsageError(
            f"name={name!r} is not a name that seqio accepts. Use letters, digits, '_' and '.'."
        )
    if name in seqio.TaskRegistry.names() and not isinstance(
        seqio.TaskRegistry.get(name), FileTask
    ):
        raise UsageError(f"A seqio task named {name!r} is registered already. Choose another name.")

    vocabularies = None if vocabulary is None else open_vocabulary(vocabulary)
    task = FileTask(name, files, parse_columns(columns), metrics, vocabularies, objective)
    with contextlib.suppress(KeyError):
        seqio.TaskRegistry.remove(name)
    seqio.TaskRegistry.add_provider(name, task)
    return task
