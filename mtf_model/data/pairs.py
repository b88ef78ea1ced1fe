"""Preference data: each example is a prompt with a chosen answer and a rejected one.

The chosen answers are the task's `targets`. The rejected ones are the targets of a second task on
the same rows, and become the feature `rejected`, which is shaped and packed as `targets` is.
"""

from collections.abc import Iterator
from typing import Any

from mtf_model.data.file_task import FileTask
from mtf_model.data.packing import FeatureConverter
from mtf_model.data.source import Source
from mtf_model.data.tasks import is_mixture, subtasks
from mtf_model.errors import UsageError
from mtf_model.tokenizers.tokenizing import Tokens


def has_pairs(provider: Any) -> bool:
    """Whether a task has preferences. It refuses a mixture that has any."""
    found = [task for task in subtasks(provider) if isinstance(task, FileTask) and task.rejected]
    if found and is_mixture(provider):
        raise UsageError(
            f"{found[0].name!r} has objective='dpo', and cannot be in a mixture. Give all the "
            "files of preferences to one task."
        )
    return bool(found)


class PairConverter(FeatureConverter):
    def row_lengths(self, has_inputs: bool) -> dict[str, int]:
        lengths = super().row_lengths(has_inputs)
        return {**lengths, "rejected": lengths["targets"]}

    def shape(self, example: Tokens) -> Tokens:
        inputs = example["inputs"]
        if self.model_type == "lm" and self.lengths.context:
            # The prompt gives way to the longer answer, so that both answers follow the same one.
            longer = max(len(example["targets"]), len(example["rejected"]))
            inputs = inputs[-1 - int(self.lengths.kept(len(inputs) - 1, longer)[0]) :]
        cut_before = self.examples_cut
        chosen, rejected = (
            FeatureConverter.shape(self, {"inputs": inputs, "targets": example[side]})
            for side in ("targets", "rejected")
        )
        self.examples_cut = min(self.examples_cut, cut_before + 1)
        return {**chosen, "rejected": rejected["targets"]}


class PairSource(Source):
    """Joins the sources of the two answers. They have one size and one seed, and so one order."""

    def __init__(self, chosen: Source, rejected: Source) -> None:
        self._sides = (chosen, rejected)
        self.name, self.size, self.has_inputs = chosen.name, chosen.size, True
        self.contents = f"{chosen.contents}+{rejected.contents}"
        self.identity = self.contents + chosen.identity.removeprefix(chosen.contents)

    def epoch(self, number: int, skip: int = 0) -> Iterator[Tokens]:
        pairs = zip(*(side.epoch(number, skip) for side in self._sides), strict=True)
        return ({**chosen, "rejected": rejected["targets"]} for chosen, rejected in pairs)

    def survey(self, converter: FeatureConverter) -> bool:
        if converter.model_type not in ("bitransformer", "lm"):
            raise UsageError(
                f"objective='dpo' does not suit model_type={converter.model_type!r}. Use a "
                "'bitransformer' or an 'lm'."
            )
        return all([side.survey(converter) for side in self._sides])  # noqa: C419  Both must run.
