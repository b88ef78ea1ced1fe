"""What one `MtfModel` keeps between its calls."""

from collections.abc import Mapping
from typing import Any

from mtf_model.assembly.loader import ModelLoader
from mtf_model.assembly.output_guard import OutputGuard
from mtf_model.assembly.spec_builder import SpecBuilder
from mtf_model.checkpoint.directory import ModelDirectory
from mtf_model.config.given import Given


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
