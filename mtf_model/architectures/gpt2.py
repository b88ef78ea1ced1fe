"""GPT-2 and DistilGPT2."""

import dataclasses
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar, Self

import numpy as np

from mtf_model.architectures import decoder_tokens
from mtf_model.architectures.decoder_tokens import Boundaries
from mtf_model.architectures.protocol import (
    Architecture,
    Correspondence,
    ExportedModel,
    NotThisFamilyError,
    Tensors,
)
from mtf_model.architectures.registry import register
from mtf_model.errors import UsageError
from mtf_model.graph.weights import Weights
from mtf_model.system import confinement
from mtf_model.system.json_files import FRACTION, WHOLE_NUMBER, Kind
from mtf_model.vocabulary import byte_level, tokenizer_settings

WORDS, OUR_WORDS = "wte.weight", "transformer/embedding"
# Causal masks, which older exports save as if they were weights.
UNUSED = re.compile(r"h\.\d+\.attn\.(masked_)?bias")
_ACTIVATIONS = {"gelu_new": "gelu", "gelu_pytorch_tanh": "gelu", "relu": "relu", "silu": "swish"}
_EXPORTED_ACTIVATIONS = {"gelu": "gelu_new", "relu": "relu", "swish": "silu"}
_FIXED = {
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "add_cross_attention": False,
    "tie_word_embeddings": True,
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
    boundaries: Boundaries = dataclasses.field(default_factory=Boundaries)

    @classmethod
    def from_config(cls, config: Mapping[str, Any], source: str) -> Self:
        allowed: dict[str, list[Any]] = {name: [value] for name, value in _FIXED.items()}
        for name, values in {**allowed, "activation_function": list(_ACTIVATIONS)}.items():
            if name in config and config[name] not in values:
                raise UsageError(
                    f"{source} has {name}={config[name]!r}, and GPT-2 here has only {values}. It "
                    "would give other results, so choose another model."
                )
        return cls(**{name: config[name] for name in cls._config_names() if name in config})

    @classmethod
    def _config_names(cls) -> list[str]:
        return [field.name for field in dataclasses.fields(cls) if field.name != "boundaries"]

    def with_vocabulary(self, vocabulary: Any) -> Self:
        return dataclasses.replace(self, boundaries=Boundaries.of_vocabulary(vocabulary))

    def as_gin(self) -> str:
        bindings = {
            "d_model": self.n_embd,
            "d_ff": self.n_inner or 4 * self.n_embd,
            "d_kv": self.n_embd // self.n_head,
            "num_heads": self.n_head,
            "num_layers": self.n_layer,
            "dropout_rate": self.resid_pdrop,
            "Unitransformer.max_length": self.n_positions,
            # A prompt and its continuation share the positions.
            "run.sequence_length": self.n_positions // 2,
            "DenseReluDense.activation": _ACTIVATIONS[self.activation_function],
            "warmup_cosine.peak_rate": 1e-4,
            **self.boundaries.bindings(),
        }
        if self.layer_norm_epsilon != Gpt2Architecture.layer_norm_epsilon:
            bindings["Layers.norm_epsilon"] = self.layer_norm_epsilon
        if self.attn_pdrop != self.resid_pdrop:
            bindings["SelfAttention.dropout_rate"] = self.attn_pdrop
        lines = [f"{name} = {value!r}\n" for name, value in bindings.items()]
        return "".join(["include 'gpt2.small.gin'\n", *lines])

    def tensors(self) -> Iterator[Correspondence]:
        """GPT-2's `Conv1D` stores [in, out], as we do. Its `c_attn` holds q, k and v."""
        yield Correspondence(WORDS, OUR_WORDS)
        yield Correspondence("wpe.weight", "transformer/positional_embedding")
        norms = {"ln_f": "transformer"}
        for block in range(self.n_layer):
            theirs, ours = f"h.{block}", f"transformer/block_{block:03}"
            norms.update({f"{theirs}.ln_{n + 1}": f"{ours}/layer_00{n}" for n in (0, 1)})
            attention, dense = f"{ours}/layer_000/SelfAttention", f"{ours}/layer_001/DenseReluDense"
            for kind, suffix, leaf in (("weight", "", "kernel"), ("bias", "_bias", "bias")):
                for n in "qkv":
                    yield Correspondence(f"{theirs}.attn.c_attn.{kind}", f"{attention}/{n}{suffix}")
                yield Correspondence(f"{theirs}.attn.c_proj.{kind}", f"{attention}/o{suffix}")
                yield Correspondence(f"{theirs}.mlp.c_fc.{kind}", f"{dense}/wi/{leaf}")
                yield Correspondence(f"{theirs}.mlp.c_proj.{kind}", f"{dense}/wo/{leaf}")
        for theirs, ours in norms.items():
            yield Correspondence(f"{theirs}.weight", f"{ours}/layer_norm/scale")
            yield Correspondence(f"{theirs}.bias", f"{ours}/layer_norm/bias")

    def copies(self) -> Mapping[str, str]:
        return {"lm_head.weight": WORDS}

    def normalize_tensors(self, tensors: Tensors) -> Tensors:
        return {
            name.removeprefix("transformer."): tensor
            for name, tensor in tensors.items()
            if not UNUSED.search(name)
        }

    def read_vocabulary(self, folder: str, tensors: Tensors, source: str) -> Any:
        if not byte_level.is_in(folder):
            raise UsageError(
                f"{source} has no {byte_level.TOKENIZER_FILE}, which says how its word table is "
                "ordered. Put the model's tokenizer in its folder."
            )
        path = confinement.to_read(folder, byte_level.TOKENIZER_FILE)
        return byte_level.read_byte_level(path, tensors[WORDS].get_shape()[0])

    def to_variables(self, tensors: Tensors, vocabulary: Any, source: str) -> Weights:
        """Also puts the embedding's rows in the order of our ids, and splits biases by head."""
        plain = super().to_variables(tensors, vocabulary, source)
        shapes = dict(plain.shapes)
        for name, shape in plain.shapes.items():
            if name.endswith(("/q_bias", "/k_bias", "/v_bias")) and len(shape) == 1 < self.n_head:
                shapes[name] = (self.n_head, shape[0] // self.n_head)
        rows, width = shapes[OUR_WORDS]
        shapes[OUR_WORDS] = (decoder_tokens.padded_rows(rows), width)

        def read(name: str) -> np.ndarray:
            if name == OUR_WORDS:
                return decoder_tokens.in_our_order(plain.read(name), vocabulary)
            return plain.read(name).reshape(shapes[name])

        return Weights(source, shapes, read)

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
            boundaries=Boundaries.of_options(network.options[0]),
        )

    def to_tensors(
        self, read: Callable[[str], np.ndarray], vocabulary: Any
    ) -> dict[str, np.ndarray]:
        def read_as_gpt2s(name: str) -> np.ndarray:
            if name == OUR_WORDS:
                return decoder_tokens.in_their_order(read(name), vocabulary)
            return read(name).ravel() if name.endswith("bias") else read(name)

        tensors = super().to_tensors(read_as_gpt2s, vocabulary)
        return {f"transformer.{name}": value for name, value in tensors.items()}

    def as_config(self) -> dict[str, Any]:
        kind = {"architectures": ["GPT2LMHeadModel"], "model_type": "gpt2"}
        fields = {name: getattr(self, name) for name in self._config_names()}
        return {**kind, **fields, "embd_pdrop": self.resid_pdrop}

    def export_files(self, model: ExportedModel) -> dict[str, Any]:
        length = model.lengths.inputs + model.lengths.targets
        return self.boundaries.export_files(
            model.vocabulary, self.as_config(), self.n_positions, length
        )
