"""transformers' rules for an output's length and repetitions, as logits processors in a graph.

The engine applies the same rules on the host, where each request may have its own.
"""

import dataclasses
import math
from collections.abc import Iterable
from typing import Any

import mesh_tensorflow as mtf
import numpy as np
import tensorflow.compat.v1 as tf

from mtf_model.layers.boundaries import certain_where
from mtf_model.layers.kernels import Kernel, elementwise
from mtf_model.models.decoding.sampling import penalized
from mtf_model.models.network import Network
from mtf_model.tokenizers.vocabularies import EOS_ID

# This is milder than the mask around a forced token, so that no rule can bar that token.
_BARRED = -1e8


@dataclasses.dataclass(frozen=True)
class OutputRules:
    """The rules of one call. The defaults change nothing.

    Attributes:
        min_length: The fewest tokens in a language model's prompt and an output together.
        max_length: The most of those. A prompt that is this long already gets the usual limit.
        context: The most of those that the model can read, if it has a limit.
        forces_end: Whether the last token that an output has room for is the end token.
        renormalizes: Whether beam search normalizes its scores again after the rules.
    """

    min_new_tokens: int = 0
    min_length: int = 0
    max_length: int = 0
    context: int | None = None
    forces_end: bool = False
    repetition_penalty: float = 1.0
    no_repeat_ngram_size: int = 0
    renormalizes: bool = False

    @property
    def reads_tokens(self) -> bool:
        return self.repetition_penalty != 1 or self.no_repeat_ngram_size > 0

    @property
    def edits_logits(self) -> bool:
        lengths = (self.min_new_tokens, self.min_length, self.max_length)
        return self.reads_tokens or self.forces_end or any(lengths)

    def limit_after(self, prompt_length: int, limit: int) -> int:
        """Returns the most tokens to write after a prompt. `limit` is the usual limit."""
        return int(_limit_after(np, self, limit, prompt_length))

    def limits_after(self, prompt_lengths: Any, limit: int) -> Any:
        """Returns the same for a tensor of lengths."""
        return elementwise(_limit_after, [prompt_lengths], self, limit)

    def apply(
        self, network: Network, scores: Any, ids: Any, position: Any, written: Any, limit: int
    ) -> Any:
        """Returns a step's logits or log-probabilities, [..., vocab], as the rules change them.

        Args:
            network: The model.
            scores: Those logits or log-probabilities.
            ids: The prompt and the output so far, [..., length]. Only `reads_tokens` needs them.
            position: The number of those ids.
            written: How many of them are the output's.
            limit: The usual limit of an output's length.
        """
        scores, vocab, options = mtf.to_float(scores), scores.shape.dims[-1], network.options[-1]
        if self.reads_tokens:
            start = options.start_token if options.attend_to_start else None
            scores = self._against_repetition(scores, _history(ids, position, start), position)
        if self.min_new_tokens or self.min_length:
            is_short = mtf.logical_or(
                mtf.less(written, self.min_new_tokens), mtf.less(position, self.min_length)
            )
            ends = count_of((EOS_ID, *options.end_tokens), mtf.range(scores.mesh, vocab, tf.int32))
            scores += mtf.to_float(is_short) * mtf.to_float(ends) * _BARRED
        if self.forces_end or self.max_length:
            last = self.limits_after(position - written, limit) - int(self.forces_end)
            scores = certain_where(mtf.greater_equal(written, last), EOS_ID, scores)
        return scores

    def _against_repetition(self, scores: Any, history: Any, position: Any) -> Any:
        vocab, length = scores.shape.dims[-1], history.shape.dims[-1]
        if self.repetition_penalty != 1:
            seen = mtf.transpose(_occurring(history, vocab), scores.shape)
            scores = elementwise(_penalized, [scores, seen], self.repetition_penalty)
        if 0 < self.no_repeat_ngram_size <= length.size:
            # These are the tokens that once followed the n - 1 tokens which now come last.
            followers = history
            for back in range(1, self.no_repeat_ngram_size):
                before = mtf.shift(history, back, length, wrap=False)
                is_alike = mtf.equal(before, mtf.gather(history, position + 1 - back, length))
                followers *= mtf.to_int32(is_alike) * mtf.minimum(before, 1)
            scores += _occurring(followers, vocab) * _BARRED
        return scores


def count_of(tokens: Iterable[int], ids: Any) -> Any:
    """Returns 1 where an id is among the tokens, and 0 elsewhere."""
    return mtf.add_n([mtf.to_int32(mtf.equal(ids, token)) for token in tokens])


def _history(ids: Any, position: Any, start: int | None) -> Any:
    """Returns each token that the decoder has read, plus 1, with 0 in the places that have none."""
    length = ids.shape.dims[-1]
    places = mtf.range(ids.mesh, length, tf.int32)
    history = mtf.shift(ids + 1, 1, length, wrap=False)
    if start is not None:
        history += mtf.to_int32(mtf.equal(places, 0)) * (start + 1)
    return history * mtf.to_int32(mtf.less_equal(places, position))


def _occurring(history: Any, vocab: Any) -> Any:
    """Returns float32 [..., vocab], which is 1 for each token in a `_history`."""
    rows = history.shape.dims[:-1]
    marks = mtf.slicewise(
        Kernel(_marked, vocab.size),
        [history],
        output_shape=mtf.Shape([*rows, mtf.Dimension("whole_vocab", vocab.size)]),
        output_dtype=tf.float32,
        splittable_dims=rows,
    )
    return mtf.rename_dimension(marks, "whole_vocab", vocab.name)


def _marked(xp: Any, size: int, history: Any) -> Any:
    *rows, length = xp.shape(history)
    count = math.prod(rows)
    history = xp.reshape(history, (count, length))
    cells = xp.arange(count)[:, None] * size + xp.maximum(history - 1, 0)
    present, cells = (xp.reshape(x, (count * length,)) for x in (history > 0, cells))
    sums = xp.segment_sum(xp.astype(present, "float32"), cells, count * size)
    return xp.reshape(xp.minimum(sums, 1.0), (*rows, size))


def _penalized(xp: Any, penalty: float, scores: Any, seen: Any) -> Any:
    return xp.where(seen > 0, penalized(xp, scores, penalty), scores)


def _limit_after(xp: Any, rules: OutputRules, limit: int, prompt_length: Any) -> Any:
    room = rules.max_length - prompt_length
    most = xp.where(room > 0, xp.maximum(room, rules.min_new_tokens + rules.forces_end), limit)
    return xp.minimum(most, rules.context - prompt_length) if rules.context else most
