"""Picks the next tokens from a step's logits: greedily, by sampling, or as candidates for beams."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from mtf_model.backends.xla.sampling_kernels import BARRED, SEEN
from mtf_model.generate.beam_search import (
    Candidate,
    SequenceData,
    SequenceGroup,
    dead_end,
)
from mtf_model.generate.model_runner import CompiledModel
from mtf_model.generate.outputs import TopLogProbs
from mtf_model.generate.request import LogitsProcessor
from mtf_model.generate.sampling_params import MAX_LOG_PROBS
from mtf_model.models.program import Batch
from mtf_model.tokenizers.vocabularies import EOS_ID

# A row's draw, temperature, top-k, top-p and min-p.
_NOT_SAMPLED = (0.0, 1.0, 0, 1.0, 0.0)


class Sampler:
    """Picks one step's tokens for the sequence groups of a running batch.

    The constructor calls the logits processors. `sample` gives the devices their work, and `fetch`
    waits for its results. Those two touch only arrays, and so they may run in another thread.

    Attributes:
        groups: The sequence groups that take the step, by slot.
    """

    def __init__(
        self,
        compiled: CompiledModel,
        groups: Mapping[int, SequenceGroup],
        rows: tuple[int, int],
        has_beams: bool,
    ) -> None:
        """`rows` is the number of slots, and of rows in each."""
        self._compiled, self._kernels = compiled, compiled.executor.kernels
        self._rows, self._has_beams = rows, has_beams
        self._scores = np.full(rows, -np.inf)
        self.groups = groups
        self._marks: dict[tuple[int, ...], np.ndarray] = {}
        self._biases: dict[tuple[int, ...], np.ndarray] = {}
        self._penalties = np.ones(rows, np.float32)
        self._renormalized = np.zeros((*rows, 1), bool)
        self._sampled: dict[int, tuple[float, float, int, float, float]] = {}
        self._max_log_probs, self._is_all_sampled = -1, True
        for slot, group in groups.items():
            request, params = group.request, group.request.params
            if has_beams:
                self._scores[slot, : len(group.sequences)] = [seq.score for seq in group.sequences]
                self._renormalized[slot] = params.rules.renormalizes
            if request.log_probs is not None:
                self._max_log_probs = max(self._max_log_probs, request.log_probs)
            if params.temperature:
                options = (params.temperature, params.top_k or 0, params.top_p, params.min_p)
                for row, seq in enumerate(group.rows, slot * rows[1]):
                    self._sampled[row] = (group.draw(seq), *options)
            else:
                self._is_all_sampled = False
            if request.logits_processor is not None or params.rules.repetition_penalty != 1:
                self._mark_all(slot, group)
            if request.biases:
                for row, seq in enumerate(group.rows):
                    self._biases[slot, row] = np.zeros(compiled.vocab, np.float32)
                    request.biases.add_to(self._biases[slot, row], seq.ids)

    def _mark_all(self, slot: int, group: SequenceGroup) -> None:
        self._penalties[slot] = group.request.params.rules.repetition_penalty
        for row, seq in enumerate(group.rows):
            try:
                self._mark(slot, row, group, seq)
            except Exception as error:  # A logits processor is the caller's code.
                group.refuse(row, error)
                return

    def _mark(self, slot: int, row: int, group: SequenceGroup, seq: SequenceData) -> None:
        allowed = None if seq.logits_processor is None else self._allowed(seq.logits_processor)
        is_penalized = self._penalties[slot, row] != 1
        if allowed is None and not is_penalized:
            return
        marks = self._marks[slot, row] = np.zeros(self._compiled.vocab, np.int8)
        if is_penalized:
            marks[self._seen(group, seq)] = SEEN
        if allowed is not None:
            if not self._has_beams and not allowed.any():
                raise dead_end(len(seq.ids))
            np.maximum(marks, (~allowed).view(np.int8) * np.int8(BARRED), out=marks)

    def _allowed(self, logits_processor: LogitsProcessor) -> np.ndarray | None:
        if (given := logits_processor.allowed()) is None:
            return None
        allowed = np.zeros(self._compiled.vocab, bool)
        allowed[: len(given)] = given
        allowed[list(self._compiled.end_ids)] = allowed[EOS_ID]
        return allowed

    def _seen(self, group: SequenceGroup, seq: SequenceData) -> np.ndarray:
        ids = np.concatenate([self._compiled.start_ids, group.prompt, seq.ids])
        return ids.astype(np.intp)

    def sample(self, logits: Any, own_normalizers: Any) -> None:
        kernels, has_beams, found = self._kernels, self._has_beams, {}
        if has_beams or self._max_log_probs >= 0:
            # One value is its own sum.
            whole = logits if own_normalizers is None else own_normalizers
            found["normalizers"] = kernels.normalizers(whole)
        edited = logits
        if self._marks:
            # As in transformers, beam search edits log-probabilities, and the others edit logits.
            shifts = found["normalizers"] if has_beams else np.zeros(self._rows, np.float32)
            edited = kernels.edited(logits, shifts, self._marks, self._penalties)
        if self._biases:
            edited = kernels.biased(edited, self._biases)
        if self._renormalized.any():
            found["renormalizers"] = kernels.normalizers(edited)
        if has_beams:
            count = self._rows[1] * (1 + len(self._compiled.end_ids))
            found["values"], found["ids"] = kernels.likeliest(edited, count)
        else:
            found["ids"] = self._one_each(edited)
        if self._max_log_probs >= 0:
            found["picked"] = kernels.picked(logits, found["ids"])
        if self._max_log_probs > 0:
            found["top_values"], found["top_ids"] = kernels.likeliest(logits, MAX_LOG_PROBS)
        self._on_devices = found
        for array in found.values() if self._compiled.is_asynchronous else ():
            array.copy_to_host_async()

    def feeding(self, groups: Mapping[int, SequenceGroup], fed: Batch) -> Callable[[], Batch]:
        """Returns a function that gives the next step's inputs, with this one's tokens put in."""
        slots = {group: slot for slot, group in self.groups.items()}
        places = np.full(fed["tokens"].shape, -1, np.int32)
        for slot, group in groups.items():
            places[slot] = slots.get(group, -1)
        overlaid = self._kernels.overlaid
        return lambda: {**fed, "tokens": overlaid(fed["tokens"], self._on_devices["ids"], places)}

    def fetch(self) -> None:
        found = {name: np.asarray(array) for name, array in self._on_devices.items()}
        ids, (slots, count) = found["ids"], self._rows
        normalizers = found.get("normalizers", np.zeros(self._rows, np.float32))[..., None]
        with np.errstate(invalid="ignore"):  # An empty slot's logits mean nothing.
            log_probs = found["picked"] - normalizers if "picked" in found else np.zeros(ids.shape)
            if self._max_log_probs > 0:
                self._top_ids, self._top_log_probs = (
                    found["top_ids"],
                    found["top_values"] - normalizers,
                )
            gains, order = log_probs, np.broadcast_to(np.arange(count), (slots, count))
            if self._has_beams:
                shifts = np.zeros_like(normalizers) if self._marks else normalizers
                if self._renormalized.any():
                    shifts = np.where(self._renormalized, found["renormalizers"][..., None], shifts)
                gains = found["values"] - shifts
                scores = (self._scores[..., None] + gains).reshape(slots, -1)
                count *= 1 + len(self._compiled.end_ids)
                order = np.argsort(-scores, 1, kind="stable")[:, :count]
        rows, places = np.divmod(order, ids.shape[-1])
        chosen = (each[np.arange(slots)[:, None], rows, places] for each in (ids, gains, log_probs))
        columns = (column.ravel().tolist() for column in (rows, *chosen))
        self._candidates, self._count = list(zip(*columns, strict=True)), rows.shape[1]

    def _one_each(self, logits: Any) -> Any:
        """Returns each row's sample, or its likeliest token, as [slots, rows, 1]."""
        if not self._sampled:
            return self._kernels.likeliest(logits, 1)[1]
        every = range(math.prod(self._rows))
        options = np.array([self._sampled.get(row, _NOT_SAMPLED) for row in every], np.float32)
        draws, temperatures, top_k, top_p, min_p = options.T.reshape(-1, *self._rows).copy()
        top_k = top_k.astype(np.int32)
        is_used = np.reshape([row in self._sampled for row in every], self._rows)
        samples = self._kernels.sampled(logits, draws, temperatures, top_k, top_p, min_p, is_used)
        if self._is_all_sampled:
            return samples
        own = np.where(is_used, np.arange(is_used.size).reshape(self._rows), -1).astype(np.int32)
        return self._kernels.overlaid(
            self._kernels.likeliest(logits, 1)[1], samples, own[..., None]
        )

    def candidates(self, slot: int) -> list[Candidate]:
        """Returns a slot's candidates, once `fetch` has run."""
        return self._candidates[slot * self._count : (slot + 1) * self._count]

    def tops(self, slot: int) -> Sequence[TopLogProbs]:
        """Returns the likeliest tokens after each row. Some request must have asked for them."""
        return [*map(TopLogProbs.of, self._top_ids[slot], self._top_log_probs[slot])]
