"""A stack of Gemma 2's blocks, of which Gemma has one and T5Gemma two."""

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar, Self

from mtf_model.architectures import llama_config
from mtf_model.architectures.protocol import ExportedModel, refuse_unimplemented
from mtf_model.errors import UsageError, is_number
from mtf_model.io.json_files import Kind, check_fields

_POSITIVE = Kind("a number above 0", lambda value: is_number(value) and value > 0)
_STACK_FIELDS = {
    **llama_config.FIELDS,
    "query_pre_attn_scalar": _POSITIVE,
    **dict.fromkeys(("attn_logit_softcapping", "final_logit_softcapping"), _POSITIVE.or_null()),
}
_FIXED = {"hidden_activation": ("gelu_pytorch_tanh", "gelu_new"), "attention_bias": (False,)}


@dataclasses.dataclass(frozen=True)
class GemmaStack:
    """One stack's config, with transformers' defaults. `sliding` lists blocks with a window."""

    # `of_model` reads these options, and `bindings` may spell the same value otherwise.
    WRITTEN_IN_TWO_WAYS: ClassVar = (
        *("num_memory_heads", "query_divisor"),
        *("sliding_window_blocks", "sliding_window_pattern"),
    )

    hidden_size: int = 2304
    intermediate_size: int = 9216
    num_hidden_layers: int = 26
    num_attention_heads: int = 8
    num_key_value_heads: int = 4
    head_dim: int = 256
    max_position_embeddings: int = 8192
    rms_norm_eps: float = 1e-6
    query_pre_attn_scalar: float = 256
    sliding_window: int | None = 4096
    attn_logit_softcapping: float | None = 50.0
    final_logit_softcapping: float | None = 30.0
    _: dataclasses.KW_ONLY
    rope_theta: float = 10000.0
    rope_scaling: Mapping[str, Any] | None = None
    sliding: tuple[int, ...] = ()

    @classmethod
    def from_config(cls, config: Mapping[str, Any], source: str) -> Self:
        try:
            check_fields(config, _STACK_FIELDS)
        except ValueError as error:
            raise UsageError(f"{source} is damaged: {error}. Fetch it again.") from None
        names = [field.name for field in dataclasses.fields(cls) if not field.kw_only]
        refuse_unimplemented(
            config, _FIXED, source, ("sliding_window", "layer_types", "is_decoder")
        )
        plain = cls(**{name: config[name] for name in names if name in config})
        llama_config.check_heads(plain.num_attention_heads, plain.num_key_value_heads, source)
        sliding = tuple(range(0, plain.num_hidden_layers, 2))
        if (kinds := config.get("layer_types")) is not None:
            sliding = llama_config.sliding_blocks(kinds, plain.num_hidden_layers, source)
        base, scaling = llama_config.read_rope(config, plain.max_position_embeddings, source)
        sliding = sliding if plain.sliding_window else ()
        return dataclasses.replace(plain, rope_theta=base, rope_scaling=scaling, sliding=sliding)

    @classmethod
    def of_model(cls, model: ExportedModel, name: str) -> Self:
        """Reads the "encoder", the "decoder", or a language model's only stack, "transformer"."""
        stack = model.transformer if name == "transformer" else getattr(model.transformer, name)
        options = model.network.options[name == "decoder"]
        layers = stack.layer_stack.layers
        attention, blocks = layers[0], len(layers) // (3 if name == "decoder" else 2)
        window = options.sliding_window
        return cls(
            hidden_size=stack.model_dim.size,
            intermediate_size=layers[-1].hidden_size,
            num_hidden_layers=blocks,
            num_attention_heads=attention.num_heads,
            num_key_value_heads=attention.num_memory_heads or attention.num_heads,
            head_dim=attention.key_value_size,
            max_position_embeddings=model.max_length,
            rms_norm_eps=options.norm_epsilon or cls.rms_norm_eps,
            query_pre_attn_scalar=options.query_divisor or attention.key_value_size,
            sliding_window=window - (name == "encoder") if window else cls.sliding_window,
            attn_logit_softcapping=options.attention_cap,
            final_logit_softcapping=model.network.options[-1].logits_cap,
            rope_theta=options.rotary_base,
            rope_scaling=options.rotary_scaling,
            sliding=tuple(block for block in range(blocks) if options.window_of(block)),
        )

    def bindings(self, name: str) -> dict[str, Any]:
        is_grouped = self.num_key_value_heads != self.num_attention_heads
        # In the encoder, transformers' window includes the keys at exactly that distance.
        window = (self.sliding_window or 0) + (name == "encoder")
        return {
            "make_layer_stack.num_layers": self.num_hidden_layers,
            "DenseReluDense.hidden_size": self.intermediate_size,
            "SelfAttention.num_heads": self.num_attention_heads,
            "SelfAttention.num_memory_heads": self.num_key_value_heads if is_grouped else 0,
            "SelfAttention.key_value_size": self.head_dim,
            "Layers.norm_epsilon": self.rms_norm_eps,
            "Layers.rotary_base": self.rope_theta,
            "Layers.rotary_scaling": self.rope_scaling,
            "Layers.query_divisor": self.query_pre_attn_scalar,
            "Layers.attention_cap": self.attn_logit_softcapping,
            "Layers.sliding_window": window if self.sliding else None,
            "Layers.sliding_window_blocks": self.sliding,
        }

    def as_config(self) -> dict[str, Any]:
        fields, blocks = dataclasses.asdict(self), range(self.num_hidden_layers)
        sliding = fields.pop("sliding")
        kinds = [llama_config.SLIDING if n in sliding else llama_config.FULL for n in blocks]
        return {**fields, "layer_types": kinds, "hidden_activation": "gelu_pytorch_tanh"}
