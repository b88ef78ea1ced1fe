"""GPT-2 and DistilGPT2."""

import dataclasses
import re
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, Self

from mtf_model.architectures import special_tokens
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
from mtf_model.io.json_files import FRACTION, WHOLE_NUMBER, Kind
from mtf_model.tokenizers import byte_level, tokenizer_settings

_WORDS, _OUR_WORDS = "wte.weight", "transformer/embedding"
# Causal masks, which older exports save as if they were weights.
_UNUSED = re.compile(r"h\.\d+\.attn\.(masked_)?bias")
_ACTIVATIONS = {"gelu_new": "gelu", "gelu_pytorch_tanh": "gelu", "relu": "relu", "silu": "swish"}
_EXPORTED_ACTIVATIONS = {"gelu": "gelu_new", "relu": "relu", "swish": "silu"}
_FIXED = {
    "scale_attn_weights": (True,),
    "tie_word_embeddings": (True,),
    "activation_function": tuple(_ACTIVATIONS),
}


@register
@dataclasses.dataclass(frozen=True)
class Gpt2Architecture(Architecture):
    """A decoder with learned positions. Its fields and their defaults are those of config.json."""

    name = "GPT-2"
    model_types = ("gpt2",)
    network_type = "lm"
    vocabulary_files = (*byte_level.FILES, *tokenizer_settings.PATTERNS)
    config_fields: ClassVar[Mapping[str, Kind]] = {
        **dict.fromkeys(("vocab_size", "n_positions", "n_embd", "n_layer", "n_head"), WHOLE_NUMBER),
        **dict.fromkeys(("resid_pdrop", "attn_pdrop", "layer_norm_epsilon"), FRACTION),
    }

    vocab_size: int = 50257
    n_positions: int = 1024
    n_embd: int = 768
    n_layer: int = 12
    n_head: int = 12
    n_inner: int | None = None
    activation_function: str = "gelu_new"
    layer_norm_epsilon: float = 1e-5
    resid_pdrop: float = 0.1
    attn_pdrop: float = 0.1
    special: SpecialTokens = dataclasses.field(default_factory=SpecialTokens)

    @classmethod
    def from_config(cls, config: Mapping[str, Any], source: str) -> Self:
        refuse_unimplemented(config, _FIXED, source)
        return cls(**{name: config[name] for name in cls._config_names() if name in config})

    @classmethod
    def _config_names(cls) -> list[str]:
        return [field.name for field in dataclasses.fields(cls) if field.name != "special"]

    def with_vocabulary(self, vocabulary: Any) -> Self:
        return dataclasses.replace(self, special=SpecialTokens.of_vocabulary(vocabulary))

    def as_gin(self) -> str:
        bindings = {
            "d_model": self.n_embd,
            "d_ff": self.n_inner or 4 * self.n_embd,
            "d_kv": self.n_embd // self.n_head,
            "num_heads": self.n_head,
            "num_layers": self.n_layer,
            "dropout_rate": self.resid_pdrop,
            "Unitransformer.max_length": self.n_positions,
            "DenseReluDense.activation": _ACTIVATIONS[self.activation_function],
            **self.special.bindings(),
        }
        if self.layer_norm_epsilon != Gpt2Architecture.layer_norm_epsilon:
            bindings["Layers.norm_epsilon"] = self.layer_norm_epsilon
        if self.attn_pdrop != self.resid_pdrop:
            bindings["SelfAttention.dropout_rate"] = self.attn_pdrop
        return as_bindings(bindings, "gpt2.small.gin")

    def tensors(self) -> Iterator[Correspondence]:
        """GPT-2's `Conv1D` stores [in, out], as we do. Its `c_attn` holds q, k and v."""
        yield Correspondence(_WORDS, _OUR_WORDS, vocabulary_axis=0)
        yield Correspondence("wpe.weight", "transformer/positional_embedding")
        norms = {"ln_f": "transformer"}
        for block in range(self.n_layer):
            theirs, ours = f"h.{block}", f"transformer/block_{block:03}"
            norms.update({f"{theirs}.ln_{n + 1}": f"{ours}/layer_00{n}" for n in (0, 1)})
            attention, dense = f"{ours}/layer_000/SelfAttention", f"{ours}/layer_001/DenseReluDense"
            for kind, suffix, leaf in (("weight", "", "kernel"), ("bias", "_bias", "bias")):
                fused, heads = f"{theirs}.attn.c_attn.{kind}", (self.n_head,) if suffix else ()
                for n in "qkv":
                    yield Correspondence(fused, f"{attention}/{n}{suffix}", heads=heads)
                yield Correspondence(f"{theirs}.attn.c_proj.{kind}", f"{attention}/o{suffix}")
                yield Correspondence(f"{theirs}.mlp.c_fc.{kind}", f"{dense}/wi/{leaf}")
                yield Correspondence(f"{theirs}.mlp.c_proj.{kind}", f"{dense}/wo/{leaf}")
        for theirs, ours in norms.items():
            yield from layer_norm(theirs, ours)

    def copies(self) -> Mapping[str, str]:
        return {"lm_head.weight": _WORDS}

    def normalize_tensors(self, tensors: Tensors) -> Tensors:
        return {
            name.removeprefix("transformer."): tensor
            for name, tensor in tensors.items()
            if not _UNUSED.search(name)
        }

    def read_vocabulary(self, folder: str, tensors: Tensors, source: str) -> Any:
        return special_tokens.read_tokenizer(folder, tensors[_WORDS].get_shape()[0], source)

    @classmethod
    def from_model(cls, model: ExportedModel) -> Self:
        if not isinstance(model.vocabulary, byte_level.ByteLevelVocabulary):
            raise NotThisFamilyError("its model_type is 'lm', without GPT-2's tokenizer")
        stack, network = model.transformer, model.network
        attention, feed_forward = stack.layer_stack.layers[:2]
        return cls(
            vocab_size=model.vocabulary.vocab_size - 1,
            n_positions=stack.max_length_dim.size,
            n_embd=stack.model_dim.size,
            n_layer=stack.layer_stack.num_layers // 2,
            n_head=attention.num_heads,
            n_inner=feed_forward.hidden_size,
            activation_function=_EXPORTED_ACTIVATIONS[feed_forward.activation],
            layer_norm_epsilon=network.options[0].norm_epsilon or 1e-5,
            resid_pdrop=network.bindings.take_macro("dropout_rate"),
            attn_pdrop=attention.dropout_rate,
            special=SpecialTokens.of_model(model),
        )

    def exported_name(self, tensor: str) -> str:
        return tensor if tensor.startswith("lm_head.") else f"transformer.{tensor}"

    def as_config(self) -> dict[str, Any]:
        kind = {"architectures": ["GPT2LMHeadModel"], "model_type": "gpt2"}
        fields = {name: getattr(self, name) for name in self._config_names()}
        return {**kind, **fields, "embd_pdrop": self.resid_pdrop}

    def export_files(self, model: ExportedModel) -> dict[str, Any]:
        return self.special.export_files(model, self.as_config(), self.n_positions)
