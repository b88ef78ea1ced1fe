"""A task of data files that seqio itself can read, and that a mixture can hold."""

import contextlib
from collections.abc import Iterator
from typing import Any

import seqio
import t5.data
import tensorflow as tf

from mtf_model.data.file_task import FileTask, all_answers
from mtf_model.errors import UsageError
from mtf_model.tokenizers.plain import for_seqio
from mtf_model.tokenizers.vocabularies import Vocabularies


class SeqioFileTask(seqio.Task, FileTask):  # type: ignore[misc]
    """Takes `FileTask`'s arguments. Read through seqio, a task with no vocabulary has T5's."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        FileTask.__init__(self, *args, **kwargs)
        named = self.vocabularies or Vocabularies(*[t5.data.get_default_vocabulary()] * 2)
        seqio.Task.__init__(
            self,
            self._name,
            seqio.FunctionDataSource(self._dataset, list(self.files)),
            {side: seqio.Feature(for_seqio(getattr(named, side))) for side in self.sides},
            preprocessors=[seqio.preprocessors.tokenize, seqio.preprocessors.append_eos_after_trim],
            postprocess_fn=all_answers,
            metric_fns=self.metrics,
        )

    num_input_examples = FileTask.num_input_examples

    def register(self) -> None:
        """Adds the task to seqio's registry, in place of any file task of its name."""
        registry = seqio.TaskRegistry
        if self.name in registry.names() and not isinstance(registry.get(self.name), FileTask):
            raise UsageError(
                f"A seqio task named {self.name!r} is registered already. Choose another name."
            )
        with contextlib.suppress(KeyError):
            registry.remove(self.name)
        registry.add_provider(self.name, self)

    def _dataset(self, split: str, shuffle_files: bool, seed: int | None = None) -> Any:
        specs = {side: tf.TensorSpec([], tf.string) for side in self.sides}
        specs["answers"] = tf.TensorSpec([None], tf.string)

        def records() -> Iterator[dict[str, Any]]:
            for example in self.examples(split):
                record = {"inputs": example.inputs, "targets": example.targets[0]}
                yield {name: record.get(name, list(example.targets)) for name in specs}

        return tf.data.Dataset.from_generator(records, output_signature=specs)
