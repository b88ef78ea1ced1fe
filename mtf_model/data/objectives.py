"""Pre-training on plain text, with t5's preprocessors: span corruption, UL2 and the others."""

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import seqio
import tensorflow as tf
from t5.data import preprocessors

from mtf_model.data.token_store import TokenStore
from mtf_model.data.tokenization import store_text
from mtf_model.errors import UsageError
from mtf_model.parallel.batch import Lengths
from mtf_model.tokenizers.plain import for_seqio
from mtf_model.tokenizers.vocabularies import Vocabularies

# The defaults of t5's `span_corruption`.
_SPANS = {"noise_density": 0.15, "mean_noise_span_length": 3.0}


_TO_GET_SENTINELS = (
    "Make a vocabulary with `mtf-model vocabulary`, or give a seqio one with extra_ids."
)


class _Denoiser(NamedTuple):
    """One of UL2's denoising objectives. `mode` is the text that begins its inputs."""

    mode: str
    mean_span: float
    noise_density: float


# Regular, sequential and extreme. t5 puts the last span at the end, so one span is a prefix LM.
_DENOISERS = (
    _Denoiser("[NLU]", 3, 0.15),
    _Denoiser("[NLU]", 8, 0.15),
    _Denoiser("[S2S]", math.inf, 0.25),
    _Denoiser("[NLG]", 3, 0.5),
    _Denoiser("[NLG]", 8, 0.5),
    _Denoiser("[NLG]", 64, 0.15),
    _Denoiser("[NLG]", 64, 0.5),
)


class ObjectiveTask(seqio.Task):  # type: ignore[misc]
    """A seqio task over plain text. `text_of` returns a split's lines, which it reads once."""

    def __init__(self, text_of: Callable[[str], TokenStore], *args: Any) -> None:
        super().__init__(*args)
        self.text_of = text_of


def as_seqio_task(
    task: Any, vocabularies: Vocabularies, lengths: Lengths, model_type: str
) -> ObjectiveTask:
    """Returns a file task that has an objective as a seqio task, for one model."""
    if (task.objective == "lm") != (model_type == "lm") or model_type == "aligned":
        raise UsageError(
            f"objective={task.objective!r} does not suit model_type={model_type!r}. 'lm' goes with "
            "'lm', and the others with 'bitransformer' or 'delimited_lm'."
        )
    steps = _steps_of(task.objective, vocabularies.targets, lengths)
    store_of = functools.cache(lambda split: store_text(task.examples(split)))

    def lines(split: str, shuffle_files: bool, seed: int | None = None) -> Any:
        store = store_of(split)
        order = (
            np.random.default_rng(seed).permutation(len(store))
            if shuffle_files
            else range(len(store))
        )

        def records() -> Iterator[dict[str, str]]:
            return ({"targets": store.text(index)} for index in order)

        return tf.data.Dataset.from_generator(
            records, output_signature={"targets": tf.TensorSpec([], tf.string)}
        )

    tokenize = functools.partial(seqio.preprocessors.tokenize, copy_pretokenized=False)
    sides = ["targets"] if task.objective == "lm" else ["inputs", "targets"]
    return ObjectiveTask(
        store_of,
        task.name,
        seqio.FunctionDataSource(lines, task.splits),
        {side: seqio.Feature(for_seqio(vocabularies.targets)) for side in sides},
        [tokenize, *steps, seqio.preprocessors.append_eos_after_trim],
    )


def _steps_of(objective: str, vocabulary: Any, lengths: Lengths) -> list[Any]:
    """Returns the preprocessors that make examples of tokenized lines."""
    if objective == "span_corruption":
        _check_spans(vocabulary, lengths)
        return [preprocessors.span_corruption]
    if objective == "ul2":
        sentinels = _sentinels(vocabulary, lengths.targets)
        if not sentinels:
            raise UsageError(f"objective='ul2' marks spans with extra ids. {_TO_GET_SENTINELS}")
        return _ul2_steps(vocabulary, lengths, sentinels)
    if objective == "prefix_lm":
        return [preprocessors.prefix_lm]
    return [functools.partial(preprocessors.reduce_concat_tokens, batch_size=128), _split_to_fit]


def _split_to_fit(dataset: Any, sequence_length: Any) -> Any:
    return preprocessors.split_tokens(
        dataset, max_tokens_per_segment=sequence_length["targets"] - 1
    )


def span_corruption_targets(inputs: int) -> int:
    """Returns the length of the targets that span corruption makes for inputs of this length."""
    return _span_sizes(inputs)[1]


def _span_sizes(inputs: int) -> tuple[int, int]:
    """Returns the tokens of text in an example, and the length of its targets."""
    tokens, targets = preprocessors.random_spans_helper(
        inputs, extra_tokens_per_span_inputs=1, extra_tokens_per_span_targets=1, **_SPANS
    )
    return int(tokens), int(targets)


def _check_spans(vocabulary: Any, lengths: Lengths) -> None:
    tokens, targets = _span_sizes(lengths.inputs)
    spans = round(tokens * _SPANS["noise_density"] / _SPANS["mean_noise_span_length"])
    if lengths.targets < targets:
        raise UsageError(
            f"Span corruption of {lengths.inputs} input tokens makes {targets} target tokens, and "
            f"sequence_length allows {lengths.targets}. Raise the targets' length to {targets}."
        )
    if (sentinels := _sentinels(vocabulary, spans)) < spans:
        raise UsageError(
            f"Span corruption at this length marks {spans} spans with the vocabulary's extra ids, "
            f"and it has {sentinels}. {_TO_GET_SENTINELS}"
        )


def _sentinels(vocabulary: Any, most: int) -> int:
    """Counts the extra ids at the end of a vocabulary. It may stop at `most`."""
    if not hasattr(vocabulary, "tokenizer"):
        return int(getattr(vocabulary, "extra_ids", 0))
    last_ids = range(max(0, vocabulary.vocab_size - most), vocabulary.vocab_size)
    return sum("<extra_id_" in vocabulary.tokenizer.id_to_piece(n) for n in last_ids)


def _ul2_steps(vocabulary: Any, lengths: Lengths, sentinels: int) -> list[Any]:
    """Returns seqio preprocessors from tokenized lines to examples, which need no cutting."""
    modes = [list(vocabulary.encode(denoiser.mode)) for denoiser in _DENOISERS]
    sizes = [
        _tokens_for(denoiser, lengths.inputs - len(mode), lengths.targets, sentinels)
        for denoiser, mode in zip(_DENOISERS, modes, strict=True)
    ]
    if not all(sizes):
        raise UsageError(
            f"objective='ul2' has no room for text in sequence_length={lengths.as_dict()}, since "
            f"each input begins with up to {max(map(len, modes))} tokens for its mode. Raise it."
        )

    def denoised(dataset: Any, output_features: Mapping[str, Any]) -> Any:
        chunks = seqio.map_over_dataset(functools.partial(_chunks, sizes), num_seeds=1)(dataset)
        denoise = functools.partial(_denoised, modes, output_features["targets"].vocabulary)
        return seqio.map_over_dataset(denoise, num_seeds=2)(chunks.unbatch())

    return [functools.partial(preprocessors.reduce_concat_tokens, batch_size=128), denoised]


def _tokens_for(denoiser: _Denoiser, inputs: int, targets: int, sentinels: int) -> int:
    """Returns the longest chunk of text for which all chunks up to it fit the lengths, or 0."""
    tokens = np.arange(2, inputs + targets + 3, dtype=np.float32)
    noise = np.clip(np.round(tokens * np.float32(denoiser.noise_density)), 1, tokens - 1)
    spans = np.maximum(np.round(noise / denoiser.mean_span), 1)
    # Each side has a sentinel for each span, and an end-of-sequence token.
    fits = (tokens - noise + spans < inputs) & (noise + spans < targets) & (spans <= sentinels)
    count = int(np.argmin(fits))
    return count + 1 if count else 0


def _chunks(sizes: Sequence[int], example: Mapping[str, Any], seed: Any) -> dict[str, Any]:
    """Cuts tokens into chunks, each of the size that a denoiser drawn for it takes."""
    tokens = example["targets"]
    total = tf.size(tokens)
    kinds = tf.random.stateless_uniform([total // min(sizes) + 1], seed, 0, len(sizes), tf.int32)
    wanted = tf.gather(sizes, kinds)
    starts = tf.cumsum(wanted, exclusive=True)
    # A chunk needs a token to read and a token to predict.
    kinds, wanted, starts = (
        tf.boolean_mask(x, starts < total - 1) for x in (kinds, wanted, starts)
    )
    places = tf.minimum(starts[:, tf.newaxis] + tf.range(max(sizes)), total - 1)
    size = tf.minimum(wanted, total - starts)
    return {"tokens": tf.gather(tokens, places), "size": size, "kind": kinds}


def _denoised(
    modes: Sequence[list[int]], vocabulary: Any, chunk: Mapping[str, Any], seeds: Any
) -> dict[str, Any]:
    tokens = chunk["tokens"][: chunk["size"]]

    def noise_and_mode(denoiser: _Denoiser, mode: list[int]) -> tuple[Any, Any]:
        noise = preprocessors.random_spans_noise_mask(
            chunk["size"], denoiser.noise_density, seeds, float(denoiser.mean_span)
        )
        return noise, tf.constant(mode, tokens.dtype)

    cases = [
        functools.partial(noise_and_mode, *pair) for pair in zip(_DENOISERS, modes, strict=True)
    ]
    noise, mode = tf.switch_case(chunk["kind"], cases)
    inputs = preprocessors.noise_span_to_unique_sentinel(tokens, noise, vocabulary, ())
    targets = preprocessors.nonnoise_span_to_unique_sentinel(tokens, noise, vocabulary, ())
    return {"inputs": tf.concat([mode, inputs], 0), "targets": targets}
