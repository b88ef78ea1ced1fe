"""Llama 1 to 3, and the models that are saved as one, such as SmolLM2 and TinyLlama.

Mistral and Qwen are subclasses. Each reads and writes the few options in which it differs.
"""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, Self

from mtf_model.architectures import llama_config, special_tokens
from mtf_model.architectures.protocol import (
    Architecture,
    Correspondence,
    ExportedModel,
    NotThisFamilyError,
    Tensors,
    as_bindings,
    refuse_unimplemented,
    register,
)
from mtf_model.architectures.special_tokens import SpecialTokens
from mtf_model.config.gin_internals import Key
from mtf_model.models.network import Network
from mtf_model.tokenizers import byte_level
from mtf_model.tokenizers.tokenizer_settings import CONFIG, PATTERNS

_WORDS, _HEAD = "embed_tokens.weight", "lm_head.weight"
_OUR_WORDS, _OUR_HEAD = "transformer/embedding", "transformer/logits/kernel"
_COMMON_FIELDS = (
    *("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers"),
    *("num_attention_heads", "num_key_value_heads", "head_dim", "max_position_embeddings"),
    *("rms_norm_eps", "attention_dropout", "tie_word_embeddings"),
)


@register
@dataclasses.dataclass(frozen=True)
class LlamaArchitecture(Architecture):
    """A decoder with RMSNorm, RoPE, grouped-query attention and SwiGLU.

    The fields are named as in config.json, where it has them.

    Attributes:
        class_name: The model's class in transformers.
        defaults: What transformers takes for the fields that a config.json lacks.
        own_fields: The fields of config.json that not all of these families have.
        has_output_bias: Whether `attention_bias` is also on attention's output projection.
        has_qk_norm: Whether queries and keys are normalized.
    """

    name = "Llama"
    model_types: ClassVar[tuple[str, ...]] = ("llama",)
    network_type = "lm"
    vocabulary_files = (byte_level.TOKENIZER_FILE, *PATTERNS)
    config_fields = llama_config.FIELDS

    class_name: ClassVar[str] = "LlamaForCausalLM"
    defaults: ClassVar[Mapping[str, Any]] = {}
    own_fields: ClassVar[tuple[str, ...]] = ("attention_bias", "mlp_bias")
    has_output_bias: ClassVar[bool] = True
    has_qk_norm: ClassVar[bool] = False

    vocab_size: int = 32000
    hidden_size: int = 4096
    intermediate_size: int = 11008
    num_hidden_layers: int = 32
    num_attention_heads: int = 32
    num_key_value_heads: int = 32
    head_dim: int = 128
    max_position_embeddings: int = 2048
    rms_norm_eps: float = 1e-6
    attention_dropout: float = 0.0
    tie_word_embeddings: bool = False
    rope_theta: float = 10000.0
    rope_scaling: Mapping[str, Any] | None = None
    attention_bias: bool = False
    mlp_bias: bool = False
    sliding_window: int | None = None
    sliding_window_blocks: tuple[int, ...] = ()
    special: SpecialTokens = dataclasses.field(default_factory=SpecialTokens)

    @classmethod
    def from_config(cls, config: Mapping[str, Any], source: str) -> Self:
        read = (*_COMMON_FIELDS, *cls.own_fields)
        refuse_unimplemented(config, llama_config.FIXED, source, cls.own_fields)
        given = {k: v for k, v in {**cls.defaults, **config}.items() if k in read and v is not None}
        fields = {f.name: given[f.name] for f in dataclasses.fields(cls) if f.name in given}
        heads = given.get("num_attention_heads", cls.num_attention_heads)
        fields.setdefault("head_dim", given.get("hidden_size", cls.hidden_size) // heads)
        llama_config.check_heads(heads, fields.setdefault("num_key_value_heads", heads), source)
        positions = given.get("max_position_embeddings", cls.max_position_embeddings)
        base, scaling = llama_config.read_rope(config, positions, source)
        return cls(**fields, rope_theta=base, rope_scaling=scaling)

    def with_vocabulary(self, vocabulary: Any) -> Self:
        return dataclasses.replace(self, special=SpecialTokens.of_rotary_decoder(vocabulary))

    def as_gin(self) -> str:
        is_grouped = self.num_key_value_heads != self.num_attention_heads
        bindings = {
            "d_model": self.hidden_size,
            "d_ff": self.intermediate_size,
            "d_kv": self.head_dim,
            "num_heads": self.num_attention_heads,
            "num_layers": self.num_hidden_layers,
            "SelfAttention.num_memory_heads": self.num_key_value_heads if is_grouped else 0,
            "SelfAttention.dropout_rate": float(self.attention_dropout),
            "DenseReluDense.use_bias": self.mlp_bias,
            "Unitransformer.max_length": self.max_position_embeddings,
            "Unitransformer.shared_embedding_and_softmax_weights": self.tie_word_embeddings,
            "Layers.norm_epsilon": self.rms_norm_eps,
            "Layers.rotary_base": self.rope_theta,
            "Layers.rotary_scaling": self.rope_scaling,
            "Layers.attention_bias": self.attention_bias,
            "Layers.attention_bias_on_output": self.has_output_bias,
            "Layers.qk_norm": self.has_qk_norm,
            "Layers.sliding_window": self.sliding_window,
            "Layers.sliding_window_blocks": self.sliding_window_blocks,
            **self.special.bindings(),
        }
        return as_bindings(bindings, "llama2.7B.gin")

    def tensors(self) -> Iterator[Correspondence]:
        yield Correspondence(_WORDS, _OUR_WORDS, vocabulary_axis=0)
        yield Correspondence("norm.weight", "transformer/rms_norm/scale")
        if not self.tie_word_embeddings:
            yield Correspondence(_HEAD, _OUR_HEAD, transposed=True, vocabulary_axis=1)
        shared, group = (
            self.num_key_value_heads,
            self.num_attention_heads // self.num_key_value_heads,
        )
        heads = {"q_bias": (shared, group), "k_bias": (shared,), "v_bias": (shared,)}
        for block in range(self.num_hidden_layers):
            for theirs, ours in self._block():
                yield Correspondence(
                    f"layers.{block}.{theirs}",
                    f"transformer/block_{block:03}/{ours}",
                    transposed=theirs.endswith("_proj.weight"),
                    heads=heads.get(ours.rpartition("/")[2], ()),
                )

    def _block(self) -> Iterator[tuple[str, str]]:
        """Yields their name and ours for each tensor of a block."""
        attention, dense = "layer_000/SelfAttention", "layer_001/DenseReluDense"
        yield "input_layernorm.weight", "layer_000/rms_norm/scale"
        yield "post_attention_layernorm.weight", "layer_001/rms_norm/scale"
        for n in "qkvo":
            yield f"self_attn.{n}_proj.weight", f"{attention}/{n}"
            if self.attention_bias and (n != "o" or self.has_output_bias):
                yield f"self_attn.{n}_proj.bias", f"{attention}/{n}_bias"
            if self.has_qk_norm and n in "qk":
                yield f"self_attn.{n}_norm.weight", f"{attention}/{n}_norm/scale"
        for theirs, ours in (("gate", "wi_0"), ("up", "wi_1"), ("down", "wo")):
            yield f"mlp.{theirs}_proj.weight", f"{dense}/{ours}/kernel"
            if self.mlp_bias:
                yield f"mlp.{theirs}_proj.bias", f"{dense}/{ours}/bias"

    def copies(self) -> Mapping[str, str]:
        return {_HEAD: _WORDS} if self.tie_word_embeddings else {}

    def normalize_tensors(self, tensors: Tensors) -> Tensors:
        # Older files hold the rotary frequencies, which transformers computes afresh too.
        return {
            name.removeprefix("model."): tensor
            for name, tensor in tensors.items()
            if not name.endswith("rotary_emb.inv_freq")
        }

    def read_vocabulary(self, folder: str, tensors: Tensors, source: str) -> Any:
        return special_tokens.read_tokenizer(folder, tensors[_WORDS].get_shape()[0], source)

    @classmethod
    def from_model(cls, model: ExportedModel) -> Self:
        options, stack = model.network.options[0], model.transformer
        if options.positions != "rotary" or options.norm != "rms":
            raise NotThisFamilyError("it lacks rotary positions or Layers.norm = 'rms'")
        special = SpecialTokens.of_model(model)
        attention, feed_forward = stack.layer_stack.layers[:2]
        found = cls(
            vocab_size=model.vocabulary.vocab_size - 1,
            hidden_size=stack.model_dim.size,
            intermediate_size=feed_forward.hidden_size,
            num_hidden_layers=stack.layer_stack.num_layers // 2,
            num_attention_heads=attention.num_heads,
            num_key_value_heads=attention.num_memory_heads or attention.num_heads,
            head_dim=attention.key_value_size,
            max_position_embeddings=model.max_length,
            rms_norm_eps=options.norm_epsilon or cls.rms_norm_eps,
            attention_dropout=attention.dropout_rate,
            tie_word_embeddings=_OUR_HEAD not in model.shapes,
            rope_theta=options.rotary_base,
            rope_scaling=options.rotary_scaling,
            attention_bias=options.attention_bias,
            mlp_bias=feed_forward.use_bias,
            sliding_window=options.sliding_window,
            sliding_window_blocks=options.sliding_window_blocks,
            special=special,
        )
        # The export is checked against what its config.json would be read as, so an option that
        # this family cannot write shows up as a difference.
        written = cls.from_config(found.as_config(), "The export")
        was_mistral = model.vocabulary.settings.fields_of(CONFIG).get("model_type") == "mistral"
        has_biases = found.attention_bias or found.mlp_bias
        if was_mistral and cls is LlamaArchitecture and not has_biases:
            raise NotThisFamilyError("it was imported as a Mistral")
        return dataclasses.replace(written, special=found.special)

    def tolerates(self, key: Key, network: Network) -> bool:
        # As many key heads as query heads can be written as that number or as 0.
        return key[2] == "num_memory_heads"

    def exported_name(self, tensor: str) -> str:
        return tensor if tensor == _HEAD else f"model.{tensor}"

    def as_config(self) -> dict[str, Any]:
        """RoPE's fields are those of transformers 4, which 5 reads as well."""
        values = dataclasses.asdict(self)
        names = (*_COMMON_FIELDS, "rope_theta", "rope_scaling", *self.own_fields)
        return {
            "architectures": [self.class_name],
            "model_type": self.model_types[0],
            "hidden_act": "silu",
            **{name: values[name] for name in names if name in values},
        }

    def export_files(self, model: ExportedModel) -> dict[str, Any]:
        longest = self.max_position_embeddings
        return self.special.export_rotary_decoder(model, self.as_config(), longest)
