"""Pre-training on plain text, with t5's own preprocessors."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import seqio
import tensorflow as tf
from t5.data import preprocessors

from mtf_model.data.denoisers import ul2_steps
from mtf_model.data.files.store import ExampleStore
from mtf_model.errors import UsageError
from mtf_model.plan.batch import Lengths
from mtf_model.vocabulary.plain import for_seqio
from mtf_model.vocabulary.vocabularies import Vocabularies

# The defaults of t5's `span_corruption`.
_SPANS = {"noise_density": 0.15, "mean_noise_span_length": 3.0}
_TO_GET_SENTINELS = (
    "Make a vocabulary with `mtf-model vocabulary`, or give a seqio one with extra_ids."
)


class ObjectiveTask(seqio.Task):  # type: ignore[misc]
    """A seqio task over plain text. `text_of` returns a split's lines, which it reads once."""

    def __init__(self, text_of: Callable[[str], ExampleStore], *args: Any) -> None:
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
    store_of = functools.cache(lambda split: ExampleStore(task.examples(split)))

    def lines(split: str, shuffle_files: bool, seed: int | None = None) -> Any:
        store = store_of(split)
        order = (
            np.random.default_rng(seed).permutation(len(store))
            if shuffle_files
            else range(len(store))
        )

        def records() -> Iterator[dict[str, str]]:
            return ({"targets": store[index].targets[0]} for index in order)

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
        return ul2_steps(vocabulary, lengths, sentinels)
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
