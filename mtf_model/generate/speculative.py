"""Speculative decoding: a small model proposes draft tokens, and one step verifies them all.

A draft token is accepted only if the large model picks that token itself, with the same random draw
and logits processor. So a draft model changes the time that decoding takes, and no output.
"""

import collections
import dataclasses
from collections.abc import Sequence

from mtf_model.errors import UsageError
from mtf_model.generate.beam_search import Candidate, SequenceData, SequenceGroup
from mtf_model.generate.model_runner import ModelRunner, compiled_model_of
from mtf_model.generate.outputs import TopLogProbs
from mtf_model.generate.request import Request, RequestError
from mtf_model.generate.scheduler import RunningBatch
from mtf_model.loader.loaded_model import LoadedModel

NUM_DRAFT_TOKENS = 4


def checked(model: LoadedModel, draft: LoadedModel) -> LoadedModel:
    """Returns the draft model with the model's lengths, or refuses the pair."""
    ours, theirs = model.spec, draft.spec
    if ours.network.continues_prompts != theirs.network.continues_prompts:
        raise UsageError(
            f"draft has model_type={theirs.network.model_type!r}, and the model has "
            f"{ours.network.model_type!r}. Give a draft of the same kind."
        )
    if not ours.vocabularies.same_tokens_as(theirs.vocabularies):
        raise UsageError("draft has another vocabulary than the model. Give one with the same.")
    if not (compiled_model_of(model).can_roll_back and compiled_model_of(draft).can_roll_back):
        raise UsageError(
            "draft cannot apply with token types, or with layers that may keep a state of their "
            "own, since a rejected draft token could not be taken back. Leave it out."
        )
    return dataclasses.replace(draft, spec=theirs.with_lengths(ours.plan.lengths))


def check_request(draft: LoadedModel, request: Request, positions: int) -> None:
    """Refuses a request that the draft model cannot follow. It may reach `positions` tokens."""
    if (beams := request.params.beam_size) > 1:
        raise UsageError(f"draft cannot apply with beam_size={beams}. Leave out one of them.")
    if positions > (most := compiled_model_of(draft).positions or positions):
        raise RequestError(
            f"draft has {most:,} positions, and this output may reach {positions:,}. Ask for "
            "fewer tokens, or leave it out."
        )


class Proposer:
    """Runs the draft model on the sequence groups of one of the model's running batches."""

    def __init__(self, draft: LoadedModel, max_slots: int) -> None:
        self._batch = RunningBatch(ModelRunner(draft, max_slots, width=2, has_beams=False))
        self._max_slots = max_slots
        self._draft_groups: dict[SequenceGroup, _DraftGroup] = {}

    def propose(self, groups: Sequence[SequenceGroup]) -> None:
        """Fills each group's `drafts`, and forgets the groups that are no longer running."""
        known = self._draft_groups
        self._draft_groups = {group: known.get(group) or _DraftGroup(group) for group in groups}
        for group, draft_group in known.items():
            if group not in self._draft_groups:
                draft_group.sequences = []
        waiting = collections.deque[SequenceGroup](
            copy for group, copy in self._draft_groups.items() if group not in known
        )
        for draft_group in self._draft_groups.values():
            draft_group.catch_up()
        for _ in range(NUM_DRAFT_TOKENS):
            self._batch.schedule(waiting, self._max_slots)
            self._batch.execute()
            self._batch.process_outputs()
            if not any(draft_group.is_drafting for draft_group in self._draft_groups.values()):
                break


class _DraftGroup(SequenceGroup):
    """The draft model's copy of a sequence group. It never finishes, and only stops drafting."""

    def __init__(self, group: SequenceGroup) -> None:
        request = dataclasses.replace(group.request, log_probs=None, streams=False)
        super().__init__(group.request_id, request, group.prompt, group.limit, group.end_ids)
        self._target, self.is_drafting = group, True

    def catch_up(self) -> None:
        self.sequences, self.is_drafting = self._target.sequences[:], True

    @property
    def rows(self) -> list[SequenceData]:
        """A step reads two tokens, since an accepted last draft token has not been read yet."""
        (seq,) = self.sequences
        return [SequenceData(seq.ids[:-1], 0.0, None), seq]

    def advance(self, candidates: Sequence[Candidate], tops: Sequence[TopLogProbs]) -> None:
        (seq,), token = self.sequences, candidates[-1][1]
        # The model need not read a token after which the sequence is over.
        self.is_drafting &= token not in self.end_ids and len(seq.ids) + 1 < self.limit
        logits_processor = seq.logits_processor
        if self.is_drafting and logits_processor is not None:
            try:
                logits_processor = logits_processor.after(token)
                self.is_drafting = not logits_processor.is_finished
            except Exception:  # If the token is accepted, the real group meets this error itself.
                self.is_drafting = False
        if self.is_drafting:
            self.sequences = [SequenceData((*seq.ids, token), 0.0, logits_processor)]
            self._target.drafts += self.sequences

    def refuse(self, row: int, error: Exception) -> None:
        self.is_drafting = False
