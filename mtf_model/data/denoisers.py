"""UL2's mixture of denoisers (Tay et al., 2022), made of t5's span corruption."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import seqio
import tensorflow as tf
from t5.data import preprocessors

from mtf_model.errors import UsageError
from mtf_model.plan.batch import Lengths


class Denoiser(NamedTuple):
    """`mode` is the text that begins its inputs."""

    mode: str
    mean_span: float
    noise_density: float


# Regular, sequential and extreme. t5 puts the last span at the end, so one span is a prefix LM.
DENOISERS = (
    Denoiser("[NLU]", 3, 0.15),
    Denoiser("[NLU]", 8, 0.15),
    Denoiser("[S2S]", math.inf, 0.25),
    Denoiser("[NLG]", 3, 0.5),
    Denoiser("[NLG]", 8, 0.5),
    Denoiser("[NLG]", 64, 0.15),
    Denoiser("[NLG]", 64, 0.5),
)


def ul2_steps(vocabulary: Any, lengths: Lengths, sentinels: int) -> list[Any]:
    """Returns seqio preprocessors from tokenized lines to examples, which need no cutting."""
    modes = [list(vocabulary.encode(denoiser.mode)) for denoiser in DENOISERS]
    sizes = [
        _tokens_for(denoiser, lengths.inputs - len(mode), lengths.targets, sentinels)
        for denoiser, mode in zip(DENOISERS, modes, strict=True)
    ]
    if not all(sizes):
        raise UsageError(
            f"objective='ul2' has no room for text in sequence_length={lengths.as_dict()}, since "
            f"each input begins with up to {max(map(len, modes))} tokens for its mode. Raise it."
        )

    def denoised(dataset: Any, output_features: Mapping[str, Any]) -> Any:
        pieces = seqio.map_over_dataset(functools.partial(_pieces, sizes), num_seeds=1)(dataset)
        denoise = functools.partial(_denoised, modes, output_features["targets"].vocabulary)
        return seqio.map_over_dataset(denoise, num_seeds=2)(pieces.unbatch())

    return [functools.partial(preprocessors.reduce_concat_tokens, batch_size=128), denoised]


def _tokens_for(denoiser: Denoiser, inputs: int, targets: int, sentinels: int) -> int:
    """Returns the most tokens of text whose example fits, as does that of any fewer, or else 0."""
    tokens = np.arange(2, inputs + targets + 3, dtype=np.float32)
    noise = np.clip(np.round(tokens * np.float32(denoiser.noise_density)), 1, tokens - 1)
    spans = np.maximum(np.round(noise / denoiser.mean_span), 1)
    # Each side has a sentinel for each span, and an end-of-sequence token.
    fits = (tokens - noise + spans < inputs) & (noise + spans < targets) & (spans <= sentinels)
    count = int(np.argmin(fits))
    return count + 1 if count else 0


def _pieces(sizes: Sequence[int], example: Mapping[str, Any], seed: Any) -> dict[str, Any]:
    """Cuts tokens into pieces, each of the size that a denoiser drawn for it takes."""
    tokens = example["targets"]
    total = tf.size(tokens)
    kinds = tf.random.stateless_uniform([total // min(sizes) + 1], seed, 0, len(sizes), tf.int32)
    wanted = tf.gather(sizes, kinds)
    starts = tf.cumsum(wanted, exclusive=True)
    # A piece needs a token to read and a token to predict.
    kinds, wanted, starts = (
        tf.boolean_mask(x, starts < total - 1) for x in (kinds, wanted, starts)
    )
    places = tf.minimum(starts[:, tf.newaxis] + tf.range(max(sizes)), total - 1)
    size = tf.minimum(wanted, total - starts)
    return {"tokens": tf.gather(tokens, places), "size": size, "kind": kinds}


def _denoised(
    modes: Sequence[list[int]], vocabulary: Any, piece: Mapping[str, Any], seeds: Any
) -> dict[str, Any]:
    tokens = piece["tokens"][: piece["size"]]

    def noise_and_mode(denoiser: Denoiser, mode: list[int]) -> tuple[Any, Any]:
        noise = preprocessors.random_spans_noise_mask(
            piece["size"], denoiser.noise_density, seeds, float(denoiser.mean_span)
        )
        return noise, tf.constant(mode, tokens.dtype)

    cases = [
        functools.partial(noise_and_mode, *pair) for pair in zip(DENOISERS, modes, strict=True)
    ]
    noise, mode = tf.switch_case(piece["kind"], cases)
    inputs = preprocessors.noise_span_to_unique_sentinel(tokens, noise, vocabulary, ())
    targets = preprocessors.nonnoise_span_to_unique_sentinel(tokens, noise, vocabulary, ())
    return {"inputs": tf.concat([mode, inputs], 0), "targets": targets}
