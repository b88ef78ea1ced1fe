"""Turns a step's logits into each search's candidates, as the searches' requests ask."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from mtf_model.backends.xla.choosing import BARRED, SEEN
from mtf_model.generate.engine.programs import Programs
from mtf_model.generate.engine.requests import Constraint
from mtf_model.generate.engine.search import Candidate, Path, Search, Top, dead_end
from mtf_model.generate.sampling_params import MAX_LOG_PROBS
from mtf_model.tokenizers.vocabularies import EOS_ID


class Choice:
    """One step's choice of tokens, for the searches in some slots.

    Making it asks the constraints. `make` touches only arrays, and so may run in another thread.
    """

    def __init__(
        self,
        programs: Programs,
        searches: Mapping[int, Search],
        rows: tuple[int, int],
        has_beams: bool,
    ) -> None:
        """`rows` is the number of slots, and of rows in each."""
        self._programs, self._chooser = programs, programs.resident.chooser
        self._rows, self._has_beams = rows, has_beams
        self._scores = np.full(rows, -np.inf)
        self._marks: np.ndarray | None = None
        self._penalties = np.ones(rows, np.float32)
        self._renormalized = np.zeros((*rows, 1), bool)
        self._sampled: dict[tuple[int, int], tuple[float, float, int, float]] = {}
        self._most_log_probs, self._is_all_sampled = -1, True
        for slot, search in searches.items():
            request, decoding = search.request, search.request.decoding
            if has_beams:
                self._scores[slot, : len(search.paths)] = [path.score for path in search.paths]
                self._renormalized[slot] = decoding.rules.renormalizes
            if request.log_probs is not None:
                self._most_log_probs = max(self._most_log_probs, request.log_probs)
            if decoding.temperature:
                options = (decoding.temperature, decoding.top_k or 0, decoding.top_p)
                for row, path in enumerate(search.rows):
                    self._sampled[slot, row] = (search.draw(path), *options)
            else:
                self._is_all_sampled = False
            if request.constraint is not None or decoding.rules.repetition_penalty != 1:
                self._mark_all(slot, search)

    def _mark_all(self, slot: int, search: Search) -> None:
        self._penalties[slot] = search.request.decoding.rules.repetition_penalty
        for row, path in enumerate(search.rows):
            try:
                self._mark(slot, row, search, path)
            except Exception as error:  # A constraint is the caller's code.
                search.refuse(row, error)
                return

    def _mark(self, slot: int, row: int, search: Search, path: Path) -> None:
        allowed = None if path.constraint is None else self._allowed(path.constraint)
        is_penalized = self._penalties[slot, row] != 1
        if allowed is None and not is_penalized:
            return
        if self._marks is None:
            self._marks = np.zeros((*self._rows, self._programs.vocab), np.int8)
        marks = self._marks[slot, row]
        if is_penalized:
            marks[self._seen(search, path)] = SEEN
        if allowed is not None:
            if not self._has_beams and not allowed.any():
                raise dead_end(len(path.ids))
            np.maximum(marks, (~allowed).view(np.int8) * np.int8(BARRED), out=marks)

    def _allowed(self, constraint: Constraint) -> np.ndarray | None:
        if (given := constraint.allowed()) is None:
            return None
        allowed = np.zeros(self._programs.vocab, bool)
        allowed[: len(given)] = given
        allowed[list(self._programs.end_ids)] = allowed[EOS_ID]
        return allowed

    def _seen(self, search: Search, path: Path) -> np.ndarray:
        return np.concatenate([self._programs.start_ids, search.prompt, path.ids]).astype(np.intp)

    def make(self, logits: Any, own_normalizers: Any) -> None:
        chooser, has_beams, notes = self._chooser, self._has_beams, self._most_log_probs >= 0
        zeros = np.zeros(self._rows, np.float32)
        whole = logits if own_normalizers is None else own_normalizers  # One value is its own sum.
        normalizers = (chooser.normalizers(whole) if has_beams or notes else zeros)[..., None]
        edited, shifts = logits, normalizers
        if self._marks is not None:
            # As in transformers, beam search edits log-probabilities, and the others edit logits.
            before, shifts = normalizers[..., 0] if has_beams else zeros, zeros[..., None]
            edited = chooser.edited(logits, before, self._marks, self._penalties)
        if self._renormalized.any():
            shifts = np.where(self._renormalized, chooser.normalizers(edited)[..., None], shifts)
        slots, count = self._rows
        if has_beams:
            count *= 1 + len(self._programs.end_ids)
            values, ids = chooser.likeliest(edited, count)
        else:
            ids = self._one_each(edited)
        with np.errstate(invalid="ignore"):  # An empty slot's logits mean nothing.
            log_probs = chooser.picked(logits, ids) - normalizers if notes else np.zeros(ids.shape)
            if self._most_log_probs > 0:
                top_values, self._top_ids = chooser.likeliest(logits, MAX_LOG_PROBS)
                self._top_log_probs = top_values - normalizers
            gains, order = log_probs, np.broadcast_to(np.arange(count), (slots, count))
            if has_beams:
                gains = values - shifts
                scores = (self._scores[..., None] + gains).reshape(slots, -1)
                order = np.argsort(-scores, 1, kind="stable")[:, :count]
        rows, places = np.divmod(order, ids.shape[-1])
        chosen = (each[np.arange(slots)[:, None], rows, places] for each in (ids, gains, log_probs))
        self._candidates = [column.tolist() for column in (rows, *chosen)]

    def _one_each(self, logits: Any) -> np.ndarray:
        """Returns each row's sample, or its likeliest token, as [slots, rows, 1]."""
        if not self._sampled:
            return self._chooser.likeliest(logits, 1)[1]
        places = tuple(np.transpose(list(self._sampled)))
        options = np.tile([0.0, 1.0, 0.0, 1.0], (*self._rows, 1))
        options[places] = list(self._sampled.values())
        draws, temperatures, top_k, top_p = np.moveaxis(options, -1, 0).astype(np.float32)
        samples = self._chooser.sampled(logits, draws, temperatures, top_k.astype(np.int32), top_p)
        if self._is_all_sampled:
            return samples[..., None]
        ids = self._chooser.likeliest(logits, 1)[1].copy()
        ids[places] = samples[places][:, None]
        return ids

    def candidates(self, slot: int) -> list[Candidate]:
        return list(zip(*(column[slot] for column in self._candidates), strict=True))

    def tops(self, slot: int) -> Sequence[Top]:
        """Returns the likeliest tokens after each row. A search must have asked for some."""
        pairs = zip(self._top_ids[slot].tolist(), self._top_log_probs[slot].tolist(), strict=True)
        return [list(zip(ids, log_probs, strict=True)) for ids, log_probs in pairs]
