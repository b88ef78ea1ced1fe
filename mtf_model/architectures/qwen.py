"""Qwen2 and Qwen3: Llamas whose later blocks may have a sliding window.

Qwen2, as which Qwen 1.5 and 2.5 are saved too, has biases on queries, keys and values. Qwen3
normalizes its queries and keys.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar, Self

from mtf_model.architectures.llama import LlamaArchitecture
from mtf_model.architectures.registry import register
from mtf_model.errors import UsageError

_FULL, _SLIDING = "full_attention", "sliding_attention"


class _Qwen(LlamaArchitecture):
    own_fields: ClassVar[tuple[str, ...]] = (
        *("use_sliding_window", "sliding_window", "max_window_layers", "layer_types"),
    )
    defaults: ClassVar[Mapping[str, Any]] = {
        "vocab_size": 151936,
        "intermediate_size": 22016,
        "num_key_value_heads": 32,
        "max_position_embeddings": 32768,
        "sliding_window": 4096,
        "max_window_layers": 28,
    }

    @classmethod
    def from_config(cls, config: Mapping[str, Any], source: str) -> Self:
        plain = super().from_config(config, source)
        blocks = plain.num_hidden_layers
        window = plain.sliding_window if config.get("use_sliding_window") else None
        full = min(blocks, plain.max_window_layers) if window else blocks
        if (kinds := config.get("layer_types")) is not None:
            full = kinds.count(_FULL) if window else blocks
            if kinds != [_FULL] * full + [_SLIDING] * (blocks - full) or full > blocks:
                raise UsageError(
                    f"{source} has layer_types that are not implemented. Its {blocks} blocks must "
                    f"be {_FULL!r}, and then {_SLIDING!r} if use_sliding_window is true. Choose "
                    "another model."
                )
        if full == blocks:
            return dataclasses.replace(plain, sliding_window=None, max_window_layers=0)
        return dataclasses.replace(plain, max_window_layers=full)

    def as_config(self) -> dict[str, Any]:
        return {**super().as_config(), "use_sliding_window": self.sliding_window is not None}


@register
class Qwen2Architecture(_Qwen):
    name = "Qwen2"
    model_types = ("qwen2",)
    class_name = "Qwen2ForCausalLM"
    has_output_bias = False

    @classmethod
    def from_config(cls, config: Mapping[str, Any], source: str) -> Self:
        return dataclasses.replace(super().from_config(config, source), attention_bias=True)


@register
class Qwen3Architecture(_Qwen):
    name = "Qwen3"
    model_types = ("qwen3",)
    class_name = "Qwen3ForCausalLM"
    own_fields = (*_Qwen.own_fields, "attention_bias")
    defaults: ClassVar[Mapping[str, Any]] = {**_Qwen.defaults, "head_dim": 128}
    has_qk_norm = True
