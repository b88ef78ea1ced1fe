"""Gathers all that a call on a model reads, so that none of it is among what the call writes."""

import os
import re
from collections.abc import Iterable, Iterator
from typing import Any

from mtf_model.checkpoint import layout, vocabulary_files
from mtf_model.checkpoint.directory import ModelDirectory
from mtf_model.checkpoint.pretrained import PretrainedDirectory
from mtf_model.config.given import Given
from mtf_model.data import tasks
from mtf_model.errors import UsageError
from mtf_model.system import confinement, overwrites, storage
from mtf_model.vocabulary.vocabularies import Vocabularies, files_named_by

_RESULT = r"_(inputs|targets|\d+_(outputs|predictions|table\.csv|(metrics|mistakes)\.json))"
_OF_A_PRETRAINED_MODEL = re.compile(r".*\.(json|safetensors|bin|model|spm|jinja)|merges\.txt")


class OutputGuard:
    def __init__(self, directory: ModelDirectory, given: Given, vocabulary: Any) -> None:
        self._directory, self._given, self._vocabulary = directory, given, vocabulary

    def check(
        self,
        setting: str,
        outputs: Iterable[str],
        files: Iterable[storage.PathLike] = (),
        vocabulary: Any = None,
        task: Any = None,
        split: str = "validation",
    ) -> None:
        """Refuses an output that is one of the model's files, or one that the call was given."""

        def inputs() -> Iterator[str]:
            yield from map(storage.as_path, files)
            yield from layout.files_in(self._directory.path)
            yield from self._pretrained_files()
            yield from self._given.gin_files
            yield from files_named_by([self._vocabulary, vocabulary])
            yield from () if task is None else tasks.files_of(tasks.find_task(task), split)

        overwrites.refuse(setting, outputs, inputs())

    def _pretrained_files(self) -> Iterator[str]:
        """Yields the files of a Hugging Face or PEFT folder that is run where it is."""
        if isinstance(self._directory, PretrainedDirectory):
            names = storage.names_in(self._directory.path)
            yield from map(self._directory.file, filter(_OF_A_PRETRAINED_MODEL.fullmatch, names))

    def check_saving(self, vocabularies: Vocabularies, task: Any = None, split: str = "") -> None:
        """Refuses to train or import where the directory's files would replace the user's.

        A gin file may be the directory's own config, which keeps its bindings when it is rewritten.
        """
        path = self._directory.path
        own = [file for file in layout.files_in(path) if not layout.is_a_vocabulary(file)]
        overwrites.refuse("model_dir", own, () if task is None else tasks.files_of(task, split))
        if storage.exists(self._directory.file(layout.MANIFEST)):
            return  # Any vocabulary there is a copy that was saved here.
        for file in vocabulary_files.files_lost_by_saving(path, vocabularies):
            raise UsageError(
                f"{file} is not this model's vocabulary, which would be saved over it. Move that "
                "file, or choose another model_dir."
            )

    def results_in(self, folder: str, provider: Any) -> list[str]:
        """Returns the files in a folder that bear the names of a task's or mixture's results."""
        names = "|".join(re.escape(task.name) for task in tasks.subtasks(provider))
        found = filter(re.compile(f"({names}){_RESULT}").fullmatch, storage.names_in(folder))
        return [os.path.join(folder, name) for name in found]

    def link_among_results(self, folder: str, provider: Any) -> str | None:
        """Says where evaluating would write through a link, in a folder of the model directory."""
        is_the_directory = confinement.is_inside(self._directory.path, folder)
        paths = self.results_in(folder, provider) if is_the_directory else [folder]
        return next(filter(None, map(confinement.link_in, paths)), None)
