"""What one `MtfModel` keeps between its calls."""

import os
from collections.abc import Mapping
from typing import Any

from mtf_model.assembly.loaded_model import LoadedModel
from mtf_model.assembly.loader import ModelLoader
from mtf_model.assembly.output_guard import OutputGuard
from mtf_model.assembly.spec_builder import MeshSearch, SpecBuilder
from mtf_model.checkpoint.directory import ModelDirectory
from mtf_model.checkpoint.pretrained import PretrainedDirectory, directory_of
from mtf_model.checkpoint.steps import DEFAULT_STEP
from mtf_model.config.given import Given
from mtf_model.errors import UsageError
from mtf_model.plan import settings
from mtf_model.plan.declaration import Group, declaration_of
from mtf_model.system import storage

_SHARED_WITH_A_DRAFT = (Group.HARDWARE, Group.MESH, Group.INFERENCE)


class Workspace:
    """The jobs, such as training and evaluation, start from this. Making one checks the settings.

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
        given = Given(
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
            hardware = {
                name: value
                for name, value in self.builder.given.arguments.items()
                if declaration_of(settings.FIELDS[name]).group in _SHARED_WITH_A_DRAFT
            }
            arguments = {**hardware, "model_dir": directory_of(given)}
            self._draft = (path, Workspace(arguments, self._search_mesh, follows_gin=False))
        return self._draft[1].loader.one(DEFAULT_STEP)

    def close(self) -> None:
        self.loader.close()
        if self._draft:
            self._draft[1].close()
