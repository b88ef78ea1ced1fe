"""Makes `t5.models` importable without torch, with our `MtfModel` in it."""

import importlib
import sys
from types import ModuleType
from typing import Any


def models_without_torch(package: ModuleType) -> None:
    """Fills `t5.models`, whose own code imports torch without declaring it.

    `t5.models.mtf_model` is replaced too. The original class would register a second `MtfModel`
    with gin, which makes every `MtfModel.*` binding in an operative config ambiguous.
    """
    replaced = ModuleType("t5.models.mtf_model")
    vars(replaced)["__getattr__"] = _model_class
    sys.modules[replaced.__name__] = replaced
    vars(package).update(mtf_model=replaced, __getattr__=_model_class)
    importlib.import_module("t5.models.mesh_transformer")
    # A script may next parse a config that binds `MtfModel`, so the class is registered now.
    importlib.import_module("mtf_model.model")


def _model_class(name: str) -> Any:
    homes = {"MtfModel": "mtf_model.model", "HfPyTorchModel": "t5.models.hf_model"}
    if name not in homes:
        raise AttributeError(f"module 't5.models' has no attribute {name!r}")
    return getattr(importlib.import_module(homes[name]), name)
