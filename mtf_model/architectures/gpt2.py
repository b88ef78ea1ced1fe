"""How a Hugging Face GPT-2's config and tensors correspond to gin bindings and to variables."""

import dataclasses
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from mtf_model.errors import UsageError
from mtf_model.graph.weights import Weights

WORDS, OUR_WORDS = "wte.weight", "transformer/embedding"
# Causal masks, which older exports save as if they were weights.
UNUSED = re.compile(r"h\.\d+\.attn\.(masked_)?bias")
_ACTIVATIONS = {"gelu_new": "gelu", "gelu_pytorch_tanh": "gelu", "relu": "relu", "silu": "swish"}
_FIXED = {
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "add_cross_attention": False,
    "tie_word_embeddings": True,
}
_VOCAB_DIVISOR = 128


@dataclasses.dataclass(frozen=True)
class Gpt2Architecture:
    """Its fields and their defaults are those of config.json."""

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

    @classmethod
    def from_config(cls, config: Mapping[str, Any], source: str) -> "Gpt2Architecture":
        allowed: dict[str, list[Any]] = {name: [value] for name, value in _FIXED.items()}
        for name, values in {**allowed, "activation_function": list(_ACTIVATIONS)}.items():
            if name in config and config[name] not in values:
                raise UsageError(
                    f"{source} has {name}={config[name]!r}, and GPT-2 here has only {values}. It "
                    "would give other results, so choose another model."
                )
        return cls(**{f.name: config[f.name] for f in dataclasses.fields(cls) if f.name in config})

    def as_config(self) -> dict[str, Any]:
        kind = {"architectures": ["GPT2LMHeadModel"], "model_type": "gpt2"}
        return {**kind, **dataclasses.asdict(self), "embd_pdrop": self.resid_pdrop}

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
        }
        if self.layer_norm_epsilon != Gpt2Architecture.layer_norm_epsilon:
            bindings["Layers.norm_epsilon"] = self.layer_norm_epsilon
        if self.attn_pdrop != self.resid_pdrop:
            bindings["SelfAttention.dropout_rate"] = self.attn_pdrop
        lines = [f"{name} = {value!r}\n" for name, value in bindings.items()]
        return "".join(["include 'gpt2.small.gin'\n", *lines])

    def tensors(self) -> Iterator[tuple[str, list[str]]]:
        """Yields each of their tensors, with the variables that it holds side by side."""
        yield WORDS, [OUR_WORDS]
        yield "wpe.weight", ["transformer/positional_embedding"]
        norms = {"ln_f": "transformer"}
        for block in range(self.n_layer):
            theirs, ours = f"h.{block}", f"transformer/block_{block:03}"
            norms.update({f"{theirs}.ln_{n + 1}": f"{ours}/layer_00{n}" for n in (0, 1)})
            attention, dense = f"{ours}/layer_000/SelfAttention", f"{ours}/layer_001/DenseReluDense"
            for kind, suffix, leaf in (("weight", "", "kernel"), ("bias", "_bias", "bias")):
                yield f"{theirs}.attn.c_attn.{kind}", [f"{attention}/{n}{suffix}" for n in "qkv"]
                yield f"{theirs}.attn.c_proj.{kind}", [f"{attention}/o{suffix}"]
                yield f"{theirs}.mlp.c_fc.{kind}", [f"{dense}/wi/{leaf}"]
                yield f"{theirs}.mlp.c_proj.{kind}", [f"{dense}/wo/{leaf}"]
        for theirs, ours in norms.items():
            yield f"{theirs}.weight", [f"{ours}/layer_norm/scale"]
            yield f"{theirs}.bias", [f"{ours}/layer_norm/bias"]

    def ours(self, files: Mapping[str, Any], original_ids: np.ndarray, origin: str) -> Weights:
        """Returns their tensors as variables. The word table's rows go in the order of our ids."""
        shapes: dict[str, tuple[int, ...]] = {}
        sources = {}
        for theirs, names in self.tensors():
            *leading, last = files[theirs].get_shape()
            for place, name in enumerate(names):
                has_heads = len(names) > 1 and not leading and self.n_head > 1
                shape = (*leading, last // len(names))
                shapes[name] = (self.n_head, shape[0] // self.n_head) if has_heads else shape
                sources[name] = (theirs, place, len(names))
        rows, width = shapes[OUR_WORDS]
        padding = -(rows + 1) % _VOCAB_DIVISOR
        shapes[OUR_WORDS] = (1 + rows + padding, width)

        def read(name: str) -> np.ndarray:
            theirs, place, parts = sources[name]
            if name == OUR_WORDS:
                return np.pad(files[theirs][:][original_ids], [(1, padding), (0, 0)])
            return np.split(files[theirs][:], parts, -1)[place].reshape(shapes[name]).copy()

        return Weights(origin, shapes, read)

    def theirs(
        self, read: Callable[[str], np.ndarray], original_ids: np.ndarray
    ) -> dict[str, np.ndarray]:
        """Returns the variables as their tensors, undoing `ours`."""
        tensors = {}
        for theirs, names in self.tensors():
            parts = [read(name).ravel() if name.endswith("bias") else read(name) for name in names]
            tensors[theirs] = np.concatenate(parts, -1)
        tensors[WORDS] = tensors[WORDS][np.argsort(original_ids) + 1]
        return {f"transformer.{name}": value for name, value in tensors.items()}
