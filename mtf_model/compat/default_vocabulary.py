"""Serves t5's default vocabulary without a cloud account.

t5 names it by a `gs://` path. The same file is in the Hub's t5-small, and in the directory of any
model that was trained with it.
"""

import hashlib
import os
from types import ModuleType
from typing import Any

from mtf_model.system import hub, storage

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
