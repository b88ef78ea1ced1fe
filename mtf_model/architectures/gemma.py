"""Gemma 2, and Gemma 3 without its vision tower."""

import dataclasses
import re
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, Self

from mtf_model import limits
from mtf_model.architectures import llama_config, special_tokens
from mtf_model.architectures.gemma_stack import GemmaStack
from mtf_model.architectures.llama_config import FULL, SLIDING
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
from mtf_model.errors import UsageError
from mtf_model.io.json_files import OBJECT, TRUTH, Kind, check_fields, whole_number_up_to
from mtf_model.io.messages import say_once
from mtf_model.models.network import Network
from mtf_model.tokenizers import byte_level, tokenizer_settings

_WORDS, _HEAD = "embed_tokens.weight", "lm_head.weight"
_OUR_HEAD = "transformer/logits/kernel"
_NORMS = {
    "input_layernorm": "layer_000",
    "post_attention_layernorm": "layer_000/branch_norm",
    "pre_feedforward_layernorm": "layer_001",
    "post_feedforward_layernorm": "layer_001/branch_norm",
}
# With one stack, its sizes are the macros by which users adjust any model.
_MACROS = {
    "make_layer_stack.num_layers": "num_layers",
    "DenseReluDense.hidden_size": "d_ff",
    "SelfAttention.num_heads": "num_heads",
    "SelfAttention.key_value_size": "d_kv",
}
_GEMMA_3_FIELDS = {
    **llama_config.FIELDS,
    "sliding_window_pattern": whole_number_up_to(limits.LAYERS.most, 1),
}
_WITH_IMAGES = "gemma3"
_OF_IMAGES = re.compile(r"(model\.)?(vision_tower|multi_modal_projector)\..*")


@register
@dataclasses.dataclass(frozen=True)
class Gemma2Architecture(Architecture):
    """A decoder with a norm on both sides of each layer, and a sliding window in some blocks.

    Attributes:
        class_name: The model's class in transformers.
        preset: The gin file that has its layers.
        has_qk_norm: Whether queries and keys are normalized.
    """

    name = "Gemma 2"
    model_types: ClassVar[tuple[str, ...]] = ("gemma2",)
    network_type = "lm"
    vocabulary_files = (byte_level.TOKENIZER_FILE, *tokenizer_settings.PATTERNS)

    class_name: ClassVar[str] = "Gemma2ForCausalLM"
    preset: ClassVar[str] = "gemma2.2B.gin"
    has_qk_norm: ClassVar[bool] = False

    stack: GemmaStack
    vocab_size: int = 256000
    attention_dropout: float = 0.0
    tie_word_embeddings: bool = True
    special: SpecialTokens = dataclasses.field(default_factory=SpecialTokens)

    @classmethod
    def from_config(cls, config: Mapping[str, Any], source: str) -> Self:
        refuse_unimplemented(
            {"is_causal": config.get("is_causal", True)}, llama_config.FIXED, source
        )
        return cls(
            GemmaStack.from_config(config, source),
            attention_dropout=config.get("attention_dropout") or 0.0,
            tie_word_embeddings=config.get("tie_word_embeddings", True),
        )

    def with_vocabulary(self, vocabulary: Any) -> Self:
        return dataclasses.replace(self, special=SpecialTokens.of_rotary_decoder(vocabulary))

    def bindings(self) -> dict[str, Any]:
        return {
            "d_model": self.stack.hidden_size,
            **{_MACROS.get(n, n): v for n, v in self.stack.bindings("transformer").items()},
            "SelfAttention.dropout_rate": float(self.attention_dropout),
            "Unitransformer.max_length": self.stack.max_position_embeddings,
            "Unitransformer.shared_embedding_and_softmax_weights": self.tie_word_embeddings,
            "Layers.sliding_window_pattern": None,  # The stack lists its blocks.
            "Layers.logits_cap": self.stack.final_logit_softcapping,
            **self.special.bindings(),
        }

    def as_gin(self) -> str:
        return as_bindings(self.bindings(), self.preset)

    def tensors(self) -> Iterator[Correspondence]:
        yield Correspondence(_WORDS, "transformer/embedding", vocabulary_axis=0)
        yield Correspondence("norm.weight", "transformer/rms_norm/scale")
        if not self.tie_word_embeddings:
            yield Correspondence(_HEAD, _OUR_HEAD, transposed=True, vocabulary_axis=1)
        attention, dense = "layer_000/SelfAttention", "layer_001/DenseReluDense"
        modules = {theirs: f"{ours}/rms_norm/scale" for theirs, ours in _NORMS.items()}
        modules |= {f"self_attn.{n}_proj": f"{attention}/{n}" for n in "qkvo"}
        if self.has_qk_norm:
            modules |= {f"self_attn.{n}_norm": f"{attention}/{n}_norm/scale" for n in "qk"}
        for theirs, ours in (("gate", "wi_0"), ("up", "wi_1"), ("down", "wo")):
            modules[f"mlp.{theirs}_proj"] = f"{dense}/{ours}/kernel"
        for block in range(self.stack.num_hidden_layers):
            for theirs, ours in modules.items():
                yield Correspondence(
                    f"layers.{block}.{theirs}.weight",
                    f"transformer/block_{block:03}/{ours}",
                    transposed=theirs.endswith("_proj"),
                )

    def copies(self) -> Mapping[str, str]:
        return {_HEAD: _WORDS} if self.tie_word_embeddings else {}

    def normalize_tensors(self, tensors: Tensors) -> Tensors:
        return {name.removeprefix("model."): tensor for name, tensor in tensors.items()}

    def read_vocabulary(self, folder: str, tensors: Tensors, source: str) -> Any:
        return special_tokens.read_tokenizer(folder, tensors[_WORDS].get_shape()[0], source)

    @classmethod
    def from_model(cls, model: ExportedModel) -> Self:
        if not model.network.options[0].branch_norm:
            raise NotThisFamilyError("its layers or embeddings are of other kinds")
        return cls(
            GemmaStack.of_model(model, "transformer"),
            vocab_size=model.vocabulary.vocab_size - 1,
            attention_dropout=model.transformer.layer_stack.layers[0].dropout_rate,
            tie_word_embeddings=_OUR_HEAD not in model.shapes,
            special=SpecialTokens.of_model(model),
        )

    def tolerates(self, key: Key, network: Network) -> bool:
        return key[2] in GemmaStack.WRITTEN_IN_TWO_WAYS

    def exported_name(self, tensor: str) -> str:
        return tensor if tensor == _HEAD else f"model.{tensor}"

    def as_config(self) -> dict[str, Any]:
        own = ("vocab_size", "attention_dropout", "tie_word_embeddings")
        return {
            "architectures": [self.class_name],
            "model_type": self.model_types[0],
            **{name: getattr(self, name) for name in own},
            **self.stack.as_config(),
        }

    def export_files(self, model: ExportedModel) -> dict[str, Any]:
        longest = self.stack.max_position_embeddings
        return self.special.export_rotary_decoder(model, self.as_config(), longest)


@register
@dataclasses.dataclass(frozen=True)
class Gemma3Architecture(Gemma2Architecture):
    """It normalizes queries and keys in place of capping their products.

    Attributes:
        rope_local_base_freq: RoPE's base in the blocks with a window, where it is not scaled.
        has_vision_tower: Whether its source has one, where an adapter's modules have other names.
    """

    name = "Gemma 3"
    model_types = ("gemma3_text", _WITH_IMAGES)
    config_fields: ClassVar[Mapping[str, Kind]] = {
        "text_config": OBJECT.or_null(),
        "tie_word_embeddings": TRUTH,
    }
    class_name = "Gemma3ForCausalLM"
    preset = "gemma3.1B.gin"
    has_qk_norm = True

    rope_local_base_freq: float = 10000.0
    has_vision_tower: bool = False

    @classmethod
    def from_config(cls, config: Mapping[str, Any], source: str) -> Self:
        if has_vision_tower := config.get("model_type") == _WITH_IMAGES:
            refuse_unimplemented(config, {}, source)
            # With images, transformers ties the head as the outer config says, and never caps it.
            outer = {"tie_word_embeddings": config.get("tie_word_embeddings", True)}
            config = {**(config.get("text_config") or {}), **outer, "final_logit_softcapping": None}
        by_kind = config.get("rope_parameters") or {}
        try:
            check_fields(config, _GEMMA_3_FIELDS)
            check_fields(by_kind, dict.fromkeys((FULL, SLIDING), OBJECT.or_null()))
        except ValueError as error:
            raise UsageError(f"{source} is damaged: {error}. Fetch it again.") from None
        blocks = range(config.get("num_hidden_layers", GemmaStack.num_hidden_layers))
        period = config.get("sliding_window_pattern", 6)
        kinds = config.get("layer_types") or [SLIDING if (n + 1) % period else FULL for n in blocks]
        defaults = {"max_position_embeddings": 131072, "final_logit_softcapping": None}
        overruled = {
            "layer_types": kinds,
            "rope_theta": config.get("rope_theta", 1e6),
            "rope_parameters": {**(by_kind.get(FULL) or {}), **(config.get("rope_scaling") or {})},
            "rope_scaling": None,
            "attn_logit_softcapping": None,  # transformers reads this field, and does not apply it.
        }
        found = super().from_config({**defaults, **config, **overruled}, source)
        local = {
            "rope_theta": config.get("rope_local_base_freq", cls.rope_local_base_freq),
            "rope_parameters": by_kind.get(SLIDING),
        }
        base, scaling = llama_config.read_rope(local, found.stack.max_position_embeddings, source)
        if scaling:
            raise UsageError(
                f"{source} scales RoPE in its blocks with a sliding window, which is not "
                "implemented. It would give other results, so choose another model."
            )
        return dataclasses.replace(
            found, rope_local_base_freq=base, has_vision_tower=has_vision_tower
        )

    def bindings(self) -> dict[str, Any]:
        base = self.rope_local_base_freq if self.stack.sliding else None
        return {**super().bindings(), "Layers.rotary_window_base": base}

    def normalize_tensors(self, tensors: Tensors) -> Tensors:
        of_text = {name: each for name, each in tensors.items() if not _OF_IMAGES.fullmatch(name)}
        if len(of_text) < len(tensors):
            say_once("Only this Gemma 3's language model is read, so it takes no images.")
        return super().normalize_tensors(
            {name.replace("language_model.", "", 1): each for name, each in of_text.items()}
        )

    def normalize_adapter(self, tensors: Tensors) -> Tensors:
        """transformers has moved the language model, and old adapters name its former place."""
        return {self.peft_name(n): each for n, each in self.normalize_tensors(tensors).items()}

    def peft_name(self, tensor: str) -> str:
        if tensor.startswith("lm_head."):
            return tensor
        return f"model.language_model.{tensor}" if self.has_vision_tower else f"model.{tensor}"

    @classmethod
    def from_model(cls, model: ExportedModel) -> Self:
        found = super().from_model(model)
        source = model.vocabulary.settings.fields_of(tokenizer_settings.CONFIG)
        return dataclasses.replace(
            found,
            stack=dataclasses.replace(found.stack, attn_logit_softcapping=None),
            rope_local_base_freq=model.network.options[0].rotary_window_base or 10000.0,
            has_vision_tower=source.get("model_type") == _WITH_IMAGES,
        )

    def as_config(self) -> dict[str, Any]:
        """RoPE's fields are those of transformers 4, which 5 reads as well."""
        return {**super().as_config(), "rope_local_base_freq": self.rope_local_base_freq}
