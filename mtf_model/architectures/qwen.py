"""Qwen2 and Qwen3: Llamas in which some blocks may have a sliding window.

Qwen2, as which Qwen 1.5 and 2.5 are saved too, has biases on queries, keys and values. Qwen3
normalizes its queries and keys.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar, Self

from mtf_model.architectures.llama import LlamaArchitecture
from mtf_model.architectures.llama_config import FULL, SLIDING, sliding_blocks
from mtf_model.architectures.protocol import register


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
        sliding = tuple(range({**cls.defaults, **config}["max_window_layers"], blocks))
        if (kinds := config.get("layer_types")) is not None:
            sliding = sliding_blocks(kinds, blocks, source)
        if not (sliding and plain.sliding_window and config.get("use_sliding_window")):
            return dataclasses.replace(plain, sliding_window=None)
        some = sliding if len(sliding) < blocks else ()
        return dataclasses.replace(plain, sliding_window_blocks=some)

    def as_config(self) -> dict[str, Any]:
        blocks = range(self.num_hidden_layers)
        sliding = (self.sliding_window_blocks or blocks) if self.sliding_window else ()
        return {
            **super().as_config(),
            "use_sliding_window": bool(sliding),
            "max_window_layers": min(sliding, default=len(blocks)),
            "layer_types": [SLIDING if block in sliding else FULL for block in blocks],
        }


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
