"""T5Gemma: an encoder and a decoder of Gemma 2's blocks."""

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
from mtf_model.errors import UsageError, is_number
from mtf_model.io.json_files import FRACTION, OBJECT, TRUTH, Kind, check_fields
from mtf_model.models.network import Network
from mtf_model.tokenizers import byte_level, tokenizer_settings

_STACKS = ("encoder", "decoder")
_WORDS, _HEAD = "decoder.embed_tokens.weight", "lm_head.out_proj.weight"
_OUR_HEAD = "decoder/logits/kernel"
_POSITIVE = Kind("a number above 0", lambda value: is_number(value) and value > 0)
_STACK_FIELDS = {
    **llama_config.FIELDS,
    "query_pre_attn_scalar": _POSITIVE,
    **dict.fromkeys(("attn_logit_softcapping", "final_logit_softcapping"), _POSITIVE.or_null()),
}
_FIXED = {"hidden_activation": ("gelu_pytorch_tanh", "gelu_new"), "attention_bias": (False,)}
# The model's own fields, which transformers copies into each stack's config.
_OF_THE_MODEL = ("dropout_rate", "attention_dropout", "tie_word_embeddings")


@dataclasses.dataclass(frozen=True)
class _Stack:
    """One stack's config, with transformers' defaults. `sliding` lists blocks with a window."""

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
        stack, options = getattr(model.transformer, name), model.network.options[name == "decoder"]
        layers = stack.layer_stack.layers
        attention, blocks = layers[0], len(layers) // (2 if name == "encoder" else 3)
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


@register
@dataclasses.dataclass(frozen=True)
class T5GemmaArchitecture(Architecture):
    """Each stack has its own embedding, and a norm on both sides of each layer.

    Attributes:
        special_ids: The tokenizer's ids for the decoder's start and end, as config.json has them.
    """

    name = "T5Gemma"
    model_types = ("t5gemma",)
    network_type = "bitransformer"
    vocabulary_files = (byte_level.TOKENIZER_FILE, *tokenizer_settings.PATTERNS)
    config_fields: ClassVar[Mapping[str, Kind]] = {
        **dict.fromkeys(_STACKS, OBJECT),
        **dict.fromkeys(("dropout_rate", "attention_dropout"), FRACTION),
        "tie_word_embeddings": TRUTH,
    }

    encoder: _Stack
    decoder: _Stack
    vocab_size: int = 256000
    dropout_rate: float = 0.0
    attention_dropout: float = 0.0
    tie_word_embeddings: bool = True
    special_ids: tuple[Any, Any] = (2, 1)
    special: SpecialTokens = dataclasses.field(default_factory=SpecialTokens)

    @classmethod
    def from_config(cls, config: Mapping[str, Any], source: str) -> Self:
        refuse_unimplemented(config, {"is_encoder_decoder": (True,)}, source, ["is_decoder"])
        encoder, decoder = (
            _Stack.from_config(config.get(name, {}), f"{source}'s {name}") for name in _STACKS
        )
        if encoder.hidden_size != decoder.hidden_size:
            raise UsageError(
                f"{source} has hidden_size={encoder.hidden_size} in its encoder and "
                f"{decoder.hidden_size} in its decoder, which is not implemented. Choose a model "
                "whose stacks are equally wide."
            )
        own = config.get("decoder", {})
        ids = (own.get("bos_token_id", 2), own.get("eos_token_id", 1))
        fields = {name: config[name] for name in _OF_THE_MODEL if name in config}
        return cls(encoder, decoder, special_ids=ids, **fields)

    def with_vocabulary(self, vocabulary: Any) -> Self:
        return dataclasses.replace(self, special=SpecialTokens.of_vocabulary(vocabulary))

    def as_gin(self) -> str:
        bindings = {
            "d_model": self.decoder.hidden_size,
            "dropout_rate": float(self.dropout_rate),
            "SelfAttention.dropout_rate": float(self.attention_dropout),
            "Unitransformer.max_length": self.decoder.max_position_embeddings,
            "Unitransformer.shared_embedding_and_softmax_weights": self.tie_word_embeddings,
            "decoder/Layers.logits_cap": self.decoder.final_logit_softcapping,
            **self.special.bindings("decoder/"),
        }
        for name in _STACKS:
            bindings |= {f"{name}/{k}": v for k, v in getattr(self, name).bindings(name).items()}
        return as_bindings(bindings, "t5gemma.small.gin")

    def tensors(self) -> Iterator[Correspondence]:
        if not self.tie_word_embeddings:
            yield Correspondence(_HEAD, _OUR_HEAD, transposed=True, vocabulary_axis=1)
        for stack in _STACKS:
            yield Correspondence(f"{stack}.embed_tokens.weight", f"{stack}/embedding", False, 0)
            yield Correspondence(f"{stack}.norm.weight", f"{stack}/rms_norm/scale")
            for block in range(getattr(self, stack).num_hidden_layers):
                for theirs, ours in _block(stack):
                    yield Correspondence(
                        f"{stack}.layers.{block}.{theirs}.weight",
                        f"{stack}/block_{block:03}/{ours}",
                        transposed=theirs.endswith("_proj"),
                    )

    def copies(self) -> Mapping[str, str]:
        return {_HEAD: _WORDS} if self.tie_word_embeddings else {}

    def normalize_tensors(self, tensors: Tensors) -> Tensors:
        return {name.removeprefix("model."): tensor for name, tensor in tensors.items()}

    def read_vocabulary(self, folder: str, tensors: Tensors, source: str) -> Any:
        start, end = self.special_ids
        implied = {"is_encoder_decoder": True, "decoder_start_token_id": start, "eos_token_id": end}
        return special_tokens.read_tokenizer(
            folder, tensors[_WORDS].get_shape()[0], source, **implied
        )

    @classmethod
    def from_model(cls, model: ExportedModel) -> Self:
        if not model.network.options[-1].branch_norm:
            raise NotThisFamilyError("its layers or embeddings are of other kinds")
        return cls(
            _Stack.of_model(model, "encoder"),
            _Stack.of_model(model, "decoder"),
            vocab_size=model.vocabulary.vocab_size - 1,
            dropout_rate=model.network.bindings.take_macro("dropout_rate"),
            attention_dropout=model.transformer.encoder.layer_stack.layers[0].dropout_rate,
            tie_word_embeddings=_OUR_HEAD not in model.shapes,
            special=SpecialTokens.of_model(model),
        )

    def tolerates(self, key: Key, network: Network) -> bool:
        """Allows the options that `from_model` reads, and that can be written in two ways."""
        return key[2] in ("num_memory_heads", "query_divisor", "sliding_window_blocks")

    def exported_name(self, tensor: str) -> str:
        return tensor if tensor == _HEAD else f"model.{tensor}"

    def as_config(self) -> dict[str, Any]:
        shared = {name: getattr(self, name) for name in ("vocab_size", "tie_word_embeddings")}
        return {
            "architectures": ["T5GemmaForConditionalGeneration"],
            "model_type": "t5gemma",
            "is_encoder_decoder": True,
            **{name: getattr(self, name) for name in ("vocab_size", *_OF_THE_MODEL)},
            **{name: {**getattr(self, name).as_config(), **shared} for name in _STACKS},
        }

    def export_files(self, model: ExportedModel) -> dict[str, Any]:
        longest, vocabulary = self.decoder.max_position_embeddings, model.vocabulary
        files = self.special.export_files(model, self.as_config(), longest)
        special_tokens.match_tokenizer(files, vocabulary, vocabulary.tokens_around("inputs"))
        config = files[tokenizer_settings.CONFIG]
        config["bos_token_id"] = config["decoder_start_token_id"]
        for name in _STACKS:
            config[name] |= {
                f"{n}_token_id": config[f"{n}_token_id"] for n in ("bos", "eos", "pad")
            }
        return files


def _block(stack: str) -> Iterator[tuple[str, str]]:
    """Yields their name and ours for each tensor of a block."""
    layers = {"self_attn": "SelfAttention", "cross_attn": "EncDecAttention", "feedforward": ""}
    if stack == "encoder":
        del layers["cross_attn"]
    for number, (module, attention) in enumerate(layers.items()):
        ours = f"layer_{number:03}"
        yield f"pre_{module}_layernorm", f"{ours}/rms_norm/scale"
        yield f"post_{module}_layernorm", f"{ours}/branch_norm/rms_norm/scale"
        if attention:
            yield from ((f"{module}.{n}_proj", f"{ours}/{attention}/{n}") for n in "qkvo")
    for theirs, matrix in (("gate", "wi_0"), ("up", "wi_1"), ("down", "wo")):
        yield f"mlp.{theirs}_proj", f"{ours}/DenseReluDense/{matrix}/kernel"
