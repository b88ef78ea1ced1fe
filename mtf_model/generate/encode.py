"""From inputs to the encoder's hidden states, or to one embedding for each input."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import mesh_tensorflow as mtf
import numpy as np

from mtf_model.errors import UsageError, check_flag, one_of
from mtf_model.layers import transformer_internals
from mtf_model.layers.compiler_hints import live_until_padding, marked_attention
from mtf_model.loader import batching
from mtf_model.loader.batching import explaining_memory
from mtf_model.loader.loaded_model import Job, LoadedModel
from mtf_model.models.network import Features, Network
from mtf_model.models.program import Built
from mtf_model.models.score import keeps_examples_apart
from mtf_model.tokenizers.tokenizing import Tokens

# Each makes one vector of an input's states, [tokens, d_model].
POOLINGS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "mean": lambda states: states.mean(axis=-2),
    "max": lambda states: states.max(axis=-2),
    "first": lambda states: states[..., 0, :],
    "last": lambda states: states[..., -1, :],
}


@dataclasses.dataclass(frozen=True)
class Encode:
    """The program that returns `hidden`, float32 [batch, length, d_model], for `inputs`.

    The decoder is built too, so that the checkpoint is checked whole, but nothing of it runs.
    """

    network: Network

    def build(self, features: Features) -> Built:
        model, outputs, ids = self.network.build(), {}, features["inputs"]
        if keeps_examples_apart(self.network):
            ids = live_until_padding(ids)

        def remember(context: Any, result: Any) -> Any:
            hidden = mtf.to_float(context.layer_outputs[-1])
            rows = context.batch_dims
            outputs["hidden"] = mtf.transpose(hidden, [*rows, *(hidden.shape - rows)])
            return result

        with (
            transformer_internals.editing_logits(getattr(model, "encoder", model), remember),
            transformer_internals.wrapping_attention(marked_attention),
        ):
            self.network.forward(model, dict.fromkeys(("inputs", "targets"), ids), "score")
        return Built(outputs)


def hidden_states(model: LoadedModel, examples: Sequence[Tokens]) -> list[np.ndarray]:
    """Returns [tokens, d_model] for each tokenized example."""
    states = {place: each.copy() for place, each in _states(model, examples)}
    return [states[place] for place in range(len(examples))]


def embeddings(
    model: LoadedModel, examples: Sequence[Tokens], pooling: str = "mean", normalize: bool = False
) -> np.ndarray:
    """Returns [examples, d_model]. With `normalize`, each vector has the length 1."""
    pool = POOLINGS[one_of("pooling", pooling, POOLINGS)]
    check_flag("normalize", normalize)
    pooled = {place: np.array(pool(each)) for place, each in _states(model, examples)}
    if not pooled:
        return np.zeros((0, 0), np.float32)
    vectors = np.stack([pooled[place] for place in range(len(examples))])
    if normalize:
        vectors /= np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-12)
    return vectors


def _states(model: LoadedModel, examples: Sequence[Tokens]) -> Iterator[tuple[int, np.ndarray]]:
    """Yields each example's place and its states, as a view of its batch's, in any order."""
    network = model.spec.network
    if network.continues_prompts:
        raise UsageError(
            f"encode needs an encoder, and model_type={network.model_type!r} has only a decoder. "
            "Use a 'bitransformer' or 'aligned' model."
        )
    lengths = {"inputs": model.spec.plan.lengths.inputs}
    groups = batching.groups(model.spec, examples, lengths)
    jobs = (Job(Encode(network), group.features()) for group in groups)
    with explaining_memory(model.spec.plan):
        for group, outputs in zip(groups, model.run_all(jobs), strict=True):
            for place, row in zip(group.places, outputs["hidden"], strict=False):
                yield place, row[..., : len(examples[place]["inputs"]), :]
