"""Tracks a request's sequences on the host: its beams, or its one sequence if it has no beams.

The beam search is the one that models/decoding/beam.py describes, and both use its `Ranking`.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mtf_model.generate.outputs import FinishReason, Output, RequestOutput, TopLogProbs
from mtf_model.generate.request import LogitsProcessor, Request, RequestError
from mtf_model.io.messages import counted
from mtf_model.models.decoding.beam import NO_HYPOTHESIS
from mtf_model.tokenizers.vocabularies import EOS_ID

# A row of a step, a token after it, what that adds to the score, and its own log-probability.
Candidate = tuple[int, int, float, float]


class SequenceData(NamedTuple):
    """A sequence so far.

    Attributes:
        parent: The beam that it continues, among those of the last step.
        kv_slots: In beam search, a bit for each KV slot that it attends to.
        token_log_probs: Each token's log-probability and its likeliest alternatives, if the request
            asks for them.
    """

    ids: tuple[int, ...]
    score: float
    logits_processor: LogitsProcessor | None
    parent: int = 0
    kv_slots: int = 0
    token_log_probs: tuple[tuple[float, TopLogProbs], ...] = ()


def _certain(token: int) -> TopLogProbs:
    return TopLogProbs.of([token], [0.0])


def dead_end(length: int) -> RequestError:
    return RequestError(
        f"No token is allowed after {counted(length, 'token')} of output. "
        "Loosen the options that bar tokens, such as bad_words or no_repeat_ngram_size."
    )


class SequenceGroup:
    """The sequences of one request.

    Attributes:
        prompt: The tokens that the decoder reads before its own.
        limit: The most tokens that a sequence may have.
        width: The beam size.
        sequences: The unfinished sequences, best first. It is empty once the request has finished.
        drafts: The sequence with one, two and more draft tokens added, for the next step to verify.
        in_flight: The steps that the devices have been given, and whose tokens are not added yet.
    """

    def __init__(
        self,
        request_id: int,
        request: Request,
        prompt: np.ndarray,
        limit: int,
        end_ids: Sequence[int],
    ) -> None:
        self.request_id, self.request, self.prompt, self.limit = request_id, request, prompt, limit
        self._ranking, self._forces_end = (
            request.params.ranking,
            request.params.rules.forces_end,
        )
        self.width, self.length = self._ranking.beam_size, 0
        self.sequences = [
            SequenceData((), 0.0, request.logits_processor, kv_slots=(1 << len(prompt)) - 1)
        ]
        self.drafts: list[SequenceData] = []
        self.end_ids, self.in_flight = end_ids, 0
        self._finished: list[tuple[float, Output]] = []
        self._error: Exception | None = None
        self._draws = np.zeros(0, np.float32)
        self._used_kv_slots = self.sequences[0].kv_slots

    def begin(self) -> None:
        """Finishes a request that needs no step."""
        try:
            logits_processor = self.request.logits_processor
            if logits_processor is not None and logits_processor.is_finished:
                self._finished, self.sequences = (
                    [(0.0, self._output(self.sequences[0], "stop"))],
                    [],
                )
            elif self.limit <= 0:
                self._cut_short()
            else:
                self._end_if_forced()
        except Exception as error:  # A logits processor is the caller's code.
            self.fail(error)

    @property
    def rows(self) -> list[SequenceData]:
        """The sequences whose last tokens the next step reads."""
        return self.sequences + self.drafts

    def position(self, seq: SequenceData) -> int:
        """Returns the position of the token that the next step writes."""
        return len(self.prompt) + len(seq.ids) + self.in_flight

    @property
    def needs_a_step(self) -> bool:
        """False once the steps in flight reach the limit."""
        return self.length + self.in_flight < self.limit

    @property
    def waits_for_its_token(self) -> bool:
        """Whether the host must see a step's token before it can plan the next step."""
        request, processors = self.request, [seq.logits_processor for seq in self.sequences]
        return bool(
            self.width > 1
            or (request.first_token is not None and not self.length)
            or request.params.rules.repetition_penalty != 1
            or (request.biases and request.biases.counts_tokens)
            or any(each is not None and each.bars_tokens for each in processors)
        )

    @property
    def kv_length_needed(self) -> int:
        """The length of KV cache that the next step needs."""
        if self.width == 1:
            return self.position(self.sequences[0]) + len(self.drafts) + self.needs_a_step
        return max(
            self._used_kv_slots.bit_length(), self._used_kv_slots.bit_count() + len(self.sequences)
        )

    def last_token(self, seq: SequenceData) -> int:
        """Returns the token that the next step reads. Id 0 comes before all others."""
        if seq.ids:
            return seq.ids[-1]
        return int(self.prompt[-1]) if len(self.prompt) else self.request.start_token or 0

    def draw(self, seq: SequenceData) -> float:
        """Returns the uniform draw for the token after a sequence."""
        if (place := len(seq.ids) + self.in_flight) >= len(self._draws):
            random = np.random.default_rng([self.request.params.seed, *self.request.draw_key])
            self._draws = random.random(4 * place + 64, np.float32)
        return float(self._draws[place])

    def allocate_kv_slots(self) -> list[int]:
        """Gives each beam the first KV slot that no beam needs any more, and returns those."""
        taken = []
        for beam, seq in enumerate(self.sequences):
            bit = ~self._used_kv_slots & (self._used_kv_slots + 1)
            self._used_kv_slots |= bit
            self.sequences[beam] = seq._replace(kv_slots=seq.kv_slots | bit)
            taken.append(bit.bit_length() - 1)
        return taken

    def advance(self, candidates: Sequence[Candidate], tops: Sequence[TopLogProbs]) -> None:
        """Appends a step's tokens. `tops` has the likeliest tokens after each of the step's rows.

        With beams, the candidates are the best continuations, best first. Without beams, there is
        one candidate for each row, and draft tokens are accepted for as long as they match.
        """
        drafts, self.drafts = self.drafts, []
        if not self.length and (first := self.request.first_token) is not None:
            later = candidates[1:] if self.width == 1 else ()
            candidates, tops = [(0, first, 0.0, 0.0), *later], [_certain(first), *tops[1:]]
        try:
            if self.width > 1 or len(candidates) == 1:
                self._add_a_token(candidates, tops)
                return
            for (row, token, *scores), draft_token in zip(
                candidates, [*(seq.ids[-1] for seq in drafts), None], strict=False
            ):
                self._add_a_token([(0, token, scores[0], scores[1])], tops[row : row + 1])
                if not self.sequences or token != draft_token:
                    break
        except Exception as error:  # A logits processor is the caller's code.
            self.fail(error)

    def _add_a_token(self, candidates: Sequence[Candidate], tops: Sequence[TopLogProbs]) -> None:
        self._extend(candidates, tops)
        if self.width > 1:
            self._finished.sort(key=lambda pair: -pair[0])
            del self._finished[self.width :]
            self._used_kv_slots = 0
            for seq in self.sequences:
                self._used_kv_slots |= seq.kv_slots
        if self._is_settled():
            self.sequences = []
        elif self.length >= self.limit:
            self._cut_short()
        if not self.sequences and not self._finished:
            raise dead_end(self.length - 1)
        self._end_if_forced()

    def _end_if_forced(self) -> None:
        """Writes the end token where it is forced. It is certain there, and so needs no step."""
        if self._forces_end and self.sequences and self.length == self.limit - 1:
            beams = range(len(self.sequences))
            self._add_a_token(
                [(n, EOS_ID, 0.0, 0.0) for n in beams], [_certain(EOS_ID)] * len(beams)
            )

    def _extend(self, candidates: Sequence[Candidate], tops: Sequence[TopLogProbs]) -> None:
        self.length += 1
        wanted, live, ranking = self.request.log_probs, list[SequenceData](), self._ranking
        is_last = self.length >= self.limit
        for rank, (beam, token, gain, log_prob) in enumerate(candidates):
            if self.width > 1 and not (beam < len(self.sequences) and gain > NO_HYPOTHESIS):
                continue
            ids, score, logits_processor, _, kv_slots, token_log_probs = self.sequences[beam]
            score += gain
            finish: FinishReason | None = "end" if token in self.end_ids else None
            if logits_processor is not None and not finish:
                logits_processor = logits_processor.after(token)
                finish = "stop" if logits_processor.is_finished else None
            if is_last and (self._forces_end or (ranking.as_transformers and not finish)):
                finish = "length"
            if rank >= ranking.may_finish if finish else len(live) == self.width:
                continue
            if wanted is not None:
                token_log_probs = (
                    *token_log_probs,
                    (log_prob, tops[beam].first(wanted) if wanted else TopLogProbs()),
                )
            seq = SequenceData(
                (*ids, token), score, logits_processor, beam, kv_slots, token_log_probs
            )
            if finish:
                penalty = ranking.penalty(self.length)
                self._finished.append((score / penalty, self._output(seq, finish)))
            else:
                live.append(seq)
        self.sequences = live

    def _is_settled(self) -> bool:
        ranking = self._ranking
        if not self.sequences or len(self._finished) < ranking.needed:
            return False
        last_needed, _ = self._finished[ranking.needed - 1]
        return bool(
            ranking.is_settled(last_needed, self.sequences[0].score, self.length, self.limit)
        )

    def _cut_short(self) -> None:
        """Ranks the live sequences after all the finished ones."""
        self._finished += [(-np.inf, self._output(seq, "length")) for seq in self.sequences]
        self.sequences = []

    def refuse(self, row: int, error: Exception) -> None:
        """Takes an error at one of `rows`. At a draft token, it only drops drafts from there."""
        if row < len(self.sequences):
            self.fail(error)
        else:
            del self.drafts[row - len(self.sequences) :]

    def fail(self, error: Exception) -> None:
        self._error, self.sequences, self.drafts = error, [], []

    def request_output(self) -> RequestOutput:
        if self._error is not None:
            return RequestOutput(self.request_id, [], True, self._error)
        if self.sequences:
            return RequestOutput(self.request_id, [self._output(self.sequences[0], None)], False)
        best = self._finished[: self._ranking.n_best]
        return RequestOutput(self.request_id, [output for _, output in best], True)

    def _output(self, seq: SequenceData, finish: FinishReason | None) -> Output:
        if self.request.log_probs is None:
            return Output(list(seq.ids), seq.score if self.width > 1 else None, finish=finish)
        log_probs, top = (
            [each for each, _ in seq.token_log_probs],
            [each for _, each in seq.token_log_probs],
        )
        return Output(list(seq.ids), seq.score, log_probs, top, finish)
