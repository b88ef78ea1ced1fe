"""Mistral: a Llama with no biases, and perhaps a sliding window in every block."""

from collections.abc import Mapping
from typing import Any, ClassVar

from mtf_model.architectures.llama import LlamaArchitecture
from mtf_model.architectures.protocol import register


@register
class MistralArchitecture(LlamaArchitecture):
    name = "Mistral"
    model_types = ("mistral",)
    class_name = "MistralForCausalLM"
    own_fields = ("sliding_window",)
    defaults: ClassVar[Mapping[str, Any]] = {
        "intermediate_size": 14336,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072,
        "sliding_window": 4096,
    }
