"""Programs that score targets, and what a built model tells of its positions and layers."""

import dataclasses
import functools
from typing import Any

import gin
import mesh_tensorflow as mtf
import tensorflow.compat.v1 as tf
from mesh_tensorflow.transformer import transformer, transformer_layers

from mtf_model.config import selectors
from mtf_model.config.bindings import MACRO
from mtf_model.layers import boundaries, transformer_internals
from mtf_model.layers.chunks import ChunkedLogits
from mtf_model.layers.compiler_hints import CrossEntropy, Live, marked_attention
from mtf_model.models.network import Features, Network
from mtf_model.models.program import Built, FeatureSpec, TracedGraph, trace

_LAYERS_THAT_PACK = (
    transformer_layers.SelfAttention,
    transformer_layers.EncDecAttention,
    transformer_layers.DenseReluDense,
)


@dataclasses.dataclass(frozen=True)
class Score:
    """The program that returns `scores`, in nats for each row.

    With `as_decoded`, the model's forced first token is certain, as it is in decoding. With
    `per_token`, the program returns each token's `nats` instead, whether the token `counts`, and
    the `top` likeliest tokens in its place.
    """

    network: Network
    as_decoded: bool = False
    per_token: bool = False
    top: int = 0

    def build(self, features: Features) -> Built:
        features = self.network.joined(features)
        targets = features["targets"]
        logits = _logits(self.network, features)
        if self.as_decoded:
            position = mtf.range(targets.mesh, targets.shape.dims[-1], tf.int32)
            logits = boundaries.as_decoded(self.network.options[-1], logits, position)
        nats, counts = _cross_entropy(self.network, logits, targets, self.top)
        if self.per_token:
            return Built({"nats": nats, "counts": counts, **_likeliest(logits, self.top)})
        return Built({"scores": -mtf.reduce_sum(nats, reduced_dim=targets.shape.dims[-1])})


@dataclasses.dataclass(frozen=True)
class PackedScore:
    """The program that returns the `nats` of each token, and its example's number as `segments`.

    A token that is not scored, such as a prompt's, has the segment 0, as padding does. `top`
    is as for `Score`.
    """

    network: Network
    top: int = 0

    def build(self, features: Features) -> Built:
        features = dict(self.network.joined(features))
        for side in ("inputs", "targets"):
            if (examples := features.get(f"{side}_segmentation")) is not None:
                features[side] = Live(features[side], mtf.not_equal(examples, 0)).result
        logits = _logits(self.network, features)
        nats, counts = _cross_entropy(self.network, logits, features["targets"], self.top)
        segments = features["targets_segmentation"] * mtf.to_int32(counts)
        return Built({"nats": nats, "segments": segments, **_likeliest(logits, self.top)})


def _logits(network: Network, features: Features) -> Any:
    with transformer_internals.wrapping_attention(marked_attention):
        return network.forward(network.build(), features, "score")[0]


def _cross_entropy(network: Network, logits: Any, targets: Any, top: int) -> tuple[Any, Any]:
    nats, counts = network.cross_entropy(logits, targets)
    if not isinstance(logits.operation, ChunkedLogits):
        nats = CrossEntropy(nats, logits, mtf.maximum(targets, 0), not top).result * counts
    return nats, counts


def _likeliest(logits: Any, count: int) -> dict[str, Any]:
    """Returns `top_ids` and `top_log_probs`, [batch, length, count], or nothing for 0."""
    if not count:
        return {}
    logits, vocab = mtf.to_float(logits), logits.shape.dims[-1]
    values, ids = mtf.top_k(logits, vocab, mtf.Dimension("top", count))
    return {"top_ids": ids, "top_log_probs": values - mtf.reduce_logsumexp(logits, vocab)}


def keeps_examples_apart(network: Network) -> bool:
    """Returns whether an example is known to score in a packed row as it does alone.

    That is not so with experts, which have a limited capacity, nor with convolutions and local
    attention, which depend on positions in the row. Nothing is assumed of a user's own layers.
    """
    bound = [v for key, v in network.bindings.values.items() if selectors.is_architecture(key)]
    return all(map(_is_mesh_tensorflows, bound)) and all(
        type(stack) is transformer.Unitransformer
        and type(stack.layer_stack) is transformer.LayerStack
        and all(_class_of(layer) in _LAYERS_THAT_PACK for layer in stack.layer_stack.layers)
        # This finds an example's inputs by counting the row's end-of-sequence tokens.
        and (not stack.input_full_attention or network.model_type == "delimited_lm")
        for stack in _stacks(network)
    )


def _class_of(layer: Any) -> type:
    """Returns a layer's class without our mixin, which never lets examples see each other."""
    return next(c for c in type(layer).__mro__ if not c.__module__.startswith("mtf_model.layers."))


def _is_mesh_tensorflows(value: Any) -> bool:
    """Returns whether all functions and classes in a bound value are Mesh TensorFlow's."""
    if isinstance(value, list | tuple):
        return all(map(_is_mesh_tensorflows, value))
    if isinstance(value, gin.config.ConfigurableReference):
        return bool(value.configurable.selector.startswith(("mesh_tensorflow.", MACRO)))
    return not callable(value)


def may_add_recomputation(network: Network) -> bool:
    """Returns whether a model has no recomputation policy yet, and its stacks support one."""
    is_unset = all(o.recompute == "none" and o.recompute_group for o in network.options)
    stacks = (stack.layer_stack for stack in _stacks(network))
    return is_unset and all(map(transformer_internals.runs_layers_in_turn, stacks))


def learned_positions(network: Network) -> int | None:
    """Returns the longest sequence that a model has position embeddings for, if it has any."""
    tables = [s.max_length_dim.size for s in _stacks(network) if s.max_length_dim]
    return min(tables, default=None)


def max_positions(network: Network) -> int | None:
    """Returns the size of a model's table of positions, or the length that its RoPE is made for."""
    if table := learned_positions(network):
        return table
    is_rotary = any(options.positions == "rotary" for options in network.options)
    return int(network.bindings.take(selectors.UNITRANSFORMER, "max_length")) if is_rotary else None


@functools.lru_cache(maxsize=4)
def _stacks(network: Network) -> list[Any]:
    """Returns the model's `Unitransformer`s."""
    try:
        with network.bindings.active():
            model = network.build()
    except Exception:
        trace_weights(network)  # Raises the same error, with a message for the user.
        raise
    return [model.encoder, model.decoder] if hasattr(model, "encoder") else [model]


def trace_weights(network: Network) -> TracedGraph:
    """Builds a minimal graph that has every weight of a model."""
    spec = FeatureSpec((("batch", network.mesh.replicas), ("length", 2)))
    return trace(Score(network), {"inputs": spec, "targets": spec})


@dataclasses.dataclass(frozen=True)
class TokenMetrics:
    """The program behind `Estimator.evaluate`.

    It returns the `objective`, and for each target token its `nats`, whether it `counts`, and
    whether the likeliest token is `correct`.
    """

    network: Network

    def build(self, features: Features) -> Built:
        features = self.network.joined(features)
        targets = features["targets"]
        logits, objective = self.network.forward(self.network.build(), features, "eval")
        nats, counts = self.network.cross_entropy(logits, targets)
        correct = mtf.to_float(mtf.equal(mtf.argmax(logits, logits.shape.dims[-1]), targets))
        outputs = {"nats": nats, "counts": counts, "correct": correct * counts}
        return Built({"objective": mtf.to_float(objective), **outputs})
