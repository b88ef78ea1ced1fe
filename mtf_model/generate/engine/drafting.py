"""Speculative decoding: a small model guesses the next tokens, and one step checks them all.

A guess is kept only if it is the token that the large model chooses, by the same draw and under the
same constraint. So the draft changes the time that decoding takes, and never its outputs.
"""

import collections
import dataclasses
from collections.abc import Sequence

from mtf_model.errors import UsageError
from mtf_model.generate.engine.lane import Lane
from mtf_model.generate.engine.programs import programs_of
from mtf_model.generate.engine.requests import Request, RequestError
from mtf_model.generate.engine.search import Candidate, Path, Search, Top
from mtf_model.generate.engine.slots import Slots
from mtf_model.generate.engine.support import why_no_engine
from mtf_model.loader.loaded_model import LoadedModel

GUESSES = 4


def checked(model: LoadedModel, draft: LoadedModel) -> LoadedModel:
    """Returns the draft with the model's lengths, or refuses the pair."""
    if reason := why_no_engine(draft):
        raise UsageError(f"draft cannot apply, since for that model {reason}. Leave it out.")
    ours, theirs = model.spec, draft.spec
    if ours.network.continues_prompts != theirs.network.continues_prompts:
        raise UsageError(
            f"draft has model_type={theirs.network.model_type!r}, and the model has "
            f"{ours.network.model_type!r}. Give a draft of the same kind."
        )
    if not ours.vocabularies.same_tokens_as(theirs.vocabularies):
        raise UsageError("draft has another vocabulary than the model. Give one with the same.")
    if not (programs_of(model).can_go_back and programs_of(draft).can_go_back):
        raise UsageError(
            "draft cannot apply with token types, or with layers that may keep a state of their "
            "own, since a wrong guess could not be taken back. Leave it out."
        )
    return dataclasses.replace(draft, spec=theirs.with_lengths(ours.plan.lengths))


def check_request(draft: LoadedModel, request: Request, positions: int) -> None:
    """Refuses a request that a draft cannot help, which may reach so many positions."""
    if (beams := request.decoding.beam_size) > 1:
        raise UsageError(f"draft cannot apply with beam_size={beams}. Leave out one of them.")
    if positions > (most := programs_of(draft).positions or positions):
        raise RequestError(
            f"draft has {most:,} positions, and this output may reach {positions:,}. Ask for "
            "fewer tokens, or leave it out."
        )


class Drafter:
    """A lane of the draft model, which follows the searches of one of the model's lanes."""

    def __init__(self, draft: LoadedModel, most: int) -> None:
        self._lane, self._most = Lane(Slots(draft, most, width=2, has_beams=False)), most
        self._shadows: dict[Search, _Shadow] = {}

    def propose(self, searches: Sequence[Search]) -> None:
        """Fills each search's `ahead`. Those that are no longer among the searches are dropped."""
        known = self._shadows
        self._shadows = {search: known.get(search) or _Shadow(search) for search in searches}
        for search, shadow in known.items():
            if search not in self._shadows:
                shadow.paths = []
        waiting = collections.deque[Search](s for k, s in self._shadows.items() if k not in known)
        for shadow in self._shadows.values():
            shadow.catch_up()
        for _ in range(GUESSES):
            self._lane.prepare(waiting, self._most)
            self._lane.run()
            self._lane.finish()
            if not any(shadow.is_guessing for shadow in self._shadows.values()):
                break


class _Shadow(Search):
    """The draft's copy of a search. It never ends by itself, and at most stops guessing."""

    def __init__(self, search: Search) -> None:
        request = dataclasses.replace(search.request, log_probs=None, streams=False)
        super().__init__(search.ticket, request, search.prompt, search.limit, search.end_ids)
        self._search, self.is_guessing = search, True

    def catch_up(self) -> None:
        self.paths, self.is_guessing = self._search.paths[:], True

    @property
    def rows(self) -> list[Path]:
        """If all guesses were right, the draft has not read the last. So it reads two tokens."""
        (path,) = self.paths
        return [Path(path.ids[:-1], 0.0, None), path]

    def advance(self, candidates: Sequence[Candidate], tops: Sequence[Top]) -> None:
        (path,), token = self.paths, candidates[-1][1]
        # The model need not read a token after which the sequence is over.
        self.is_guessing &= token not in self.end_ids and len(path.ids) + 1 < self.limit
        constraint = path.constraint
        if self.is_guessing and constraint is not None:
            try:
                constraint = constraint.after(token)
                self.is_guessing = not constraint.is_finished
            except Exception:  # The search will meet this itself, if the guess is right.
                self.is_guessing = False
        if self.is_guessing:
            self.paths = [Path((*path.ids, token), 0.0, constraint)]
            self._search.ahead += self.paths

    def refuse(self, row: int, error: Exception) -> None:
        self.is_guessing = False
