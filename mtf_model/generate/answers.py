"""Gathers the outputs of the engine's requests into answers: a choice by MBR, or a document."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

from mtf_model.generate.documents import Document
from mtf_model.generate.mbr import Utility, best_sample
from mtf_model.generate.outputs import Output, RequestOutput
from mtf_model.generate.request import Request


class Answer:
    """One answer to a prompt, while the engine works on it.

    Attributes:
        requests: For each of the document's sentences in turn, a request for each of MBR's samples.
            Most answers have just one.
    """

    def __init__(
        self,
        requests: Sequence[Request],
        document: Document,
        text_of: Callable[[Output], str],
        utility: Utility | None = None,
    ) -> None:
        self.requests, self._document = requests, document
        self._text_of, self._utility = text_of, utility
        self._samples = len(requests) // len(document.sentences)
        self._finished: dict[int, list[Output]] = {}
        # For each of the first sentences, its outputs with their texts, best first.
        self._chosen: list[list[tuple[Output, str]]] = []

    def add(self, number: int, update: RequestOutput) -> RequestOutput | None:
        """Takes an update of one of `requests`, and returns the answer so far if that has grown.

        A document grows by whole sentences, in order. An error is passed on as it is.
        """
        if update.error or (len(self.requests) == 1 and not self._document.gaps):
            return update
        if update.is_final:
            self._finished[number] = update.outputs
        before = len(self._chosen)
        while samples := self._samples_of_the_next_sentence():
            texts = [[(output, self._text_of(output)) for output in each] for each in samples]
            self._chosen.append(texts[best_sample([each[0][1] for each in texts], self._utility)])
        is_final = len(self._chosen) == len(self._document.sentences)
        if len(self._chosen) == before or not (is_final or self.requests[0].streams):
            return None
        ranks = range(max(map(len, self._chosen)))
        return RequestOutput(update.request_id, list(map(self._joined, ranks)), is_final)

    def _samples_of_the_next_sentence(self) -> list[list[Output]]:
        first = len(self._chosen) * self._samples
        numbers = range(first, first + self._samples)
        is_ready = all(number in self._finished for number in numbers)
        return [self._finished.pop(number) for number in numbers] if is_ready else []

    def _joined(self, rank: int) -> Output:
        """Returns the document that is made of each sentence's beam of one rank."""
        chosen = (each[min(rank, len(each) - 1)] for each in self._chosen)
        outputs, texts = zip(*chosen, strict=True)

        def together(field: str) -> list[Any] | None:
            parts = [getattr(output, field) for output in outputs]
            return None if parts[0] is None else [*itertools.chain(*parts)]

        is_cut = any(output.finish == "length" for output in outputs)
        return Output(
            ids=together("ids") or [],
            score=None if outputs[0].score is None else sum(output.score for output in outputs),
            log_probs=together("log_probs"),
            top=together("top"),
            finish="length" if is_cut else outputs[-1].finish,
            text=self._document.joined(texts),
        )
