"""Restores an argument and a module that t5 removed, and that published scripts still use."""

import os
import pathlib
import sys
from types import ModuleType
from typing import Any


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
