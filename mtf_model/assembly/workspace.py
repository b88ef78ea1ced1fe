"""What one `MtfModel` keeps between its calls."""

import os
from collections.abc import Mapping
from typing import Any

from mtf_model.assembly.loaded_model import LoadedModel
from mtf_model.assembly.loader import ModelLoader
from mtf_model.assembly.output_guard import OutputGuard
from mtf_model.assembly.spec_builder import SpecBuilder
from mtf_model.checkpoint.directory import ModelDirectory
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

    def __init__(self, arguments: Mapping[str, Any]) -> None:
        vocabulary = arguments.get("vocabulary")
        self.directory = ModelDirectory(arguments["model_dir"])
        given = Given(arguments, arguments.get("gin_file"), arguments.get("extra_gin_bindings"))
        self.builder = SpecBuilder(self.directory, given, vocabulary)
        self.builder.check()
        self.loader = ModelLoader(self.directory, self.builder)
        self.guard = OutputGuard(self.directory, given, vocabulary)
        self._draft: tuple[str, Workspace] | None = None

    def draft(self, given: Any) -> LoadedModel | None:
        """Returns the latest weights of an `MtfModel`, or of a directory on this one's hardware."""
        if given is None:
            return None
        if isinstance(workspace := getattr(given, "_workspace", None), Workspace):
            return workspace.loader.one(-1)
        if not isinstance(given, str | os.PathLike):
            raise UsageError(f"draft={given!r} must be a model directory or an MtfModel.")
        path = storage.as_path(given)
        if not self._draft or self._draft[0] != path:
            hardware = {
                name: value
                for name, value in self.builder.given.arguments.items()
                if declaration_of(settings.FIELDS[name]).group in _SHARED_WITH_A_DRAFT
            }
            self._draft = (path, Workspace({**hardware, "model_dir": path}))
        return self._draft[1].loader.one(-1)

    def close(self) -> None:
        self.loader.close()
        if self._draft:
            self._draft[1].close()
