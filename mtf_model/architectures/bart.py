"""BART, DistilBART and the models that are saved as one. Several families are subclasses."""

import dataclasses
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar, Self

import numpy as np

from mtf_model import limits
from mtf_model.architectures import special_tokens
from mtf_model.architectures.protocol import (
    Architecture,
    Correspondence,
    ExportedModel,
    InMemory,
    NotThisFamilyError,
    Tensors,
    as_bindings,
    layer_norm,
    refuse_unimplemented,
    register,
)
from mtf_model.architectures.special_tokens import SpecialTokens
from mtf_model.errors import UsageError
from mtf_model.io.json_files import FRACTION, TRUTH, Kind, whole_number_up_to
from mtf_model.tokenizers import byte_level, tokenizer_settings

WORDS, _BIAS = "shared.weight", "final_logits_bias"
_STACKS = ("encoder", "decoder")
_COPIES = (*(f"{stack}.embed_tokens.weight" for stack in _STACKS), "lm_head.weight")
# Each has Mesh TensorFlow's name here, where "gelu" is approximate without `Layers.exact_gelu`.
_ACTIVATIONS = {
    "gelu": "gelu",
    "gelu_new": "gelu",
    "relu": "relu",
    "swish": "swish",
    "silu": "swish",
}
_RATES = (
    *("dropout", "attention_dropout", "activation_dropout"),
    *(f"{stack}_layerdrop" for stack in _STACKS),
)
_SIZES = {
    "vocab_size": limits.VOCABULARY,
    "d_model": limits.WIDTH,
    "max_position_embeddings": limits.LENGTH,
    **{f"{stack}_layers": limits.LAYERS for stack in _STACKS},
    **{f"{stack}_ffn_dim": limits.FEED_FORWARD for stack in _STACKS},
    **{f"{stack}_attention_heads": limits.HEADS for stack in _STACKS},
}


@register
@dataclasses.dataclass(frozen=True)
class BartArchitecture(Architecture):
    """A post-norm encoder-decoder with biases. Its fields and their defaults are config.json's.

    Attributes:
        class_name: The model's class in transformers.
        preset: The gin file that has its layers.
        defaults: What transformers takes for the fields that a config.json lacks, if not BART's.
        special_ids: What transformers takes for the ids that a config.json lacks.
        fixed: The values that each field may have, if it is implemented only in part.
        unused: The tensors that some files hold, and that nothing reads.
        has_logits_bias: Whether it has `final_logits_bias`.
        is_pre_norm: Whether the norms come before the layers, with one more after the last.
        starts_with_padding: Whether the decoder's first token is the padding, whose embedding
            transformers does not train.
    """

    name = "BART"
    model_types: ClassVar[tuple[str, ...]] = ("bart",)
    network_type = "bitransformer"
    vocabulary_files: ClassVar[tuple[str, ...]] = (*byte_level.FILES, *tokenizer_settings.PATTERNS)
    config_fields: ClassVar[Mapping[str, Kind]] = {
        **{name: whole_number_up_to(limit.most, 1) for name, limit in _SIZES.items()},
        **dict.fromkeys(_RATES, FRACTION),
        "scale_embedding": TRUTH,
    }

    class_name: ClassVar[str] = "BartForConditionalGeneration"
    preset: ClassVar[str] = "bart.base.gin"
    defaults: ClassVar[Mapping[str, Any]] = {}
    special_ids: ClassVar[Mapping[str, int]] = {
        "pad_token_id": 1,
        "eos_token_id": 2,
        "decoder_start_token_id": 2,
    }
    fixed: ClassVar[Mapping[str, tuple[Any, ...]]] = {
        "tie_word_embeddings": (True,),
        "activation_function": tuple(_ACTIVATIONS),
    }
    unused: ClassVar[str] = r"(en|de)coder\.version"
    has_logits_bias: ClassVar[bool] = True
    is_pre_norm: ClassVar[bool] = False

    vocab_size: int = 50265
    d_model: int = 1024
    max_position_embeddings: int = 1024
    encoder_layers: int = 12
    decoder_layers: int = 12
    encoder_ffn_dim: int = 4096
    decoder_ffn_dim: int = 4096
    encoder_attention_heads: int = 16
    decoder_attention_heads: int = 16
    activation_function: str = "gelu"
    scale_embedding: bool = False
    dropout: float = 0.1
    attention_dropout: float = 0.0
    activation_dropout: float = 0.0
    encoder_layerdrop: float = 0.0
    decoder_layerdrop: float = 0.0
    _: dataclasses.KW_ONLY
    special: SpecialTokens = dataclasses.field(default_factory=SpecialTokens)
    starts_with_padding: bool = False

    @classmethod
    def _config_names(cls) -> list[str]:
        return [field.name for field in dataclasses.fields(cls) if not field.kw_only]

    @classmethod
    def from_config(cls, config: Mapping[str, Any], source: str) -> Self:
        implied = ("normalize_before", "add_final_layer_norm") if cls.is_pre_norm else ()
        refuse_unimplemented(config, cls.fixed, source, implied)
        given = {**cls.defaults, **config}
        found = cls(**{name: given[name] for name in cls._config_names() if name in given})
        for name in (f"{stack}_attention_heads" for stack in _STACKS):
            if found.d_model % getattr(found, name):
                raise UsageError(
                    f"{source} has {name}={getattr(found, name)}, which must divide "
                    f"d_model={found.d_model}. Fetch its config.json again."
                )
        return found

    def with_vocabulary(self, vocabulary: Any) -> Self:
        special, size = SpecialTokens.of_vocabulary(vocabulary), len(vocabulary.our_ids)
        padding = vocabulary.our_ids[vocabulary.settings.ids("pad_token_id", size)].tolist()
        is_padding = special.start_token in padding
        return dataclasses.replace(self, special=special, starts_with_padding=is_padding)

    def as_gin(self) -> str:
        heads = self.encoder_attention_heads
        bindings = {
            "d_model": self.d_model,
            "d_ff": self.encoder_ffn_dim,
            "d_kv": self.d_model // heads,
            "num_heads": heads,
            "num_layers": self.encoder_layers,
            "dropout_rate": float(self.dropout),
            "SelfAttention.dropout_rate": float(self.attention_dropout),
            "DenseReluDense.dropout_rate": float(self.activation_dropout),
            "DenseReluDense.activation": _ACTIVATIONS[self.activation_function],
            "Unitransformer.max_length": self.max_position_embeddings,
            "Layers.exact_gelu": self.activation_function == "gelu",
            "Layers.scale_embeddings": self.scale_embedding,
            **self.special.bindings("decoder/"),
        }
        if self.starts_with_padding:
            bindings["decoder/Layers.train_start_token"] = False
        for stack in _STACKS:
            if rate := getattr(self, f"{stack}_layerdrop"):
                bindings[f"{stack}/Layers.layer_drop"] = rate
        if self.decoder_layers != self.encoder_layers:
            bindings["decoder/make_layer_stack.num_layers"] = self.decoder_layers
        if self.decoder_ffn_dim != self.encoder_ffn_dim:
            bindings["decoder/DenseReluDense.hidden_size"] = self.decoder_ffn_dim
        if (others := self.decoder_attention_heads) != heads:
            bindings["decoder/SelfAttention.num_heads"] = others
            bindings["decoder/SelfAttention.key_value_size"] = self.d_model // others
        return as_bindings(bindings, self.preset)

    def tensors(self) -> Iterator[Correspondence]:
        yield Correspondence(WORDS, "shared/embedding", vocabulary_axis=0)
        if self.has_logits_bias:
            yield Correspondence(_BIAS, "decoder/logits_bias", vocabulary_axis=0)
        for stack in _STACKS:
            yield from self.positions_of(stack)
            if self.is_pre_norm:
                yield from layer_norm(f"{stack}.layer_norm", stack)
            attentions = {"self_attn": "SelfAttention", "encoder_attn": "EncDecAttention"}
            if stack == "encoder":
                del attentions["encoder_attn"]
            heads = (getattr(self, f"{stack}_attention_heads"),)
            for block in range(getattr(self, f"{stack}_layers")):
                theirs, ours = f"{stack}.layers.{block}", f"{stack}/block_{block:03}/layer_00"
                for number, (module, layer) in enumerate(attentions.items()):
                    yield from _attention(f"{theirs}.{module}", f"{ours}{number}/{layer}", heads)
                    yield from layer_norm(f"{theirs}.{module}_layer_norm", f"{ours}{number}")
                last = f"{ours}{len(attentions)}"
                yield from layer_norm(f"{theirs}.final_layer_norm", last)
                for module, matrix in (("fc1", "wi"), ("fc2", "wo")):
                    dense = f"{last}/DenseReluDense/{matrix}"
                    yield Correspondence(f"{theirs}.{module}.weight", f"{dense}/kernel", True)
                    yield Correspondence(f"{theirs}.{module}.bias", f"{dense}/bias")

    def positions_of(self, stack: str) -> Iterator[Correspondence]:
        """Yields the tensors that a stack applies to its embeddings, before its first block."""
        yield Correspondence(f"{stack}.embed_positions.weight", f"{stack}/positional_embedding")
        yield from layer_norm(f"{stack}.layernorm_embedding", f"{stack}/embedding_norm")

    def copies(self) -> Mapping[str, str]:
        return dict.fromkeys(_COPIES, WORDS)

    def normalize_tensors(self, tensors: Tensors) -> Tensors:
        """Also makes the logits' bias a vector. Like transformers, it takes a missing one as 0."""
        named = {name.removeprefix("model."): tensor for name, tensor in tensors.items()}
        kept = {name: each for name, each in named.items() if not re.fullmatch(self.unused, name)}
        for alias in filter(kept.__contains__, _COPIES):
            kept.setdefault(WORDS, kept[alias])
        if _BIAS in kept:
            kept[_BIAS] = InMemory(kept[_BIAS][:].ravel())
        elif WORDS in kept and self.has_logits_bias:
            kept[_BIAS] = InMemory(np.zeros(kept[WORDS].get_shape()[:1]))
        return kept

    def read_vocabulary(self, folder: str, tensors: Tensors, source: str) -> Any:
        implied = {"is_encoder_decoder": True, **self.special_ids}
        return special_tokens.read_tokenizer(
            folder, tensors[WORDS].get_shape()[0], source, **implied
        )

    @classmethod
    def from_model(cls, model: ExportedModel) -> Self:
        options, encoder = model.network.options[-1], model.transformer.encoder
        is_pre_norm = "encoder/layer_norm/scale" in model.shapes
        is_like_bart = options.attention_bias and is_pre_norm == cls.is_pre_norm
        if not is_like_bart or options.logits_bias != cls.has_logits_bias:
            raise NotThisFamilyError("its layers or embeddings are of other kinds")
        sizes: dict[str, Any] = {}
        for stack, per_block, own in zip(_STACKS, (2, 3), model.network.options, strict=True):
            sizes[f"{stack}_layerdrop"] = own.layer_drop
            layers = getattr(model.transformer, stack).layer_stack.layers
            sizes[f"{stack}_layers"] = len(layers) // per_block
            sizes[f"{stack}_ffn_dim"] = layers[-1].hidden_size
            sizes[f"{stack}_attention_heads"] = layers[0].num_heads
        attention, feed_forward = encoder.layer_stack.layers[:2]
        names = {"gelu": "gelu_new", "relu": "relu", "swish": "swish"}
        return cls(
            vocab_size=model.vocabulary.vocab_size - 1,
            d_model=encoder.model_dim.size,
            max_position_embeddings=encoder.max_length_dim.size,
            activation_function="gelu" if options.exact_gelu else names[feed_forward.activation],
            scale_embedding=options.scale_embeddings,
            dropout=model.network.bindings.take_macro("dropout_rate"),
            attention_dropout=attention.dropout_rate,
            activation_dropout=feed_forward.dropout_rate,
            special=SpecialTokens.of_model(model),
            **sizes,
        )

    def exported_name(self, tensor: str) -> str:
        return tensor if tensor.startswith((_BIAS, "lm_head.")) else f"model.{tensor}"

    def to_tensors(
        self, read: Callable[[str], np.ndarray], vocabulary: Any
    ) -> dict[str, np.ndarray]:
        tensors = super().to_tensors(read, vocabulary)
        return {name: value[None] if name == _BIAS else value for name, value in tensors.items()}

    def as_config(self) -> dict[str, Any]:
        return {
            "architectures": [self.class_name],
            "model_type": self.model_types[0],
            "is_encoder_decoder": True,
            **{name: getattr(self, name) for name in self._config_names()},
        }

    def export_files(self, model: ExportedModel) -> dict[str, Any]:
        files = self.special.export_files(model, self.as_config(), self.max_position_embeddings)
        vocabulary = model.vocabulary
        special_tokens.match_tokenizer(files, vocabulary, vocabulary.tokens_around("inputs"))
        return files


def _attention(theirs: str, ours: str, heads: tuple[int, ...]) -> Iterator[Correspondence]:
    for module, matrix in (("q", "q"), ("k", "k"), ("v", "v"), ("out", "o")):
        yield Correspondence(f"{theirs}.{module}_proj.weight", f"{ours}/{matrix}", transposed=True)
        split = () if matrix == "o" else heads
        yield Correspondence(f"{theirs}.{module}_proj.bias", f"{ours}/{matrix}_bias", heads=split)
