"""GPT-NeoX, Pythia and the models that are saved as one."""

import dataclasses
import re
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
    layer_norm,
    refuse_unimplemented,
    register,
)
from mtf_model.architectures.special_tokens import SpecialTokens
from mtf_model.errors import UsageError
from mtf_model.io.json_files import FRACTION, TRUTH, Kind
from mtf_model.tokenizers import byte_level, tokenizer_settings

# transformers 5 calls the head `lm_head`, and still saves it as `embed_out`.
_WORDS, _HEAD, _SAVED_HEAD = "embed_in.weight", "lm_head.weight", "embed_out.weight"
_OUR_HEAD = "transformer/logits/kernel"
# Causal masks and rotary frequencies, which older files hold as if they were weights.
_UNUSED = re.compile(r"attention\.((masked_)?bias|rotary_emb\.inv_freq)$")
# Each has Mesh TensorFlow's name here, where "gelu" is approximate without `Layers.exact_gelu`.
_ACTIVATIONS = {
    **dict.fromkeys(("gelu", "gelu_new", "gelu_fast", "gelu_pytorch_tanh"), "gelu"),
    **{"relu": "relu", "silu": "swish", "swish": "swish"},
}


@register
@dataclasses.dataclass(frozen=True)
class GptNeoXArchitecture(Architecture):
    """A decoder with RoPE on a part of each head, whose two layers usually run side by side.

    The fields and their defaults are those of config.json in transformers 4, which 5 reads as well.
    """

    name = "GPT-NeoX"
    model_types = ("gpt_neox",)
    network_type = "lm"
    vocabulary_files = (byte_level.TOKENIZER_FILE, *tokenizer_settings.PATTERNS)
    config_fields: ClassVar[Mapping[str, Kind]] = {
        **llama_config.FIELDS,
        **dict.fromkeys(("layer_norm_eps", "attention_dropout", "hidden_dropout"), FRACTION),
        "use_parallel_residual": TRUTH,
    }

    vocab_size: int = 50432
    hidden_size: int = 6144
    intermediate_size: int = 24576
    num_hidden_layers: int = 44
    num_attention_heads: int = 64
    max_position_embeddings: int = 2048
    hidden_act: str = "gelu"
    layer_norm_eps: float = 1e-5
    attention_dropout: float = 0.0
    hidden_dropout: float = 0.0
    attention_bias: bool = True
    use_parallel_residual: bool = True
    tie_word_embeddings: bool = False
    rotary_pct: float = 0.25
    rotary_emb_base: float = 10000.0
    rope_scaling: Mapping[str, Any] | None = None
    special: SpecialTokens = dataclasses.field(default_factory=SpecialTokens)

    @classmethod
    def _config_names(cls) -> list[str]:
        return [field.name for field in dataclasses.fields(cls) if field.name != "special"]

    @classmethod
    def from_config(cls, config: Mapping[str, Any], source: str) -> Self:
        found = cls(**{name: config[name] for name in cls._config_names() if name in config})
        rope = dict(config.get("rope_scaling") or config.get("rope_parameters") or {})
        share = rope.pop("partial_rotary_factor", found.rotary_pct)
        size, rest = divmod(found.hidden_size, found.num_attention_heads)
        if rest:
            raise UsageError(
                f"{source} has num_attention_heads={found.num_attention_heads}, which must divide "
                f"hidden_size={found.hidden_size}. Fetch its config.json again."
            )
        if not FRACTION.accepts(share) or int(size * share) not in range(2, size + 1, 2):
            raise UsageError(
                f"{source} has rotary_pct={share!r}, which must choose an even number of a head's "
                f"{size} channels. Choose another model."
            )
        fixed = {"hidden_act": tuple(_ACTIVATIONS), "partial_rotary_factor": (share, None)}
        refuse_unimplemented(config, {**fixed, "is_causal": (True,)}, source, ["is_decoder"])
        fields = {"rope_theta": found.rotary_emb_base, "rope_parameters": rope}
        base, scaling = llama_config.read_rope(fields, found.max_position_embeddings, source)
        return dataclasses.replace(
            found, rotary_pct=share, rotary_emb_base=base, rope_scaling=scaling
        )

    def with_vocabulary(self, vocabulary: Any) -> Self:
        return dataclasses.replace(self, special=SpecialTokens.of_rotary_decoder(vocabulary))

    def as_gin(self) -> str:
        bindings = {
            "d_model": self.hidden_size,
            "d_ff": self.intermediate_size,
            "d_kv": self.hidden_size // self.num_attention_heads,
            "num_heads": self.num_attention_heads,
            "num_layers": self.num_hidden_layers,
            "dropout_rate": float(self.hidden_dropout),
            "SelfAttention.dropout_rate": float(self.attention_dropout),
            "DenseReluDense.activation": _ACTIVATIONS[self.hidden_act],
            "Unitransformer.max_length": self.max_position_embeddings,
            "Unitransformer.shared_embedding_and_softmax_weights": self.tie_word_embeddings,
            "Layers.exact_gelu": self.hidden_act == "gelu",
            "Layers.norm_epsilon": self.layer_norm_eps,
            "Layers.attention_bias": self.attention_bias,
            "Layers.parallel_residual": self.use_parallel_residual,
            "Layers.rotary_fraction": self.rotary_pct,
            "Layers.rotary_base": self.rotary_emb_base,
            "Layers.rotary_scaling": self.rope_scaling,
            **self.special.bindings(),
        }
        return as_bindings(bindings, "pythia.70M.gin")

    def tensors(self) -> Iterator[Correspondence]:
        yield Correspondence(_WORDS, "transformer/embedding", vocabulary_axis=0)
        yield from layer_norm("final_layer_norm", "transformer")
        if not self.tie_word_embeddings:
            yield Correspondence(_HEAD, _OUR_HEAD, transposed=True, vocabulary_axis=1)
        for block in range(self.num_hidden_layers):
            theirs, ours = f"layers.{block}", f"transformer/block_{block:03}"
            yield from layer_norm(f"{theirs}.input_layernorm", f"{ours}/layer_000")
            yield from layer_norm(f"{theirs}.post_attention_layernorm", f"{ours}/layer_001")
            yield from self._attention(f"{theirs}.attention", f"{ours}/layer_000/SelfAttention")
            for module, matrix in (("dense_h_to_4h", "wi"), ("dense_4h_to_h", "wo")):
                dense = f"{ours}/layer_001/DenseReluDense/{matrix}"
                yield Correspondence(f"{theirs}.mlp.{module}.weight", f"{dense}/kernel", True)
                yield Correspondence(f"{theirs}.mlp.{module}.bias", f"{dense}/bias")

    def _attention(self, theirs: str, ours: str) -> Iterator[Correspondence]:
        fused, heads = f"{theirs}.query_key_value", self.num_attention_heads
        for matrix in (f"{ours}/{n}" for n in "qkv"):
            yield Correspondence(f"{fused}.weight", matrix, transposed=True, interleaved=heads)
            if self.attention_bias:
                bias = f"{matrix}_bias"
                yield Correspondence(f"{fused}.bias", bias, heads=(heads,), interleaved=heads)
        yield Correspondence(f"{theirs}.dense.weight", f"{ours}/o", transposed=True)
        if self.attention_bias:
            yield Correspondence(f"{theirs}.dense.bias", f"{ours}/o_bias")

    def copies(self) -> Mapping[str, str]:
        return {_HEAD: _WORDS} if self.tie_word_embeddings else {}

    def normalize_tensors(self, tensors: Tensors) -> Tensors:
        return {
            _HEAD if name == _SAVED_HEAD else name.removeprefix("gpt_neox."): tensor
            for name, tensor in tensors.items()
            if not _UNUSED.search(name)
        }

    def normalize_adapter(self, tensors: Tensors) -> Tensors:
        return {re.sub(r"^embed_out\.", "lm_head.", name): each for name, each in tensors.items()}

    def read_vocabulary(self, folder: str, tensors: Tensors, source: str) -> Any:
        return special_tokens.read_tokenizer(folder, tensors[_WORDS].get_shape()[0], source)

    @classmethod
    def from_model(cls, model: ExportedModel) -> Self:
        options, stack = model.network.options[0], model.transformer
        if options.positions != "rotary" or "transformer/layer_norm/scale" not in model.shapes:
            raise NotThisFamilyError("it lacks rotary positions or Layers.norm = 'layer'")
        attention, feed_forward = stack.layer_stack.layers[:2]
        names = {"gelu": "gelu_new", "relu": "relu", "swish": "silu"}
        return cls(
            vocab_size=model.vocabulary.vocab_size - 1,
            hidden_size=stack.model_dim.size,
            intermediate_size=feed_forward.hidden_size,
            num_hidden_layers=stack.layer_stack.num_layers // 2,
            num_attention_heads=attention.num_heads,
            max_position_embeddings=model.max_length,
            hidden_act="gelu" if options.exact_gelu else names[feed_forward.activation],
            layer_norm_eps=options.norm_epsilon or cls.layer_norm_eps,
            attention_dropout=attention.dropout_rate,
            hidden_dropout=model.network.bindings.take_macro("dropout_rate"),
            attention_bias=options.attention_bias,
            use_parallel_residual=options.parallel_residual,
            tie_word_embeddings=_OUR_HEAD not in model.shapes,
            rotary_pct=options.rotary_fraction,
            rotary_emb_base=options.rotary_base,
            rope_scaling=options.rotary_scaling,
            special=SpecialTokens.of_model(model),
        )

    def exported_name(self, tensor: str) -> str:
        return _SAVED_HEAD if tensor == _HEAD else f"gpt_neox.{tensor}"

    def peft_name(self, tensor: str) -> str:
        return tensor if tensor == _HEAD else self.exported_name(tensor)

    def as_config(self) -> dict[str, Any]:
        kind = {"architectures": ["GPTNeoXForCausalLM"], "model_type": "gpt_neox"}
        return {**kind, **{name: getattr(self, name) for name in self._config_names()}}

    def export_files(self, model: ExportedModel) -> dict[str, Any]:
        longest = self.max_position_embeddings
        return self.special.export_rotary_decoder(model, self.as_config(), longest)
