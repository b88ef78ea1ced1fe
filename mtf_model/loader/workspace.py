"""What one `MtfModel` keeps between its calls: its directory, and its loaded checkpoint."""

import dataclasses
import functools
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

from mtf_model.backends import hosts
from mtf_model.checkpoint import layout, vocabulary_files
from mtf_model.checkpoint.bundle import DamagedCheckpointError
from mtf_model.checkpoint.directory import ModelDirectory, is_open_ended
from mtf_model.checkpoint.pretrained import PretrainedDirectory, directory_of
from mtf_model.checkpoint.steps import DEFAULT_STEP
from mtf_model.config import settings
from mtf_model.config.declaration import Group, declaration_of
from mtf_model.config.overrides import Overrides
from mtf_model.data import tasks
from mtf_model.errors import UsageError
from mtf_model.io import path_guards, storage
from mtf_model.io.messages import log
from mtf_model.loader import context_length
from mtf_model.loader.loaded_model import LoadedModel, ProgramCache
from mtf_model.loader.spec_builder import MeshSearch, SpecBuilder
from mtf_model.tokenizers.vocabularies import Vocabularies, files_named_by

_Result = TypeVar("_Result")
# The end of the name of each file that `eval` writes for a task.
_RESULT = r"_(inputs|targets|\d+_(outputs|predictions|table\.csv|(metrics|mistakes)\.json))"
_PRETRAINED_FILE = re.compile(r".*\.(json|safetensors|bin|model|spm|jinja)|merges\.txt")
_SHARED_WITH_OTHER_MODELS = (Group.HARDWARE, Group.MESH, Group.INFERENCE)


class ModelLoader:
    """Opens a directory's checkpoints for inference, and keeps the last one loaded."""

    def __init__(self, directory: ModelDirectory, builder: SpecBuilder) -> None:
        self._directory, self._builder = directory, builder
        self._programs = ProgramCache(directory.path)
        self._last: tuple[object, LoadedModel] | None = None

    def one(self, checkpoint_step: Any, vocabulary: Any = None) -> LoadedModel:
        """Loads the checkpoint that is nearest to a step. Process 0 chooses it for all hosts."""
        self._builder.join_hosts()
        step = hosts.broadcast("checkpoint", lambda: self._directory.nearest(checkpoint_step))
        return self.at(step, vocabulary)

    def for_each(self, checkpoint_steps: Any, work: Callable[[int], _Result]) -> list[_Result]:
        """Calls `work` on each step as process 0 finds it, since a trainer may still be saving.

        If the trainer removes a step that is not yet read, "all" and None go on without it.
        """
        self._builder.join_hosts()
        found = functools.cache(lambda: self._directory.select(checkpoint_steps))
        results = []
        while (step := hosts.broadcast("checkpoint", lambda: next(found(), None))) is not None:
            try:
                if not self._is_removed(step):
                    results.append(work(step))
                    continue
            except DamagedCheckpointError:
                # Other hosts may have read their slices in time, and be inside a step.
                if hosts.count() > 1 or not self._is_removed(step):
                    raise
            problem = f"Step {step} was removed from {self._directory.path} before it was read"
            advice = "To keep it, raise the trainer's keep_checkpoint_max."
            if not is_open_ended(checkpoint_steps):
                raise DamagedCheckpointError(f"{problem}. {advice}")
            log.warning(f"{problem}, so it is left out. {advice}")
        return results

    def close(self) -> None:
        self._last = None
        self._programs.close()

    def at(self, step: int, vocabulary: Any = None, task: Any = None) -> LoadedModel:
        """Loads a step, or returns the last model if neither its files nor the settings changed."""
        given = (self._builder.given.request(), type(vocabulary), vocabulary, task)
        key, last = (step, self._directory.contents(step), given), self._last
        if last and last[0] == key:
            return last[1]
        trained = self._directory.open(step)
        if task is None and trained.config:
            trained = dataclasses.replace(trained, config=trained.config.for_the_model_alone())
        spec = self._builder.build(trained, vocabulary, task)
        spec = context_length.for_inference(spec, self._directory, step)
        loaded = LoadedModel(spec, trained.weights, step, self._programs)
        self._last = (key, loaded)
        return loaded

    def _is_removed(self, step: int) -> bool:
        return hosts.broadcast("checkpoint", lambda: step not in self._directory.steps())


class OutputGuard:
    """Refuses an output that would overwrite the model's files or the user's."""

    def __init__(self, directory: ModelDirectory, given: Overrides, vocabulary: Any) -> None:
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

        path_guards.refuse(setting, outputs, inputs())

    def _pretrained_files(self) -> Iterator[str]:
        """Yields the files of a Hugging Face or PEFT folder that is run where it is."""
        if isinstance(self._directory, PretrainedDirectory):
            names = storage.names_in(self._directory.path)
            yield from map(self._directory.file, filter(_PRETRAINED_FILE.fullmatch, names))

    def check_saving(self, vocabularies: Vocabularies, task: Any = None, split: str = "") -> None:
        """Refuses to train or import where the directory's files would replace the user's.

        A gin file may be the directory's own config, which keeps its bindings when it is rewritten.
        """
        path = self._directory.path
        own = [file for file in layout.files_in(path) if not layout.is_a_vocabulary(file)]
        path_guards.refuse("model_dir", own, () if task is None else tasks.files_of(task, split))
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
        is_the_directory = path_guards.is_inside(self._directory.path, folder)
        paths = self.results_in(folder, provider) if is_the_directory else [folder]
        return next(filter(None, map(path_guards.link_in, paths)), None)


class Workspace:
    """The state that all of an `MtfModel`'s methods share. Making it checks the settings.

    Attributes:
        directory: The model directory.
        builder: Makes a `ModelSpec`, which is the model without its weights.
        loader: Makes a `LoadedModel`, which is a `ModelSpec` with a checkpoint's weights.
        guard: Refuses an output that would replace one of the call's inputs.
    """

    def __init__(
        self, arguments: Mapping[str, Any], search_mesh: MeshSearch, follows_gin: bool = True
    ) -> None:
        """With `follows_gin`, the model takes the global gin bindings that are made after it."""
        vocabulary, given_dir = arguments.get("vocabulary"), arguments["model_dir"]
        is_open = isinstance(given_dir, ModelDirectory)
        self.directory: ModelDirectory = given_dir if is_open else ModelDirectory(given_dir)
        given = Overrides(
            arguments, arguments.get("gin_file"), arguments.get("extra_gin_bindings"), follows_gin
        )
        self.builder = SpecBuilder(self.directory, given, vocabulary, search_mesh)
        self.builder.check()
        self._search_mesh = search_mesh
        self.loader = ModelLoader(self.directory, self.builder)
        self.guard = OutputGuard(self.directory, given, vocabulary)
        self._draft: tuple[str, Workspace] | None = None

    @property
    def has_folder(self) -> bool:
        """False for a model from `from_pretrained`, which has no folder to put results in."""
        return not isinstance(self.directory, PretrainedDirectory)

    def draft(self, given: Any) -> LoadedModel | None:
        """Opens a draft model: an `MtfModel`, or a folder or Hub name to run on this hardware."""
        if given is None:
            return None
        if isinstance(workspace := getattr(given, "_workspace", None), Workspace):
            return workspace.loader.one(DEFAULT_STEP)
        if not isinstance(given, str | os.PathLike):
            raise UsageError(f"draft={given!r} must be a folder, a Hub name or an MtfModel.")
        path = storage.as_path(given)
        if not self._draft or self._draft[0] != path:
            self._draft = (path, self.beside(given))
        return self._draft[1].loader.one(DEFAULT_STEP)

    def beside(self, source: storage.PathLike) -> "Workspace":
        """Opens another model's folder or Hub name, to run on this model's hardware."""
        hardware = {
            name: value
            for name, value in self.builder.given.arguments.items()
            if declaration_of(settings.FIELDS[name]).group in _SHARED_WITH_OTHER_MODELS
        }
        arguments = {**hardware, "model_dir": directory_of(source)}
        return Workspace(arguments, self._search_mesh, follows_gin=False)

    def close(self) -> None:
        self.loader.close()
        if self._draft:
            self._draft[1].close()
