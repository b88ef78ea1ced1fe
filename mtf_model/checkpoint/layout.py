"""The names of a model directory's files. Nothing here loads TensorFlow."""

import os
import re

from mtf_model.io import storage

MANIFEST = "mtf_model.json"
CONFIG = "operative_config.gin"
POINTER = "checkpoint"
TEMPLATES = "mtf_model.templates.json"

_VOCABULARIES = re.compile(r"(inputs\.)?(spiece\.model|tokenizer\.json)")
_FILES = re.compile(
    r"checkpoint|operative_config\.gin|mtf_model(\.templates)?\.json|graph\.pbtxt"
    r"|metrics\.jsonl(\.\d+)?"
    f"|{_VOCABULARIES.pattern}"
    r"|(model\.ckpt-\d+|frozen\.ckpt)\..+|trainer-.+\.lease|events\.out\.tfevents\..+"
)
# For damaged checkpoints, profiles, and the results of `Estimator.evaluate`.
_FOLDERS = re.compile(r"damaged|plugins|eval")


def files_in(directory: str) -> list[str]:
    """Returns the paths in a directory whose names are those of files that training writes."""
    return _matching(directory, _FILES)


def folders_in(directory: str) -> list[str]:
    """Returns the paths in a directory whose names are those of folders that training writes in."""
    return _matching(directory, _FOLDERS)


def is_a_vocabulary(path: str) -> bool:
    return _VOCABULARIES.fullmatch(os.path.basename(path)) is not None


def _matching(directory: str, names: re.Pattern[str]) -> list[str]:
    return [
        os.path.join(directory, n) for n in filter(names.fullmatch, storage.names_in(directory))
    ]
