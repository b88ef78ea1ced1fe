"""How a Hugging Face T5's config and tensors correspond to gin bindings and to variables."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

from mtf_model.errors import UsageError

# Copies of `shared.weight`, which some exports save.
EMBEDDING_COPIES = ("encoder.embed_tokens.weight", "decoder.embed_tokens.weight")
# The first T5 exports carry this table, which no implementation reads.
UNUSED = ("decoder.block.0.layer.1.EncDecAttention.relative_attention_bias.weight",)
OUTPUT_PROJECTION = "lm_head.weight"

# Mesh TensorFlow's gelu is the tanh approximation, as "gated-gelu" is in transformers.
_ACTIVATIONS = {"relu": "relu", "gelu_new": "gelu", "gelu_pytorch_tanh": "gelu", "silu": "swish"}
_MAX_DISTANCE = 128


@dataclasses.dataclass(frozen=True)
class Correspondence:
    theirs: str
    ours: str
    transposed: bool = False


@dataclasses.dataclass(frozen=True)
class T5Architecture:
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

    @classmethod
    def from_config(cls, config: Mapping[str, Any], source: str) -> "T5Architecture":
        """Reads config.json. What it leaves out has the default of its class in transformers."""
        is_mt5 = config.get("model_type") == "mt5"
        defaults = {"vocab_size": 32128, "d_ff": 2048, "num_heads": 8, "num_layers": 6}
        if is_mt5:
            defaults = {"vocab_size": 250112, "d_ff": 1024, "num_heads": 6, "num_layers": 8}
        given = {**defaults, **{key: value for key, value in config.items() if value is not None}}

        projection = given.get("feed_forward_proj", "gated-gelu" if is_mt5 else "relu")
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
        return cls(
            vocab_size=given["vocab_size"],
            d_model=given.get("d_model", 512),
            d_ff=given["d_ff"],
            d_kv=given.get("d_kv", 64),
            num_heads=given["num_heads"],
            encoder_layers=given["num_layers"],
            decoder_layers=given.get("num_decoder_layers", given["num_layers"]),
            buckets=given.get("relative_attention_num_buckets", 32),
            activation=_ACTIVATIONS[activation],
            gated=projection.startswith("gated-"),
            tied=bool(tied) and not is_mt5,
            dropout_rate=given.get("dropout_rate", 0.1),
            epsilon=given.get("layer_norm_epsilon", 1e-6),
        )

    def as_gin(self) -> str:
        """Returns the bindings that make this model of Mesh TensorFlow's defaults."""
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
            "SelfAttention.relative_attention_type": "bias_shared",
            "SelfAttention.relative_attention_num_buckets": self.buckets,
            "Unitransformer.positional_embedding": False,
            "Unitransformer.shared_embedding_and_softmax_weights": self.tied,
        }
        if self.decoder_layers != self.encoder_layers:
            bindings["decoder/make_layer_stack.num_layers"] = self.decoder_layers
        return "".join(f"{name} = {value!r}\n" for name, value in bindings.items())

    def as_config(self) -> dict[str, Any]:
        """Returns config.json."""
        activation = {"relu": "relu", "gelu": "gelu_new", "swish": "silu"}.get(self.activation)
        if activation is None:
            raise UsageError(
                f"transformers' T5 has no activation like {self.activation!r}. Export the model "
                "as format='saved_model'."
            )
        projection = "gated-" * self.gated + activation
        return {
            "architectures": ["T5ForConditionalGeneration"],
            "model_type": "t5",
            "is_encoder_decoder": True,
            **{
                name: getattr(self, name)
                for name in ("vocab_size", "d_model", "d_ff", "d_kv", "num_heads")
            },
            "num_layers": self.encoder_layers,
            "num_decoder_layers": self.decoder_layers,
            "relative_attention_num_buckets": self.buckets,
            "relative_attention_max_distance": _MAX_DISTANCE,
            "feed_forward_proj": "gated-gelu" if projection == "gated-gelu_new" else projection,
            "tie_word_embeddings": self.tied,
            "dropout_rate": self.dropout_rate,
            "layer_norm_epsilon": self.epsilon,
            "pad_token_id": 0,
            "eos_token_id": 1,
            "decoder_start_token_id": 0,
        }

    def tensors(self) -> Iterator[Correspondence]:
        """Yields every tensor that the model uses. Linear layers store [out, in]; we, [in, out]."""
        yield Correspondence("shared.weight", "shared/embedding")
        if not self.tied:
            yield Correspondence(OUTPUT_PROJECTION, "decoder/logits/kernel", transposed=True)
        for stack, blocks, attentions in (
            ("encoder", self.encoder_layers, ["SelfAttention"]),
            ("decoder", self.decoder_layers, ["SelfAttention", "EncDecAttention"]),
        ):
            yield Correspondence(f"{stack}.final_layer_norm.weight", f"{stack}/rms_norm/scale")
            yield Correspondence(
                f"{stack}.block.0.layer.0.SelfAttention.relative_attention_bias.weight",
                f"{stack}/block_000/layer_000/SelfAttention/relative_attention_bias",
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
