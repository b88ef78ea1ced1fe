"""T5, T5 1.1, Flan-T5, mT5 and umT5, and those with other tokenizers: ByT5, CodeT5, MADLAD-400."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, Self

import numpy as np

from mtf_model.architectures import special_tokens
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
from mtf_model.compat.seqio_classes import is_seqios
from mtf_model.config.gin_internals import Key
from mtf_model.errors import UsageError
from mtf_model.io.json_files import FRACTION, TEXT, TRUTH, Kind
from mtf_model.models.network import Network
from mtf_model.tokenizers import t5_tokenizers, tokenizer_settings, vocabularies
from mtf_model.tokenizers.byte_level import ByteLevelVocabulary
from mtf_model.tokenizers.plain import ByteVocabulary
from mtf_model.tokenizers.tokenizer_settings import TokenizerSettings
from mtf_model.tokenizers.vocabularies import is_sentencepiece

_EMBEDDING = "shared.weight"
# Copies of the embedding, which some exports save.
_EMBEDDING_COPIES = ("encoder.embed_tokens.weight", "decoder.embed_tokens.weight")
# The first T5 exports carry this table, which no implementation reads.
_UNUSED = ("decoder.block.0.layer.1.EncDecAttention.relative_attention_bias.weight",)
_OUTPUT_PROJECTION = "lm_head.weight"

# Mesh TensorFlow's gelu is the tanh approximation, as "gated-gelu" is in transformers.
_ACTIVATIONS = {"relu": "relu", "gelu_new": "gelu", "gelu_pytorch_tanh": "gelu", "silu": "swish"}
_MAX_DISTANCE = 128
_SPECIAL_IDS = {"pad_token_id": 0, "eos_token_id": 1, "decoder_start_token_id": 0}
_MULTILINGUAL_DEFAULTS = {
    **{"vocab_size": 250112, "d_ff": 1024, "num_heads": 6, "num_layers": 8},
    "feed_forward_proj": "gated-gelu",
}
# The first T5 checkpoints use Mesh TensorFlow's older names for the same norms.
_OLDER_NAMES = (("/final_layer_norm/", "/rms_norm/"), ("/layer_norm/", "/rms_norm/"))


@register
@dataclasses.dataclass(frozen=True)
class T5Architecture(Architecture):
    """An encoder-decoder with relative position biases.

    Attributes:
        class_name: The model's class in transformers.
        defaults: What transformers takes for the sizes that a config.json lacks.
        has_biases_in_each_block: Whether each block has its own table of position biases.
        special: Its special ids, if it has a `tokenizer.json`, whose ids are renumbered here.
        decoder_layers: 0 for an encoder alone, which transformers calls a `T5EncoderModel`.
        tied: Whether the logits come from the embedding, scaled as in T5 1.0.
        may_omit_projection: Whether a file without an output projection means the embedding.
    """

    name = "T5"
    model_types: ClassVar[tuple[str, ...]] = ("t5", "mt5")
    network_type = "bitransformer"
    vocabulary_files = vocabularies.FILES
    # A null stands for the field's default. The sizes are checked against `limits.py`.
    config_fields: ClassVar[Mapping[str, Kind]] = {
        **dict.fromkeys(("feed_forward_proj", "dense_act_fn"), TEXT.or_null()),
        **dict.fromkeys(("dropout_rate", "layer_norm_epsilon"), FRACTION.or_null()),
        **dict.fromkeys(("tie_word_embeddings", "scale_decoder_outputs"), TRUTH.or_null()),
    }

    class_name: ClassVar[str] = "T5ForConditionalGeneration"
    defaults: ClassVar[Mapping[str, Any]] = {
        **{"vocab_size": 32128, "d_ff": 2048, "num_heads": 8, "num_layers": 6},
        "feed_forward_proj": "relu",
    }
    has_biases_in_each_block: ClassVar[bool] = False

    vocab_size: int
    d_model: int
    d_ff: int
    d_kv: int
    num_heads: int
    encoder_layers: int
    decoder_layers: int
    buckets: int
    activation: str
    gated: bool
    tied: bool
    dropout_rate: float
    epsilon: float
    may_omit_projection: bool = False
    special: SpecialTokens | None = None

    @classmethod
    def recognizes(cls, config: Mapping[str, Any]) -> bool:
        """Also takes a config with no `model_type`, as the first T5 exports have."""
        return config.get("model_type", "t5") in cls.model_types

    @classmethod
    def from_config(cls, config: Mapping[str, Any], source: str) -> Self:
        """Reads config.json. What it leaves out has the default of its class in transformers."""
        is_mt5 = config.get("model_type") == "mt5"
        refuse_unimplemented(config, {}, source)
        defaults = _MULTILINGUAL_DEFAULTS if is_mt5 else cls.defaults
        given = {**defaults, **{key: value for key, value in config.items() if value is not None}}

        projection = given["feed_forward_proj"]
        activation = "gelu_new" if projection == "gated-gelu" else projection.removeprefix("gated-")
        activation = given.get("dense_act_fn", activation)
        distance = given.get("relative_attention_max_distance", _MAX_DISTANCE)
        for name, value, allowed in (
            ("feed-forward activation", activation, list(_ACTIVATIONS)),
            ("relative_attention_max_distance", distance, [_MAX_DISTANCE]),
        ):
            if value not in allowed:
                raise UsageError(
                    f"{source} has the {name} {value!r}, and Mesh TensorFlow's T5 has only "
                    f"{allowed}. It would give other results here, so choose another model."
                )
        # transformers 5 writes tie_word_embeddings=true always, and says it here instead.
        tied = given.get("scale_decoder_outputs", given.get("tie_word_embeddings", True))
        is_an_encoder = "EncoderModel" in str(given.get("architectures"))
        decoder_layers = given.get("num_decoder_layers", given["num_layers"])
        return cls(
            vocab_size=given["vocab_size"],
            d_model=given.get("d_model", 512),
            d_ff=given["d_ff"],
            d_kv=given.get("d_kv", 64),
            num_heads=given["num_heads"],
            encoder_layers=given["num_layers"],
            decoder_layers=0 if is_an_encoder else decoder_layers,
            buckets=given.get("relative_attention_num_buckets", 32),
            activation=_ACTIVATIONS[activation],
            gated=projection.startswith("gated-"),
            tied=is_an_encoder or (bool(tied) and not is_mt5),
            dropout_rate=given.get("dropout_rate", 0.1),
            epsilon=given.get("layer_norm_epsilon", 1e-6),
            may_omit_projection=bool(config.get("tie_word_embeddings")),
        )

    def with_vocabulary(self, vocabulary: Any) -> Self:
        if not isinstance(vocabulary, ByteLevelVocabulary):
            return self
        return dataclasses.replace(self, special=SpecialTokens.of_vocabulary(vocabulary))

    def as_gin(self) -> str:
        bindings = {
            "run.model_type": "bitransformer",
            "d_model": self.d_model,
            "d_ff": self.d_ff,
            "d_kv": self.d_kv,
            "num_heads": self.num_heads,
            "num_layers": self.encoder_layers,
            "dropout_rate": self.dropout_rate,
            "sublayer_rms_norm.epsilon": self.epsilon,
            "DenseReluDense.activation": [self.activation, "linear"]
            if self.gated
            else self.activation,
            "SelfAttention.relative_attention_type": "bias"
            if self.has_biases_in_each_block
            else "bias_shared",
            "SelfAttention.relative_attention_num_buckets": self.buckets,
            "Unitransformer.positional_embedding": False,
            "Unitransformer.shared_embedding_and_softmax_weights": self.tied,
        }
        if self.decoder_layers != self.encoder_layers:
            bindings["decoder/make_layer_stack.num_layers"] = self.decoder_layers
        if not self.decoder_layers:
            bindings["decoder/LayerStack.sublayers_final"] = []
        if self.special:
            bindings["Layers.mask_padded_vocabulary"] = True
            bindings["decoder/Layers.start_token"] = self.special.start_token
            bindings |= self.special.bindings("decoder/")
        return as_bindings(bindings)

    def tensors(self) -> Iterator[Correspondence]:
        yield Correspondence(_EMBEDDING, "shared/embedding", vocabulary_axis=0)
        if not self.tied:
            yield Correspondence(
                _OUTPUT_PROJECTION, "decoder/logits/kernel", True, vocabulary_axis=1
            )
        for stack, blocks, attentions in (
            ("encoder", self.encoder_layers, ["SelfAttention"]),
            ("decoder", self.decoder_layers, ["SelfAttention", "EncDecAttention"]),
        ):
            if not blocks:
                continue
            yield Correspondence(f"{stack}.final_layer_norm.weight", f"{stack}/rms_norm/scale")
            for block in range(blocks if self.has_biases_in_each_block else 1):
                yield Correspondence(
                    f"{stack}.block.{block}.layer.0.SelfAttention.relative_attention_bias.weight",
                    f"{stack}/block_{block:03}/layer_000/SelfAttention/relative_attention_bias",
                    transposed=True,
                )
            for block in range(blocks):
                for number, layer in enumerate([*attentions, "DenseReluDense"]):
                    theirs = f"{stack}.block.{block}.layer.{number}"
                    ours = f"{stack}/block_{block:03}/layer_{number:03}"
                    yield Correspondence(f"{theirs}.layer_norm.weight", f"{ours}/rms_norm/scale")
                    is_attention = layer in attentions
                    dense = ["wi_0", "wi_1", "wo"] if self.gated else ["wi", "wo"]
                    for matrix in "qkvo" if is_attention else dense:
                        name = f"{ours}/{layer}/{matrix}{'' if is_attention else '/kernel'}"
                        yield Correspondence(f"{theirs}.{layer}.{matrix}.weight", name, True)

    def copies(self) -> Mapping[str, str]:
        names = (*_EMBEDDING_COPIES, _OUTPUT_PROJECTION) if self.tied else _EMBEDDING_COPIES
        return dict.fromkeys(names, _EMBEDDING)

    def normalize_tensors(self, tensors: Tensors) -> Tensors:
        tensors = {name: tensor for name, tensor in tensors.items() if name not in _UNUSED}
        # Saving keeps only one of a tied tensor's names, and it may be any of them.
        for alias in self.copies():
            if alias in tensors:
                tensors.setdefault(_EMBEDDING, tensors[alias])
        # transformers 5 can share the table without T5 1.0's scaling, which is untied here.
        if self.may_omit_projection and _EMBEDDING in tensors:
            tensors.setdefault(_OUTPUT_PROJECTION, tensors[_EMBEDDING])
        return tensors

    def read_vocabulary(self, folder: str, tensors: Tensors, source: str) -> Any:
        settings = TokenizerSettings.in_folder(folder, {"is_encoder_decoder": True, **_SPECIAL_IDS})
        found = vocabularies.read_folder(folder, tensors[_EMBEDDING].get_shape()[0], settings)
        if found is None and not t5_tokenizers.has_t5s_ids(settings):
            raise UsageError(
                f"{source} has another eos_token_id or decoder_start_token_id than T5's, and no "
                "tokenizer. Put the model's tokenizer in its folder."
            )
        return found

    @classmethod
    def from_model(cls, model: ExportedModel) -> Self:
        is_json = isinstance(model.vocabulary, ByteLevelVocabulary)
        if not (is_json or is_sentencepiece(model.vocabulary) or _is_bytes(model.vocabulary)):
            raise NotThisFamilyError(
                "its vocabulary is not SentencePiece, bytes or a tokenizer.json"
            )
        encoder, decoder = model.transformer.encoder, model.transformer.decoder
        attention, feed_forward = encoder.layer_stack.layers[:2]
        activations = np.atleast_1d(feed_forward.activation).tolist()
        bindings = model.network.bindings
        used = {parameter: value for (_, _, parameter), value in bindings.used().items()}
        return cls(
            vocab_size=model.vocabulary.vocab_size - 1
            if is_json
            else model.shapes["shared/embedding"][0],
            special=SpecialTokens.of_model(model) if is_json else None,
            d_model=model.shapes["shared/embedding"][1],
            d_ff=feed_forward.hidden_size,
            d_kv=attention.key_value_size,
            num_heads=attention.num_heads,
            encoder_layers=encoder.layer_stack.num_layers // 2,
            decoder_layers=decoder.layer_stack.num_layers // 3,
            buckets=attention.relative_attention_num_buckets,
            activation=activations[0],
            gated=len(activations) > 1,
            tied="decoder/logits/kernel" not in model.shapes,
            dropout_rate=feed_forward.dropout_rate,
            epsilon=bindings.evaluate(used["epsilon"]),
        )

    def canonical_name(self, variable: str) -> str:
        for old, new in _OLDER_NAMES:
            variable = variable.replace(old, new)
        return variable

    def tolerates(self, key: Key, network: Network) -> bool:
        """Allows the first T5 configs, whose `LayerStack` makes its norms from `norm_epsilon`."""
        return key[1].endswith(".LayerStack") and any(
            selector.endswith(".LayerStack") and parameter == "norm_epsilon" and value
            for (_, selector, parameter), value in network.bindings.used().items()
        )

    def as_config(self) -> dict[str, Any]:
        activation = {"relu": "relu", "gelu": "gelu_new", "swish": "silu"}.get(self.activation)
        if activation is None:
            raise UsageError(
                f"transformers' T5 has no activation like {self.activation!r}. Export the model "
                "as format='saved_model'."
            )
        projection = f"gated-{activation}" if self.gated else activation
        encoder_class = self.class_name.replace("ForConditionalGeneration", "EncoderModel")
        return {
            "architectures": [self.class_name if self.decoder_layers else encoder_class],
            "model_type": self.model_types[0],
            "is_encoder_decoder": True,
            **{
                name: getattr(self, name)
                for name in ("vocab_size", "d_model", "d_ff", "d_kv", "num_heads")
            },
            "num_layers": self.encoder_layers,
            "num_decoder_layers": self.decoder_layers or self.encoder_layers,
            "relative_attention_num_buckets": self.buckets,
            "relative_attention_max_distance": _MAX_DISTANCE,
            "feed_forward_proj": "gated-gelu" if projection == "gated-gelu_new" else projection,
            "tie_word_embeddings": self.tied,
            "dropout_rate": self.dropout_rate,
            "layer_norm_epsilon": self.epsilon,
            **_SPECIAL_IDS,
        }

    def export_files(self, model: ExportedModel) -> dict[str, Any]:
        vocabulary, config = model.vocabulary, self.as_config()
        if self.special:
            longest = max(model.lengths.inputs, model.lengths.targets + 1)
            files = self.special.export_files(model, config, longest)
            special_tokens.match_tokenizer(files, vocabulary, vocabulary.tokens_around("inputs"))
            return files
        generation = {**tokenizer_settings.generation_config_of(vocabulary), **_SPECIAL_IDS}
        files = {tokenizer_settings.GENERATION: generation, tokenizer_settings.CONFIG: config}
        if _is_bytes(vocabulary):
            fields = {"tokenizer_class": "ByT5Tokenizer", "extra_ids": vocabulary.extra_ids}
            return {**files, tokenizer_settings.TOKENIZER_CONFIG: fields}
        # It imports `tokenizers`, which no other use of a T5 needs.
        from mtf_model.tokenizers.sentencepiece_export import for_transformers

        return {**files, **for_transformers(vocabulary, model.lengths.inputs)}


def _is_bytes(vocabulary: Any) -> bool:
    return isinstance(vocabulary, ByteVocabulary) or is_seqios(vocabulary, "ByteVocabulary")


@register
class Umt5Architecture(T5Architecture):
    """An mT5 in which each block has its own relative position biases."""

    name = "umT5"
    model_types = ("umt5",)
    class_name = "UMT5ForConditionalGeneration"
    defaults: ClassVar[Mapping[str, Any]] = _MULTILINGUAL_DEFAULTS
    has_biases_in_each_block = True

    @classmethod
    def recognizes(cls, config: Mapping[str, Any]) -> bool:
        return config.get("model_type") in cls.model_types
