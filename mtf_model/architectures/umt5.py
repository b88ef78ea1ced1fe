"""umT5 and Pile-T5: T5 1.1, with a table of relative position biases in every block."""

from collections.abc import Mapping
from typing import Any, ClassVar

from mtf_model.architectures.registry import register
from mtf_model.architectures.t5 import MULTILINGUAL_DEFAULTS, T5Architecture


@register
class Umt5Architecture(T5Architecture):
    name = "umT5"
    model_types = ("umt5",)
    class_name = "UMT5ForConditionalGeneration"
    defaults: ClassVar[Mapping[str, Any]] = MULTILINGUAL_DEFAULTS
    has_biases_in_each_block = True

    @classmethod
    def recognizes(cls, config: Mapping[str, Any]) -> bool:
        return config.get("model_type") in cls.model_types
