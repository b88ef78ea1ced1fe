"""A task made of data files."""

import contextlib
import inspect
import re
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from mtf_model.data import OBJECTIVES
from mtf_model.data.files.columns import Example
from mtf_model.data.files.examples import Files, paths_in, read_examples
from mtf_model.data.files.reading import Reading
from mtf_model.data.holdout import Holdout, Notices, parse_holdout
from mtf_model.data.metrics import Metric, parse_metrics
from mtf_model.errors import UsageError, one_of
from mtf_model.system.notices import log
from mtf_model.vocabulary.vocabularies import Vocabularies, open_vocabulary

if TYPE_CHECKING:
    from mtf_model.data.seqio_file_task import SeqioFileTask


class FileTask:
    """A task that `MtfModel` tokenizes with the model's own vocabulary, unless it names one.

    It has what `MtfModel` reads of a `seqio.Task`, so that a command which is given files need not
    wait for seqio to load. `SeqioFileTask` adds the rest.
    """

    def __init__(
        self,
        name: str,
        files: Mapping[str, Files],
        reading: Reading,
        metrics: Any,
        vocabularies: Vocabularies | None,
        objective: str | None = None,
        holdout: Holdout | None = None,
    ) -> None:
        self.objective = objective and one_of("objective", objective, OBJECTIVES)
        self.files = dict(files)
        self.reading, self.vocabularies, self.holdout = reading, vocabularies, holdout
        self._told: set[tuple[int, str]] = set()
        if holdout:
            if "validation" in files or "train" not in files:
                raise UsageError(
                    f"validation_share={holdout.share} takes the validation rows of {name!r} from "
                    "its training data. Give training data, and no validation data."
                )
            self.files["validation"] = self.files["train"]
        # Reading one example now reports a missing file or column where the task is defined.
        with_inputs = {
            split: next(read_examples(self.files[split], reading, [])).inputs is not None
            for split in files
        }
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
        self._name = name
        self.sides = ["inputs", "targets"] if any(with_inputs.values()) else ["targets"]
        self.metrics = parse_metrics(metrics)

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

    def with_reading(self, reading: Reading) -> "FileTask":
        """Returns a task of the same name and data that reads it in another way."""
        files = {k: v for k, v in self.files.items() if not self.holdout or k != "validation"}
        return FileTask(
            self.name, files, reading, self.metrics, self.vocabularies, self.objective, self.holdout
        )

    def examples(self, split: str) -> Iterator[Example]:
        """Yields a split's examples, and then says how they were read."""
        notices: Notices = []
        yield from self.read(split, notices)
        self.tell(notices)

    def read(self, split: str, notices: Notices) -> Iterator[Example]:
        """Yields a split's examples, and leaves in `notices` what there is to say about them."""
        examples = read_examples(self.files[split], self.reading, notices)
        if not self.holdout or split == "test":
            return examples
        return self.holdout.split(examples, split == "validation", self.describe("train"), notices)

    def tell(self, notices: Notices) -> None:
        """Logs the notices that are new, since one command may read a file several times."""
        for notice in notices:
            if notice not in self._told:
                self._told.add(notice)
                log.log(*notice)

    def describe(self, split: str) -> str:
        """Returns what to call a split in a message."""
        files = self.files[split]
        name = ", ".join(map(str, files)) if isinstance(files, list | tuple) else str(files)
        return f"the held-out rows of {name}" if self.holdout and split == "validation" else name

    def num_input_examples(self, split: str) -> int:
        return sum(1 for _ in self.examples(split))


def all_answers(text: Any, example: Any = None, is_target: bool = False) -> Any:
    """Gives the metrics all of an example's right answers, if it has several."""
    if is_target and len(example["answers"]) > 1:
        return [a.decode() if isinstance(a, bytes) else a for a in example["answers"]]
    return text


def check_name(name: Any) -> None:
    if not isinstance(name, str) or not re.fullmatch(r"[\w.:#]+", name):
        raise UsageError(
            f"name={name!r} is not a name that seqio accepts. Use letters, digits, '_' and '.'."
        )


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
    template: str | None = None,
    target_template: str | None = None,
    header: bool | None = None,
    delimiter: str | None = None,
    encoding: str | None = None,
    validation_share: float | None = None,
    validation_seed: int | None = None,
) -> "SeqioFileTask":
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
        template: Makes the inputs from columns, as in "question: {text}".
        target_template: The same for the targets.
        header: Whether a table's first row names its columns. By default that is detected.
        delimiter: The character between a table's fields. By default it is detected.
        encoding: The encoding of a text file. By default it is detected.
        validation_share: The share of `train`'s rows to hold out, in place of `validation`.
        validation_seed: Decides which rows those are. The default is 0, whatever a run's seed.
    """
    splits = {"train": train, "validation": validation, "test": test}
    files = {split: given for split, given in splits.items() if given is not None}
    if not files:
        raise UsageError(f"The task {name!r} has no data. Give train=, validation= or test=.")
    check_name(name)
    from mtf_model.data.seqio_file_task import SeqioFileTask

    vocabularies = None if vocabulary is None else open_vocabulary(vocabulary)
    reading = Reading(columns, template, target_template, header, delimiter, encoding)
    holdout = parse_holdout(validation_share, validation_seed)
    task = SeqioFileTask(name, files, reading, metrics, vocabularies, objective, holdout)
    task.register()
    return task
