"""Sampling with temperature, top-k, top-p and min-p, for the engine and for a loop in a graph.

Each token comes from one uniform draw, by inverting the cumulative distribution. The draws are an
input of the graph, so a sample is the same in any batch, on any mesh and on either runtime.
"""

import dataclasses
from typing import Any

import mesh_tensorflow as mtf
import tensorflow.compat.v1 as tf

from mtf_model.layers.kernels import Kernel
from mtf_model.models.network import Features

# A float32 from 0 to 1 has its sign bit and its top exponent bit clear, which leaves this many.
_BITS_OF_A_PROBABILITY = 30


@dataclasses.dataclass(frozen=True)
class GraphSampler:
    """The sampling options that change the graph.

    The others are float32 features, so that changing them needs no new compilation: `draws`,
    [batch, steps], which are uniform in [0, 1); and `temperature` and `top_p`, [batch].
    """

    top_k: int | None = None
    uses_top_p: bool = False
    min_p: float = 0.0

    def choose(self, logits: Any, draws: Any, features: Features) -> Any:
        """Returns a token id for each of the `draws`. The logits also have `vocab`, last."""
        vocab = logits.shape.dims[-1]
        scaled = mtf.to_float(logits) / features["temperature"]
        whole = mtf.rename_dimension(scaled, vocab.name, "whole_vocab")
        rows = mtf.Shape(whole.shape.dims[:-1])
        return mtf.slicewise(
            Kernel(_choose, self.top_k, self.uses_top_p, self.min_p),
            [whole, mtf.broadcast(draws, rows), mtf.broadcast(features["top_p"], rows)],
            output_shape=rows,
            output_dtype=tf.int32,
            splittable_dims=rows.dims,
        )


def _choose(
    xp: Any, top_k: int | None, uses_top_p: bool, min_p: float, logits: Any, draws: Any, top_p: Any
) -> Any:
    weights, kth_largest = xp.softmax(logits), None
    if top_k is not None and top_k < xp.shape(logits)[-1]:
        kth_largest = xp.largest(weights, top_k)[..., -1:]
    top_p = top_p[..., None] if uses_top_p else None
    return sample(xp, weights, draws, kth_largest, top_p, min_p or None)


def sample(xp: Any, weights: Any, draws: Any, kth_largest: Any, top_p: Any, min_p: Any) -> Any:
    """Applies top-k, top-p and min-p in transformers' order, and returns an id for each draw.

    The last three arguments are each [..., 1], or None to leave that filter out of the program.

    Args:
        xp: The array functions of TensorFlow, JAX or NumPy.
        weights: The probabilities after the temperature, [..., vocab].
        draws: Uniform in [0, 1), [...].
        kth_largest: The least weight that top-k keeps.
        top_p: The share of the remaining weight to keep.
        min_p: The least weight to keep, as a share of the largest.
    """
    if kth_largest is not None:
        weights = _at_least(xp, weights, kth_largest)
    if top_p is not None:
        floor = _nucleus_floor(xp, weights, top_p)
        weights = _at_least(xp, weights, xp.where(top_p < 1, floor, 0.0))
    if min_p is not None:
        weights = _at_least(xp, weights, min_p * xp.max(weights, -1, keepdims=True))
    return _drawn(xp, weights, draws)


def penalized(xp: Any, scores: Any, penalty: Any) -> Any:
    """Returns logits or log-probabilities after transformers' repetition penalty."""
    return xp.where(scores < 0, scores * penalty, scores / penalty)


def _drawn(xp: Any, weights: Any, draws: Any) -> Any:
    """Returns the first id at which the running sum of weights reaches a draw's share of all."""
    cumulative, size = xp.cumsum(weights, -1), xp.shape(weights)[-1]
    # Rounding can make a running sum creep over a token of weight 0, so those are ruled out.
    allowed = weights > 0
    total = xp.max(xp.where(allowed, cumulative, 0.0), -1, keepdims=True)
    reached = allowed & (cumulative >= draws[..., None] * total)
    return xp.min(xp.where(reached, xp.arange(size), size - 1), -1)


def _at_least(xp: Any, weights: Any, floor: Any) -> Any:
    return xp.where(weights >= floor, weights, 0.0)


def _nucleus_floor(xp: Any, weights: Any, top_p: Any) -> Any:
    """Returns the largest weight such that those at or above it hold `top_p` of the total.

    Positive floats sort as their bit patterns do, so the answer is found exactly, a bit at a
    time. That is far quicker than sorting a vocabulary.
    """
    needed = top_p * xp.sum(weights, -1, keepdims=True)
    floor = xp.zeros(xp.shape(needed), "int32")
    for bit in reversed(range(_BITS_OF_A_PROBABILITY)):
        raised = floor + (1 << bit)
        kept = _at_least(xp, weights, xp.bitcast(raised, "float32"))
        floor = xp.where(xp.sum(kept, -1, keepdims=True) >= needed, raised, floor)
    return xp.bitcast(floor, "float32")
