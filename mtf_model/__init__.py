"""Trains, evaluates and runs Mesh TensorFlow transformers.

Importing this package also makes `mesh_tensorflow` and `t5` importable on a current
TensorFlow. TensorFlow itself is loaded only when a name below is first used.
"""

import importlib
from typing import TYPE_CHECKING, Any

from mtf_model import compat
from mtf_model.compat.process import tune_process
from mtf_model.errors import TrainingError, UsageError

if TYPE_CHECKING:
    from mtf_model.data.tasks import register_task
    from mtf_model.generate.outputs import Hypothesis
    from mtf_model.io.hub import DownloadError
    from mtf_model.model import MtfModel
    from mtf_model.tokenizers.plain import ByteVocabulary
    from mtf_model.train.result import TrainResult

__version__ = "0.2.0"
__all__ = [
    "ByteVocabulary",
    "DownloadError",
    "Hypothesis",
    "MtfModel",
    "TrainResult",
    "TrainingError",
    "UsageError",
    "register_task",
    "tune_process",
]

_HOME_OF = {
    "ByteVocabulary": "mtf_model.tokenizers.plain",
    "DownloadError": "mtf_model.io.hub",
    "Hypothesis": "mtf_model.generate.outputs",
    "MtfModel": "mtf_model.model",
    "TrainResult": "mtf_model.train.result",
    "register_task": "mtf_model.data.tasks",
}

compat.install()


def __getattr__(name: str) -> Any:
    if name in _HOME_OF:
        return getattr(importlib.import_module(_HOME_OF[name]), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
