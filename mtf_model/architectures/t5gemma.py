"""T5Gemma: an encoder and a decoder of Gemma 2's blocks."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, Self

from mtf_model.architectures import special_tokens
from mtf_model.architectures.gemma_stack import GemmaStack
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
from mtf_model.io.json_files import FRACTION, OBJECT, TRUTH, Kind
from mtf_model.models.network import Network
from mtf_model.tokenizers import byte_level, tokenizer_settings

_STACKS = ("encoder", "decoder")
_WORDS, _HEAD = "decoder.embed_tokens.weight", "lm_head.out_proj.weight"
_OUR_HEAD = "decoder/logits/kernel"
# The model's own fields, which transformers copies into each stack's config.
_OF_THE_MODEL = ("dropout_rate", "attention_dropout", "tie_word_embeddings")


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

    encoder: GemmaStack
    decoder: GemmaStack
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
            GemmaStack.from_config(config.get(name, {}), f"{source}'s {name}") for name in _STACKS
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
            GemmaStack.of_model(model, "encoder"),
            GemmaStack.of_model(model, "decoder"),
            vocab_size=model.vocabulary.vocab_size - 1,
            dropout_rate=model.network.bindings.take_macro("dropout_rate"),
            attention_dropout=model.transformer.encoder.layer_stack.layers[0].dropout_rate,
            tie_word_embeddings=_OUR_HEAD not in model.shapes,
            special=SpecialTokens.of_model(model),
        )

    def tolerates(self, key: Key, network: Network) -> bool:
        return key[2] in GemmaStack.WRITTEN_IN_TWO_WAYS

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
