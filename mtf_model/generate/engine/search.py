"""One request's progress, on the host: its one sequence, or its beams.

The beam search is the one that models/decoding/beam.py describes, and its `Ranking` steers both.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mtf_model.generate.engine.requests import (
    Constraint,
    Finish,
    Output,
    Request,
    RequestError,
    Update,
)
from mtf_model.io.messages import counted
from mtf_model.models.decoding.beam import NO_HYPOTHESIS
from mtf_model.tokenizers.vocabularies import EOS_ID

Top = list[tuple[int, float]]
# A row of a step, a token after it, what that adds to the score, and its own log-probability.
Candidate = tuple[int, int, float, float]


class Path(NamedTuple):
    """A sequence so far.

    Attributes:
        parent: The beam that it continues, among those of the last step.
        cells: In beam search, a bit for each cell of the KV cache that it attends to.
        notes: Each token's log-probability and its likeliest rivals, if they are wanted.
    """

    ids: tuple[int, ...]
    score: float
    constraint: Constraint | None
    parent: int = 0
    cells: int = 0
    notes: tuple[tuple[float, Top], ...] = ()


def dead_end(length: int) -> RequestError:
    return RequestError(
        f"No token is allowed after {counted(length, 'token')} of output. Loosen the controls."
    )


class Search:
    """A request that has been submitted.

    Attributes:
        prompt: The tokens that the decoder reads before its own.
        limit: The most tokens that it may write.
        paths: The sequences that go on, best first. None does once the search is over.
        ahead: A draft's guesses, each one token longer than the last, for the next step to check.
    """

    def __init__(
        self, ticket: int, request: Request, prompt: np.ndarray, limit: int, end_ids: Sequence[int]
    ) -> None:
        self.ticket, self.request, self.prompt, self.limit = ticket, request, prompt, limit
        self._ranking, self._forces_end = (
            request.decoding.ranking,
            request.decoding.rules.forces_end,
        )
        self.width, self.length = self._ranking.beam_size, 0
        self.paths = [Path((), 0.0, request.constraint, cells=(1 << len(prompt)) - 1)]
        self.ahead: list[Path] = []
        self.end_ids = end_ids
        self._finished: list[tuple[float, Output]] = []
        self._error: Exception | None = None
        self._draws = np.zeros(0, np.float32)
        self._used = self.paths[0].cells

    def begin(self) -> None:
        """Ends a search that needs no step."""
        try:
            constraint = self.request.constraint
            if constraint is not None and constraint.is_finished:
                self._finished, self.paths = [(0.0, self._output(self.paths[0], "stop"))], []
            elif self.limit <= 0:
                self._cut_short()
            else:
                self._end_if_forced()
        except Exception as error:  # A constraint is the caller's code.
            self.fail(error)

    @property
    def rows(self) -> list[Path]:
        """The sequences whose last tokens the next step reads."""
        return self.paths + self.ahead

    def position(self, path: Path) -> int:
        return len(self.prompt) + len(path.ids)

    @property
    def cells_needed(self) -> int:
        """The size of KV cache that the next step needs."""
        if self.width == 1:
            return self.position(self.rows[-1]) + 1
        return max(self._used.bit_length(), self._used.bit_count() + len(self.paths))

    def last_token(self, path: Path) -> int:
        """Returns the token that the next step reads. Id 0 comes before all others."""
        return path.ids[-1] if path.ids else int(self.prompt[-1]) if len(self.prompt) else 0

    def draw(self, path: Path) -> float:
        """Returns the uniform draw for the token after a sequence."""
        if (place := len(path.ids)) >= len(self._draws):
            random = np.random.default_rng([self.request.decoding.seed, *self.request.draw_key])
            self._draws = random.random(4 * place + 64, np.float32)
        return float(self._draws[place])

    def take_cells(self) -> list[int]:
        """Gives each beam the first cell that no beam needs any more, and returns those."""
        taken = []
        for beam, path in enumerate(self.paths):
            bit = ~self._used & (self._used + 1)
            self._used |= bit
            self.paths[beam] = path._replace(cells=path.cells | bit)
            taken.append(bit.bit_length() - 1)
        return taken

    def advance(self, candidates: Sequence[Candidate], tops: Sequence[Top]) -> None:
        """Takes a step's candidates, and the likeliest tokens after each of its rows.

        With beams, the candidates are the best, best first. Without, there is one for each row.
        """
        guesses, self.ahead = [path.ids[-1] for path in self.ahead], []
        try:
            if self.width > 1:
                self._add_a_token(candidates, tops)
                return
            for (row, token, *scores), guess in zip(candidates, [*guesses, None], strict=False):
                self._add_a_token([(0, token, scores[0], scores[1])], tops[row : row + 1])
                if not self.paths or token != guess:
                    break
        except Exception as error:  # A constraint is the caller's code.
            self.fail(error)

    def _add_a_token(self, candidates: Sequence[Candidate], tops: Sequence[Top]) -> None:
        self._extend(candidates, tops)
        if self.width > 1:
            self._finished.sort(key=lambda pair: -pair[0])
            del self._finished[self.width :]
            self._used = 0
            for path in self.paths:
                self._used |= path.cells
        if self._is_settled():
            self.paths = []
        elif self.length >= self.limit:
            self._cut_short()
        if not self.paths and not self._finished:
            raise dead_end(self.length - 1)
        self._end_if_forced()

    def _end_if_forced(self) -> None:
        """Writes the end token where it is forced. It is certain there, and so needs no step."""
        if self._forces_end and self.paths and self.length == self.limit - 1:
            beams = range(len(self.paths))
            self._add_a_token(
                [(n, EOS_ID, 0.0, 0.0) for n in beams], [[(EOS_ID, 0.0)]] * len(beams)
            )

    def _extend(self, candidates: Sequence[Candidate], tops: Sequence[Top]) -> None:
        self.length += 1
        wanted, live, ranking = self.request.log_probs, list[Path](), self._ranking
        is_last = self.length >= self.limit
        for rank, (beam, token, gain, log_prob) in enumerate(candidates):
            if self.width > 1 and not (beam < len(self.paths) and gain > NO_HYPOTHESIS):
                continue
            ids, score, constraint, _, cells, notes = self.paths[beam]
            score += gain
            finish: Finish | None = "end" if token in self.end_ids else None
            if constraint is not None and not finish:
                constraint = constraint.after(token)
                finish = "stop" if constraint.is_finished else None
            if is_last and (self._forces_end or (ranking.as_transformers and not finish)):
                finish = "length"
            if rank >= ranking.may_finish if finish else len(live) == self.width:
                continue
            if wanted is not None:
                notes = (*notes, (log_prob, tops[beam][:wanted] if wanted else []))
            path = Path((*ids, token), score, constraint, beam, cells, notes)
            if finish:
                penalty = ranking.penalty(self.length)
                self._finished.append((score / penalty, self._output(path, finish)))
            else:
                live.append(path)
        self.paths = live

    def _is_settled(self) -> bool:
        ranking = self._ranking
        if not self.paths or len(self._finished) < ranking.needed:
            return False
        last_needed, _ = self._finished[ranking.needed - 1]
        return bool(ranking.is_settled(last_needed, self.paths[0].score, self.length, self.limit))

    def _cut_short(self) -> None:
        """Ranks the live sequences after all the finished ones."""
        self._finished += [(-np.inf, self._output(path, "length")) for path in self.paths]
        self.paths = []

    def refuse(self, row: int, error: Exception) -> None:
        """Takes a failure at one of `rows`. One at a guess only ends the guesses there."""
        if row < len(self.paths):
            self.fail(error)
        else:
            del self.ahead[row - len(self.paths) :]

    def fail(self, error: Exception) -> None:
        self._error, self.paths, self.ahead = error, [], []

    def update(self) -> Update:
        if self._error is not None:
            return Update(self.ticket, [], True, self._error)
        if self.paths:
            return Update(self.ticket, [self._output(self.paths[0], None)], False)
        best = self._finished[: self._ranking.n_best]
        return Update(self.ticket, [output for _, output in best], True)

    def _output(self, path: Path, finish: Finish | None) -> Output:
        if self.request.log_probs is None:
            return Output(list(path.ids), path.score if self.width > 1 else None, finish=finish)
        log_probs, top = [each for each, _ in path.notes], [each for _, each in path.notes]
        return Output(list(path.ids), path.score, log_probs, top, finish)
