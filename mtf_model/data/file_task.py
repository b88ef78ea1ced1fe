"""A task made of data files, or of rows in Python. `register_task` in `tasks.py` makes one."""

import contextlib
import dataclasses
import inspect
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from mtf_model.data import OBJECTIVES
from mtf_model.data.conversations import (
    Layout,
    find_layout,
    prompt_in,
    read_conversations,
    read_prompts,
)
from mtf_model.data.corpus.blocks import texts_of
from mtf_model.data.corpus.corpus import Corpus
from mtf_model.data.files.columns import Example
from mtf_model.data.files.examples import (
    describe,
    is_in_memory,
    paths_in,
    read_examples,
    rereadable,
)
from mtf_model.data.files.read_options import ReadOptions
from mtf_model.data.holdout import Holdout, Notices
from mtf_model.data.metrics import Metric, parse_metrics
from mtf_model.data.rewards import Reward
from mtf_model.errors import UsageError, one_of
from mtf_model.io.messages import log
from mtf_model.tokenizers.chat import UserText
from mtf_model.tokenizers.vocabularies import Vocabularies


class FileTask:
    """A task that `MtfModel` tokenizes with the model's own vocabulary, unless it names one.

    It has what `MtfModel` reads of a `seqio.Task`, so that a command which is given files need not
    wait for seqio to load. `SeqioFileTask` adds the rest.

    Attributes:
        files: Each split's paths or rows. A split that is held out has those of "train".
        sides: The features of its examples: "inputs", if they have them, and "targets".
        objective: How to pre-train on its plain text, if at all.
        rejected: For DPO, a task of the same rows, whose targets are their rejected answers.
        reward: For GRPO, what scores the outputs. Its examples are then `PromptRow`s.
        layout: How its rows hold conversations or preferences, unless they are plain columns.
        is_chat: Whether its examples are messages, as JSON.
        reading: The options with which its data is read.
        logged: The notices that have been logged.
    """

    def __init__(
        self,
        name: str,
        files: Mapping[str, Any],
        reading: ReadOptions,
        metrics: Any,
        vocabularies: Vocabularies | None,
        objective: str | None = None,
        holdout: Holdout | None = None,
        layout: Layout | None = None,
        reward: Any = None,
    ) -> None:
        has_pairs = objective is not None and one_of("objective", objective, OBJECTIVES) == "dpo"
        if (objective == "grpo") != (reward is not None):
            raise UsageError(
                f"objective='grpo' and reward go together, and {name!r} has objective={objective!r}"
                f" and reward={reward!r}. Give both, as in --objective grpo --reward chrf."
            )
        self.reward = None if reward is None else Reward.of(reward)
        reading = self.reward.reading(reading, bool(metrics)) if self.reward else reading
        self.objective = None if has_pairs or self.reward else objective
        self._name = name
        self.reading, self.vocabularies, self.holdout = reading, vocabularies, holdout
        if self.objective and metrics:
            raise UsageError(f"objective={objective!r} has only a loss. Leave out metrics.")
        usual_metrics = () if objective else "accuracy"
        self.metrics = parse_metrics(usual_metrics if metrics is None else metrics)
        self.logged: set[tuple[int, str]] = set()
        if holdout and holdout.validates and ("validation" in files or "train" not in files):
            raise UsageError(
                f"validation_share={holdout.share} takes the validation rows of {name!r} from its "
                "training data. Give training data, and no validation data."
            )
        copies: dict[int, Any] = {}  # Two splits may be given one generator.
        for split, data in files.items():
            if id(data) not in copies:
                copies[id(data)] = _rereadable(data, f"The {split} rows of {name!r}")
        self.files = {split: copies[id(data)] for split, data in files.items()}
        self.rejected: FileTask | None = None
        if not layout and not self.objective:
            layout = find_layout(next(iter(copies.values())), reading, has_pairs)
        if layout and any(reading.languages):
            raise UsageError(
                f"source_language and target_language apply to pairs of texts, and {name!r} holds "
                "conversations or preferences. Leave them out."
            )
        self.layout, self.is_chat = layout, bool(layout and layout.has_messages)
        if has_pairs:
            self.reading, rejected_options = _options_of_pairs(reading, layout)
            other = layout and layout.swapped()
            self.rejected = FileTask(
                name, self.files, rejected_options, (), None, None, holdout, other
            )
            self.rejected.logged = self.logged  # Both read the same rows.
        if holdout and holdout.validates:
            self.files["validation"] = self.files["train"]
        if self.objective:
            for split in files:
                self.corpus(split)
            self.sides = ["targets"]
            return
        # Reading one example now reports a missing file or column where the task is defined.
        with_inputs = {split: next(self._all(split, [])).inputs is not None for split in files}
        if len(set(with_inputs.values())) > 1:
            raise UsageError(
                f"The splits of {name!r} differ in whether they have inputs ({with_inputs}). Give "
                "files with the same columns."
            )
        if self.reward and not any(with_inputs.values()):
            raise UsageError(
                f"A metric compares each output with its row's target, and {name!r} has only one "
                "column. Give prompts and targets, or only functions as the reward."
            )
        self.sides = ["inputs", "targets"] if any(with_inputs.values()) else ["targets"]

    @property
    def name(self) -> str:
        return self._name

    @property
    def splits(self) -> tuple[str, ...]:
        return tuple(self.files)

    @property
    def paths(self) -> Iterator[str]:
        """The files of all splits, less those of a split that has since been removed."""
        for files in self.files.values():
            with contextlib.suppress(UsageError):
                yield from paths_in(files)

    @property
    def predict_metric_fns(self) -> list[Metric]:
        return [metric for metric in self.metrics if metric not in self.score_metric_fns]

    @property
    def score_metric_fns(self) -> list[Metric]:
        return [m for m in self.metrics if "scores" in inspect.signature(m).parameters]

    def postprocess_fn(self, text: Any, **context: Any) -> Any:
        return all_answers(text, **context)

    def with_options(self, reading: ReadOptions) -> "FileTask":
        """Returns a task of the same name and data that reads it in another way."""
        return self._changed(self._given_files, reading, self.holdout)

    def with_holdout(self, holdout: Holdout) -> "FileTask":
        """Returns a task that holds out other rows: of its validation data, if it has any."""
        files = self._given_files
        if holdout.validates and "validation" in files:
            files["train"] = files.pop("validation")
        return self._changed(files, self.reading, holdout)

    @property
    def _given_files(self) -> dict[str, Any]:
        return {split: data for split, data in self.files.items() if not self.is_held_out(split)}

    def is_held_out(self, split: str) -> bool:
        return split == "validation" and self.holdout is not None and self.holdout.validates

    def _changed(
        self, files: Mapping[str, Any], reading: ReadOptions, holdout: Holdout | None
    ) -> "FileTask":
        objective = "dpo" if self.rejected else "grpo" if self.reward else self.objective
        common = (self.metrics, self.vocabularies, objective, holdout)
        return FileTask(self.name, files, reading, *common, reward=self.reward)

    def corpus(self, split: str) -> Corpus:
        """Opens a split's data, as it is now, for an objective."""
        return Corpus(self.files[split], self.reading)

    def prompt_of(self, example: Example) -> Any:
        """Returns an example's inputs as `generate` would be given them."""
        if self.is_chat:
            return prompt_in(example)
        is_users = type(example.inputs) is str and not self.reading.is_verbatim
        return UserText(example.inputs) if is_users else example.inputs

    def examples(self, split: str) -> Iterator[Example]:
        """Yields a split's examples, and then logs how they were read."""
        notices: Notices = []
        yield from self.read(split, notices)
        self.tell(notices)

    def read(
        self, split: str, notices: Notices, left_out: Callable[[Example], None] | None = None
    ) -> Iterator[Example]:
        """Yields a split's examples, and appends to `notices` the lines to log about them.

        `left_out` is called with each row that the holdout assigns to the other split.
        """
        examples = self._all(split, notices)
        is_held_out = self.is_held_out(split)
        if not self.holdout or not (is_held_out or split == "train"):
            return examples
        keys = (
            None
            if self.layout or self.objective
            else self.holdout.keys(self.files["train"], self.reading)
        )
        source = self.describe("train")
        return self.holdout.split(examples, is_held_out, source, notices, left_out, keys)

    def _all(self, split: str, notices: Notices) -> Iterator[Example]:
        """Yields all the rows of a split's data, with columns matched to the training data's."""
        data, train = self.files[split], self.files.get("train")
        if self.objective:
            texts = (each for found in self.corpus(split).documents() for each in texts_of(found))
            return (Example(None, (text,)) for text in texts)
        if self.layout:
            read = read_prompts if self.reward else read_conversations
            return read(data, self.reading, self.layout, notices)
        return read_examples(data, self.reading, notices, like=None if train is data else train)

    def tell(self, notices: Notices) -> None:
        """Logs the notices that are new, since one command may read a file several times."""
        for notice in notices:
            if notice not in self.logged:
                self.logged.add(notice)
                log.log(*notice)

    def describe(self, split: str) -> str:
        """Returns what to call a split in a message."""
        if self.is_held_out(split):
            return f"the held-out part of {self.describe('train')}"
        data = self.files[split]
        return f"the {split} data of {self.name!r}" if is_in_memory(data) else describe(data)

    def num_input_examples(self, split: str) -> int:
        return sum(1 for _ in self.examples(split))


def _options_of_pairs(
    reading: ReadOptions, layout: Layout | None
) -> tuple[ReadOptions, ReadOptions]:
    """Returns how to read the prompts with their chosen answers, and with their rejected ones."""
    *prompt, chosen = reading.columns or ["chosen"]
    if not layout:
        prompt = [] if reading.template else prompt or ["prompt"]
    target = reading.templates[1]
    if target and target.names != (chosen,):
        raise UsageError(
            f"target_template={reading.target_template!r} applies to both answers with "
            f"objective='dpo', so it may use only the column {chosen!r}."
        )
    for_rejected = str(target.with_column("rejected")) if target else reading.target_template
    return (
        dataclasses.replace(reading, columns=(*prompt, chosen)),
        dataclasses.replace(reading, columns=(*prompt, "rejected"), target_template=for_rejected),
    )


def _rereadable(data: Any, name: str) -> Any:
    """Returns data in a form that can be read in every epoch, which a generator is not."""
    kept = rereadable(data)
    if kept is not data and not any(True for _ in kept):
        raise UsageError(
            f"{name} come from a generator that yields nothing, as one does once it has been read. "
            "Make it again, or give the function that makes it."
        )
    return kept


def all_answers(text: Any, example: Any = None, is_target: bool = False) -> Any:
    """The task's postprocessor. It gives the metrics all of an example's reference answers."""
    if is_target and len(example["answers"]) > 1:
        return [a.decode() if isinstance(a, bytes) else a for a in example["answers"]]
    return text


def check_name(name: Any) -> None:
    if not isinstance(name, str) or not re.fullmatch(r"[\w.:#]+", name):
        raise UsageError(
            f"name={name!r} is not a name that seqio accepts. Use letters, digits, '_' and '.'."
        )
