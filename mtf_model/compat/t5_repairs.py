"""Makes t5 import without torch or a cloud account, and restores what its published scripts use.

t5 names it by a `gs://` path. The same file is in the Hub's t5-small, and in the directory of any
model that was trained with it.
"""

import contextlib
import contextvars
import hashlib
import importlib
import os
import pathlib
import sys
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from mtf_model.io import hub, storage


def restore_sentencepiece_model_path(t5_data: ModuleType) -> None:
    """Patches `t5.data`: tasks take `sentencepiece_model_path=`, which meant 100 extra ids too."""
    registry = t5_data.TaskRegistry
    add = registry.add.__func__

    def add_with_path(
        cls: type, /, *args: Any, sentencepiece_model_path: Any = None, **kwargs: Any
    ) -> Any:
        if sentencepiece_model_path is not None:
            path = str(sentencepiece_model_path)
            extra_ids = 0 if _has_extra_ids(path) else t5_data.DEFAULT_EXTRA_IDS
            vocabulary = t5_data.SentencePieceVocabulary(path, extra_ids)
            names = kwargs.get("output_features") or ["inputs", "targets"]
            if not isinstance(names, list):
                raise TypeError(
                    "Give sentencepiece_model_path or features with vocabularies, not both."
                )
            kwargs["output_features"] = {name: t5_data.Feature(vocabulary) for name in names}
        return add(cls, *args, **kwargs)

    registry.add = classmethod(add_with_path)

    moved = ModuleType("t5.data.sentencepiece_vocabulary")
    vars(moved)["SentencePieceVocabulary"] = t5_data.SentencePieceVocabulary
    sys.modules[moved.__name__] = vars(t5_data)["sentencepiece_vocabulary"] = moved


def _has_extra_ids(path: str) -> bool:
    """Returns whether a local SentencePiece file has them already, as `mtf-model vocabulary`'s do.

    Any other path is left unread, since seqio opens a vocabulary only when it is first used.
    """
    if not os.path.isfile(path):
        return False
    # A piece's text is stored as it is, in UTF-8.
    return "\N{LOWER ONE EIGHTH BLOCK}<extra_id_0>".encode() in pathlib.Path(path).read_bytes()


# Importing it registers all that t5's gin files name without an import.
MODULE = "t5.models.mesh_transformer"

_IS_ON_DEMAND = contextvars.ContextVar("is_on_demand", default=True)


def register_on_demand() -> None:
    """Has gin import t5 and look again whenever it knows no configurable of a name."""
    from gin import config

    search = config._REGISTRY.matching_selectors

    def matching_selectors(selector: str) -> list[str]:
        if not search(selector) and MODULE not in sys.modules and _IS_ON_DEMAND.get():
            importlib.import_module(MODULE)
        return list(search(selector))

    config._REGISTRY.matching_selectors = matching_selectors


@contextlib.contextmanager
def not_on_demand() -> Iterator[None]:
    token = _IS_ON_DEMAND.set(False)
    try:
        yield
    finally:
        _IS_ON_DEMAND.reset(token)


@contextlib.contextmanager
def registering_late() -> Iterator[None]:
    """Lets t5 be imported after a script has locked gin, as `gin.finalize` does."""
    import gin

    with gin.unlock_config():
        yield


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


CLOUD_PATH = "gs://t5-data/vocabs/cc_all.32000/sentencepiece.model"
_SHA256 = "d60acb128cf7b7f2536e8f38a5b18a05535c9e14c7a355904270e15b0945ea86"

_local_copies: set[bytes] = set()


def offer(model: bytes) -> None:
    """Remembers a SentencePiece model if it is t5's default, so that it need not be downloaded."""
    if hashlib.sha256(model).hexdigest() == _SHA256:
        _local_copies.add(model)


def redirect(vocabularies: ModuleType) -> None:
    """Patches `seqio.vocabularies`, where every SentencePiece model is loaded."""
    load = vocabularies._load_model

    def load_without_the_cloud(path: str, *args: Any, **kwargs: Any) -> Any:
        if path == CLOUD_PATH:
            path = storage.in_memory(*_local_copies) if _local_copies else _download()
        return load(path, *args, **kwargs)

    vars(vocabularies)["_load_model"] = load_without_the_cloud


def _download() -> str:
    file = "spiece.model"
    return os.path.join(hub.download(hub.T5_SMALL, [file], enough=[file]), file)
