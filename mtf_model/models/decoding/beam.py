"""Beam search inside a graph, and the ranking of hypotheses that it shares with the engine.

At each step the best continuations of all beams are the candidates. Those that end join the
finished hypotheses, and the best of the others go on.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import gin
import mesh_tensorflow as mtf
import tensorflow.compat.v1 as tf

from mtf_model.errors import UsageError
from mtf_model.layers import boundaries, transformer_internals
from mtf_model.layers.kernels import elementwise
from mtf_model.models.decoding.decode import prompt_lengths, with_room_to_continue
from mtf_model.models.decoding.kv_cache import AttentionCache
from mtf_model.models.decoding.output_rules import OutputRules, count_of
from mtf_model.models.network import Features, Network, decoder_of
from mtf_model.models.program import Built
from mtf_model.tokenizers.vocabularies import EOS_ID

# An empty place among the beams has about this score, and no real hypothesis has half of it.
_EMPTY = -mtf.beam_search.INF
NO_HYPOTHESIS = _EMPTY / 2


@dataclasses.dataclass(frozen=True)
class Ranking:
    """How a beam search ranks its hypotheses, and when it ends.

    Attributes:
        exponent: That of the length penalty.
        as_transformers: Whether the search is transformers', and not Mesh TensorFlow's. There,
            the hypotheses that the limit cuts short compete with those that ended.
    """

    beam_size: int
    n_best: int
    exponent: float
    as_transformers: bool = False
    early_stopping: bool | str = False

    def penalty(self, length: Any) -> Any:
        """Returns what a hypothesis's log-likelihood is divided by, to rank it."""
        return (length if self.as_transformers else (5.0 + length) / 6.0) ** self.exponent

    @property
    def may_finish(self) -> int:
        """A candidate that ends is kept only if it is among this many best of its step."""
        return self.beam_size * (1 if self.as_transformers else 2)

    @property
    def needed(self) -> int:
        """The number of hypotheses that must have finished before the search can end."""
        return self.beam_size if self.as_transformers else self.n_best

    @property
    def looks_ahead(self) -> bool:
        """Whether a live beam counts with the best score that it could have at any length."""
        if self.as_transformers:
            return self.early_stopping == "never" and self.exponent > 0
        return self.early_stopping is not True

    def is_settled(self, last_needed: Any, best_live: Any, length: Any, limit: Any) -> Any:
        """Returns whether the search is over. It takes numbers or arrays.

        Args:
            last_needed: The normalized score of the last of the `needed` best finished hypotheses.
            best_live: The log-likelihood of the best beam that goes on.
            length: The tokens that each live beam has.
            limit: The most tokens in an output.
        """
        are_enough = last_needed > NO_HYPOTHESIS
        if self.as_transformers and self.early_stopping is True:
            return are_enough
        at_best = best_live / self.penalty(limit if self.looks_ahead else length)
        return are_enough & (last_needed >= at_best)


def check_beams(network: Network, beam_size: int, has_full_attention: bool) -> None:
    """Refuses a beam search that the model cannot do."""
    if network.model_type == "aligned" or has_full_attention:
        raise UsageError(
            f"beam_size={beam_size} needs a model that reads strictly left to right, and "
            "aligned models and those with input_full_attention do not. Use beam_size=1."
        )
    if beam_size >= network.output_vocab_size:
        raise UsageError(
            f"beam_size={beam_size} must be below the vocabulary's size, "
            f"{network.output_vocab_size}, or the first step cannot fill the beams."
        )


class _Beams(NamedTuple):
    """What the search's loop carries, besides the decoder's states. `BeamSearch` returns these."""

    live_ids: Any
    live_log_probs: Any
    finished_ids: Any
    finished_scores: Any
    finished_lengths: Any
    settled: Any


@dataclasses.dataclass(frozen=True)
class BeamSearch:
    """The program that searches for the best outputs for `inputs`.

    `outputs`, [batch, length], is the best hypothesis. `finished_ids` and `live_ids`, [batch, beam,
    length], are all of them, best first. `finished_scores` are divided by the length penalty,
    `finished_found` is 0 for an empty beam, `finished_lengths` count the end token, and
    `live_log_probs` are plain sums. `settled`, [batch], is 1 where the search is over.

    Attributes:
        limit: The most tokens in an output.
    """

    network: Network
    limit: int
    ranking: Ranking
    rules: OutputRules = dataclasses.field(default_factory=OutputRules)

    def build(self, features: Features) -> Built:
        model, inputs, beam_size = self.network.build(), features["inputs"], self.ranking.beam_size
        decoder = decoder_of(model)
        check_beams(self.network, beam_size, decoder.input_full_attention)
        outputs: dict[str, Any] = {}
        contexts: list[Any] = []
        cache = AttentionCache(rows_in_step=not self.network.continues_prompts)

        def log_probs_of(logits_fn: Any, *arguments: Any) -> tuple[Any, list[Any]]:
            logits, states = logits_fn(*arguments)
            normalizers = boundaries.normalizers_before_suppressing(contexts[-1])
            if normalizers is None:
                return mtf.log_softmax(logits, logits.shape.dims[-1]), states
            return logits - normalizers, states

        def remember(context: Any, logits: Any) -> Any:
            contexts.append(context)
            return logits

        def search(stock: Any, logits_fn: Any, prompts: Any, *_: Any, **options: Any) -> Any:
            # Mesh TensorFlow drops the states that it made of the prompts.
            states = contexts[0].new_states if self.network.continues_prompts else options["states"]
            log_probs_fn = functools.partial(log_probs_of, logits_fn)
            loop = _Loop(self, decoder, cache, log_probs_fn, prompts, gin.get_bindings(stock))
            beams = loop.run(states)
            is_found = mtf.greater(beams.finished_scores, NO_HYPOTHESIS)
            outputs.update(beams._asdict(), finished_found=mtf.to_int32(is_found))
            ids = mtf.where(is_found, beams.finished_ids, beams.live_ids, prompts.shape)
            if others := self.network.options[-1].end_tokens:  # Readers of `outputs` look for id 1.
                ids += mtf.shift(count_of(others, ids), 1, ids.shape.dims[-1], wrap=False)
            return ids, beams.finished_scores

        with (
            cache.active(),
            transformer_internals.editing_logits(decoder, remember),
            transformer_internals.wrapping_beam_search(search),
        ):
            if self.network.continues_prompts:
                padded = with_room_to_continue(model, inputs, self.limit)
                batch, length = padded.shape.dims
                prompts = mtf.broadcast(padded, [batch, mtf.Dimension("beam", beam_size), length])
                best = model.beam_search(prompts, None, variable_dtype=self.network.variable_dtype)
            else:
                best = model.decode(
                    inputs,
                    variable_dtype=self.network.variable_dtype,
                    beam_size=beam_size,
                    temperature=0.0,
                    sampling_keep_top_k=-1,
                    max_decode_length=self.limit,
                )
        return Built({**outputs, "outputs": best})


class _Loop:
    """Builds the loop of one `BeamSearch`, in place of Mesh TensorFlow's `beam_search`."""

    def __init__(
        self,
        search: BeamSearch,
        decoder: Any,
        cache: AttentionCache,
        log_probs_fn: Callable[..., Any],
        prompts: Any,
        bound: dict[str, Any],
    ) -> None:
        """`prompts` is [batch, beam, length]. `bound` has gin's bindings of `beam_search`."""
        self._search, self._network, self._ranking = search, search.network, search.ranking
        self._cache, self._log_probs_fn, self._prompts = cache, log_probs_fn, prompts
        self._batch, self._beam, self._length = prompts.shape.dims
        self._end_ids = (bound.get("eos_id", EOS_ID), *self._network.options[-1].end_tokens)
        self._prefilter = bound.get("num_prefilter")
        self._starts = prompt_lengths(prompts)
        lengths = mtf.reduce_max(self._starts, reduced_dim=self._beam)
        self._limits = search.rules.limits_after(lengths, search.limit)
        if decoder.max_length_dim is not None:
            self._limits = mtf.minimum(self._limits, decoder.max_length_dim.size - lengths)

    def run(self, states: Sequence[Any]) -> _Beams:
        mesh, rows = self._prompts.mesh, mtf.Shape([self._batch, self._beam])
        is_a_copy = mtf.to_float(mtf.greater(mtf.range(mesh, self._beam, tf.int32), 0))
        first = _Beams(
            live_ids=mtf.zeros_like(self._prompts),
            live_log_probs=mtf.broadcast(is_a_copy * _EMPTY, rows),
            finished_ids=mtf.zeros_like(self._prompts),
            finished_scores=mtf.constant(mesh, _EMPTY, rows, tf.float32),
            finished_lengths=mtf.zeros(mesh, rows, tf.int32),
            settled=mtf.to_int32(mtf.less(self._limits, 1)),
        )
        count = len(first)

        def goes_on(step: Any, *state: Any) -> Any:
            is_open = mtf.equal(mtf.reduce_min(_Beams(*state[:count]).settled), 0)
            return mtf.logical_and(mtf.less(step, self._search.limit), is_open)

        def advance(step: Any, *state: Any) -> list[Any]:
            return [step + 1, *self._step(step, _Beams(*state[:count]), *state[count:])]

        ancestry = self._cache.first_ancestry(self._prompts)
        start = [mtf.constant(mesh, 0, dtype=tf.int32), *first, ancestry, *states]
        return _Beams(*mtf.while_loop(goes_on, advance, start)[1 : 1 + count])

    def _step(self, step: Any, beams: _Beams, ancestry: Any, *states: Any) -> list[Any]:
        cache = self._cache
        cache.ancestry = ancestry
        log_probs, new_states = self._log_probs(step, beams.live_ids, list(states))
        totals, parents, tokens = self._candidates(log_probs + beams.live_log_probs)
        candidate = totals.shape.dims[-1]
        ids = _taken(beams.live_ids, parents, self._beam)
        ids += tokens * mtf.one_hot(step, self._length, dtype=tf.int32)
        ends = count_of(self._end_ids, tokens)

        live_log_probs, going_on = mtf.top_k(
            totals + mtf.to_float(ends) * _EMPTY, candidate, self._beam
        )
        finished = self._finished(step, beams, totals, ids, ends)
        settled = self._settled(step, finished[1], live_log_probs)
        new = _Beams(_taken(ids, going_on, candidate), live_log_probs, *finished, settled)
        # A row whose search is over keeps its results while the other rows go on.
        was_over = mtf.greater(beams.settled, 0)
        kept_beams = [mtf.where(was_over, a, b, a.shape) for a, b in zip(beams, new, strict=True)]

        parents = _taken(parents, going_on, candidate)
        old_beam = mtf.Dimension("old_beam", self._beam.size)
        in_the_cache, others = cache.apart(new_states)
        ancestry, *others = (
            mtf.gather(mtf.rename_dimension(x, "beam", "old_beam"), parents, old_beam, x.shape)
            for x in (cache.ancestry, *others)
        )
        return [*kept_beams, ancestry, *cache.together(in_the_cache, others)]

    def _log_probs(self, step: Any, ids: Any, states: list[Any]) -> tuple[Any, list[Any]]:
        """Returns what each token would add to each beam's score, and the decoder's new states."""
        position, rules = step, self._search.rules
        if self._network.continues_prompts:
            ids = self._prompts + mtf.dynamic_shift(ids, self._starts, self._length, wrap=False)
            position = self._starts + step
        scores, new_states = self._log_probs_fn(position, ids, states)
        vocab = scores.shape.dims[-1]
        scores = rules.apply(self._network, scores, ids, position, step, self._search.limit)
        return mtf.log_softmax(scores, vocab) if rules.renormalizes else scores, new_states

    def _candidates(self, totals: Any) -> tuple[Any, Any, Any]:
        """Returns the scores, beams and tokens of the best continuations, [batch, candidate].

        There are enough to fill the beams even if every end token of every beam is among them.
        Each slice of the vocabulary offers its best first, so that no device needs all the scores.
        """
        vocab, count = totals.shape.dims[-1], self._beam.size * (1 + len(self._end_ids))
        slices = mtf.Dimension(vocab.name, self._network.mesh.ways("vocab"))
        within = mtf.Dimension("within_a_slice", vocab.size // slices.size)
        offered = mtf.Dimension("offered", min(self._prefilter or count, within.size))
        totals = mtf.reshape(totals, [self._batch, self._beam, slices, within])
        totals, tokens = mtf.top_k(totals, within, offered)
        tokens += mtf.range(totals.mesh, slices, tf.int32) * within.size

        of_a_beam = slices.size * offered.size
        pool = mtf.Dimension("pool", self._beam.size * of_a_beam)
        totals, tokens = (mtf.reshape(x, [self._batch, pool]) for x in (totals, tokens))
        totals, places = mtf.top_k(totals, pool, mtf.Dimension("candidate", min(count, pool.size)))
        return totals, places // of_a_beam, _taken(tokens, places, pool)

    def _finished(
        self, step: Any, beams: _Beams, totals: Any, ids: Any, ends: Any
    ) -> tuple[Any, Any, Any]:
        """Returns the ids, scores and lengths of the best hypotheses, this step's included."""
        ranking, candidate = self._ranking, totals.shape.dims[-1]
        if ranking.as_transformers:
            ends += mtf.to_int32(mtf.greater_equal(step + 1, self._limits))
        ranks = mtf.range(totals.mesh, candidate, tf.int32)
        conditions = (
            mtf.greater(ends, 0),
            mtf.less(ranks, ranking.may_finish),
            mtf.greater(totals, NO_HYPOTHESIS),
        )
        scores = totals / elementwise(_penalty, [mtf.to_float(step + 1)], ranking)
        empty = mtf.constant(totals.mesh, _EMPTY, dtype=tf.float32)
        scores = mtf.where(
            functools.reduce(mtf.logical_and, conditions), scores, empty, totals.shape
        )

        def joined(old: Any, new: Any) -> Any:
            pairs = ((old, self._beam), (new, candidate))
            return mtf.concat([mtf.rename_dimension(x, d.name, "both") for x, d in pairs], "both")

        scores = joined(beams.finished_scores, scores)
        both = scores.shape.dims[-1]
        scores, places = mtf.top_k(scores, both, self._beam)
        lengths = joined(beams.finished_lengths, mtf.broadcast(step + 1, totals.shape))
        ids = joined(beams.finished_ids, ids)
        return _taken(ids, places, both), scores, _taken(lengths, places, both)

    def _settled(self, step: Any, finished_scores: Any, live_log_probs: Any) -> Any:
        """Returns 1 for each row whose search is over after this step."""
        last = mtf.constant(step.mesh, self._ranking.needed - 1, dtype=tf.int32)
        arrays = [
            mtf.gather(finished_scores, last, self._beam),
            mtf.reduce_max(live_log_probs, reduced_dim=self._beam),
            mtf.broadcast(mtf.to_float(step + 1), [self._batch]),
            mtf.to_float(self._limits),
        ]
        return mtf.to_int32(elementwise(_is_over, arrays, self._ranking))


def _taken(x: Any, places: Any, dimension: Any) -> Any:
    """Returns the entries of `x` along a dimension, which the last one of `places` replaces."""
    shape = [places.shape.dims[-1] if each == dimension else each for each in x.shape.dims]
    return mtf.gather(x, places, dimension, mtf.Shape(shape))


def _penalty(_: Any, ranking: Ranking, length: Any) -> Any:
    return ranking.penalty(length)


def _is_over(
    xp: Any, ranking: Ranking, last_needed: Any, best_live: Any, length: Any, limit: Any
) -> Any:
    is_over = ranking.is_settled(last_needed, best_live, length, limit) | (length >= limit)
    return xp.astype(is_over, "float32")
