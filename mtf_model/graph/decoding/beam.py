"""Mesh TensorFlow's beam search, extended to return the n best hypotheses and to take prompts."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import gin
import mesh_tensorflow as mtf
import tensorflow.compat.v1 as tf

from mtf_model.compat import transformer_hooks
from mtf_model.errors import UsageError
from mtf_model.graph.decoding.decode import prompt_lengths, with_room_to_continue
from mtf_model.graph.decoding.kv_cache import AttentionCache
from mtf_model.graph.network import Features, Network, decoder_of
from mtf_model.graph.program import Built
from mtf_model.layers.kernels import elementwise
from mtf_model.vocabulary.vocabularies import EOS_ID

# Beam search marks an empty place with about -INF; no real hypothesis scores near it.
NO_HYPOTHESIS = -mtf.beam_search.INF / 2


def length_penalty(length: Any, alpha: float) -> Any:
    """Returns what beam search divides a hypothesis's log-likelihood by, to rank it."""
    return ((5.0 + length) / 6.0) ** alpha


def _length_penalty(_: Any, alpha: float, length: Any) -> Any:
    return length_penalty(length, alpha)


def _count_of(tokens: tuple[int, ...], ids: Any) -> Any:
    """Returns 1 where an id is among the tokens, and 0 elsewhere."""
    return mtf.add_n([mtf.to_int32(mtf.equal(ids, token)) for token in tokens])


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


@dataclasses.dataclass(frozen=True)
class BeamSearch:
    """The program that searches for the best outputs for `inputs`.

    `outputs`, [batch, length], is the best hypothesis. `finished_ids` and `live_ids`, [batch, beam,
    length], are all of them, best first. `finished_scores` are divided by the length penalty,
    `finished_found` is 0 for an empty beam, and `live_log_probs` are plain sums. `settled`,
    [batch], is 1 where a longer search could not change the `n_best`.

    Attributes:
        steps: The most steps that this search takes.
        limit: The length up to which a hypothesis would be accepted, at least `steps`.
        early_stopping: Whether a row is settled as soon as no live beam would rank among the best
            if it ended now. Otherwise it is settled once none could at any length up to `limit`.
    """

    network: Network
    steps: int
    limit: int
    beam_size: int
    n_best: int
    alpha: float
    early_stopping: bool = False

    def build(self, features: Features) -> Built:
        model = self.network.build()
        inputs = features["inputs"]
        check_beams(self.network, self.beam_size, decoder_of(model).input_full_attention)
        outputs: dict[str, Any] = {}
        cache = AttentionCache(rows_in_step=not self.network.continues_prompts)
        search = functools.partial(self._search, outputs, cache)
        if self.network.continues_prompts:
            with cache.active():
                outputs["outputs"] = self._continue(model, inputs, search)
        else:
            with cache.active(), transformer_hooks.wrapping_beam_search(search):
                outputs["outputs"] = model.decode(
                    inputs,
                    variable_dtype=self.network.variable_dtype,
                    beam_size=self.beam_size,
                    temperature=0.0,
                    sampling_keep_top_k=-1,
                    max_decode_length=self.steps,
                )
        return Built(outputs)

    def _continue(self, model: Any, prompts: Any, search: Callable[..., Any]) -> Any:
        """Searches from the end of each prompt, with the prompt already in the cache."""
        padded = with_room_to_continue(model, prompts, self.steps)
        batch, length = padded.shape.dims
        beams = mtf.broadcast(padded, [batch, mtf.Dimension("beam", self.beam_size), length])
        start = prompt_lengths(beams)
        contexts = []

        def remember(context: Any, logits: Any) -> Any:
            contexts.append(context)
            return logits

        def search_after_prompt(
            beam_search: Any, logits_fn: Any, _: Any, alpha: float, **options: Any
        ) -> Any:
            def logits_after_prompt(step: Any, ids: Any, states: Any) -> Any:
                whole = beams + mtf.dynamic_shift(ids, start, length, wrap=False)
                return logits_fn(start + step, whole, states)

            options["states"] = contexts[0].new_states
            return search(beam_search, logits_after_prompt, mtf.zeros_like(beams), alpha, **options)

        with (
            transformer_hooks.editing_logits(model, remember),
            transformer_hooks.wrapping_beam_search(search_after_prompt),
        ):
            return model.beam_search(beams, None, variable_dtype=self.network.variable_dtype)

    def _search(
        self,
        outputs: dict[str, Any],
        cache: AttentionCache,
        beam_search: Any,
        logits_fn: Any,
        initial_ids: Any,
        _: float,
        **options: Any,
    ) -> Any:
        """Runs Mesh TensorFlow's search with our KV cache, and adds its results to `outputs`."""
        # Given a layout, the search keeps two tokens a beam and vocabulary slice, which makes its
        # result depend on the mesh. It is exact here, unless the user asks for that shortcut.
        if "num_prefilter" not in gin.get_bindings(beam_search):
            options["num_prefilter"] = None
            if self.network.mesh.ways("vocab") == 1:
                options["layout"] = None
        kept, others = cache.apart(options["states"])
        options["states"] = [cache.first_ancestry(initial_ids), *others]

        def logits_with_cache(step: Any, ids: Any, states: Any) -> Any:
            cache.ancestry = states[0]
            logits, new_states = logits_fn(step, ids, cache.together(kept, states[1:]))
            kept[:], new_others = cache.apart(new_states)
            return logits, [cache.ancestry, *new_others]

        if self._end_tokens:
            options["eos_id"] = (EOS_ID, *self._end_tokens)
        with (
            transformer_hooks.ending_beams_at_several_tokens(),
            transformer_hooks.steering_beam_search(self._goes_on, self._closed, kept) as state,
        ):
            ids, scores = beam_search(logits_with_cache, initial_ids, self.alpha, **options)
        if self._end_tokens:  # Whoever reads `outputs` looks for id 1.
            ids += mtf.shift(_count_of(self._end_tokens, ids), 1, ids.shape.dims[-1], wrap=False)
        live_ids, live_log_probs, finished_ids, finished_scores = state[1:5]
        outputs.update(
            live_ids=live_ids,
            live_log_probs=live_log_probs,
            finished_ids=finished_ids,
            finished_scores=finished_scores,
            finished_found=mtf.to_int32(mtf.greater(finished_scores, NO_HYPOTHESIS)),
            settled=mtf.to_int32(self._settled(*state)),
        )
        return ids, scores

    @property
    def _end_tokens(self) -> tuple[int, ...]:
        return self.network.options[-1].end_tokens

    def _goes_on(self, step: Any, *state: Any) -> Any:
        settled = self._settled(step, *state)
        return mtf.logical_and(mtf.less(step, self.steps), mtf.logical_not(mtf.reduce_all(settled)))

    def _closed(self, *state: Any) -> list[Any]:
        """Ends the live beams of a row that has stopped early, while other rows go on.

        It also ends those that have finished, which the search keeps when it has too few others.
        """
        step, live_ids, live_log_probs, *others = state
        if self._end_tokens:
            ends = _count_of((EOS_ID, *self._end_tokens), live_ids)
            ends = mtf.reduce_sum(ends, reduced_dim=live_ids.shape.dims[-1])
            live_log_probs -= mtf.to_float(ends) * mtf.beam_search.INF
        if self.early_stopping:
            live_log_probs -= mtf.to_float(self._settled(*state)) * mtf.beam_search.INF
        return [step, live_ids, live_log_probs, *others]

    def _settled(self, step: Any, *state: Any) -> Any:
        """Returns, for each row, whether its best live beam can no longer reach the n best."""
        live_log_probs, finished_scores = state[1], state[3]
        beam = live_log_probs.shape.dims[-1]
        at_best = mtf.reduce_max(live_log_probs, reduced_dim=beam)
        last_wanted = mtf.constant(finished_scores.mesh, self.n_best - 1, dtype=tf.int32)
        to_beat = mtf.gather(finished_scores, last_wanted, beam)
        length = step if self.early_stopping else mtf.constant(step.mesh, self.limit)
        penalty = elementwise(_length_penalty, [mtf.to_float(length)], self.alpha)
        return mtf.greater(to_beat, at_best / penalty)
