"""Takes the arguments and module that t5 retired, and that published scripts still use."""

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
            vocabulary = t5_data.SentencePieceVocabulary(
                str(sentencepiece_model_path), t5_data.DEFAULT_EXTRA_IDS
            )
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
