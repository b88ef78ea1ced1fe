"""The command that starts each contender, and the copies of T5-Small that they read."""

import functools
import pathlib
import shutil
import subprocess
import sys
from typing import Any

NAME = "google-t5/t5-small"
LANGUAGE_MODEL = "openai-community/gpt2"
_HERE = pathlib.Path(__file__).parent

Command = list[Any]


class Entrants:
    """Conversions are made when first needed, in `folder`, and are not timed."""

    def __init__(self, folder: pathlib.Path) -> None:
        self.folder = folder

    @functools.cached_property
    def model(self) -> pathlib.Path:
        path = self.folder / "model"
        subprocess.run(mtf_model("import", NAME, "--model_dir", path), check=True)
        return path

    @functools.cached_property
    def language_model(self) -> pathlib.Path:
        path = self.folder / "language_model"
        subprocess.run(mtf_model("import", LANGUAGE_MODEL, "--model_dir", path), check=True)
        return path

    @functools.cached_property
    def _without_vocabulary(self) -> pathlib.Path:
        """A copy of the model for the workloads that are given as ids."""
        left_out = shutil.ignore_patterns("mtf_model.json", "spiece.model")
        return shutil.copytree(self.model, self.folder / "ids", ignore=left_out)

    def _converted(self, name: str) -> pathlib.Path:
        path = self.folder / "ctranslate2" / name
        if not path.exists():
            files = ["--copy_files", "tokenizer.json", *["spiece.model"] * (name == NAME)]
            subprocess.run([*self.converter(name, path), *files], check=True)
        return path

    def converter(self, name: str, path: pathlib.Path) -> Command:
        module = "ctranslate2.converters.transformers"
        return [_python("transformers"), "-m", module, "--model", name, "--output_dir", path]

    def ours(self, workload: str, precision: str, model: Any = None) -> Command:
        model = model or self._without_vocabulary
        return [sys.executable, _HERE / "ours.py", workload, model, precision]

    def original(self, workload: str) -> Command:
        return [_python("original"), _HERE / "original.py", workload, self._without_vocabulary]

    def transformers(self, workload: str, *arguments: Any, name: str = NAME) -> Command:
        return [_python("transformers"), _HERE / "with_transformers.py", workload, name, *arguments]

    def trl(self, *arguments: Any) -> Command:
        return [_python("transformers"), _HERE / "with_trl.py", *arguments]

    def ctranslate2(self, workload: str, *arguments: Any, name: str = NAME) -> Command:
        script = _HERE / "with_ctranslate2.py"
        return [_python("ctranslate2"), script, workload, self._converted(name), *arguments]


def mtf_model(*arguments: Any) -> Command:
    # Without -P, a checkout in the current folder would come before PYTHONPATH.
    return [sys.executable, "-P", "-m", "mtf_model", *map(str, arguments)]


def harness(*arguments: Any) -> Command:
    """Runs lm-evaluation-harness where it has transformers."""
    return [_python("harness"), "-P", "-m", "lm_eval", *map(str, arguments)]


def _python(peer: str) -> pathlib.Path:
    return _HERE.parent / f".venv-{peer}/bin/python"
