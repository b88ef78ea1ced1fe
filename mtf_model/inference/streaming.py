"""An output's text in pieces, as its tokens come."""

from collections.abc import Iterator, Sequence

import numpy as np

from mtf_model.assembly.loaded_model import LoadedModel
from mtf_model.compat.quiet import quiet_loggers
from mtf_model.inference import engine
from mtf_model.inference.recipe import Recipe


class Pieces:
    """Takes an output as it grows, and gives the text that is new and can no longer change.

    With `cut_at`, the text ends before the first of those texts that follows the prefix.
    """

    def __init__(self, recipe: Recipe, cut_at: Sequence[str] = ()) -> None:
        self._steering, self._cut_at = recipe.steering, cut_at
        self._given = 0

    def add(self, output: engine.Output, is_final: bool) -> str:
        # A choice is given back as the user wrote it, which its first tokens need not spell.
        if "choices" in self._steering.controls and not is_final:
            return ""
        text = self._steering.text(output.ids)
        start = max(self._given, len(self._steering.prefix_text))
        found = [place for stop in self._cut_at if (place := text.find(stop, start)) >= 0]
        if found:
            text = text[: min(found)]
        elif not is_final:
            text = text.rstrip("\ufffd")  # The last character may lack some of its bytes.
            text = text[: self._start_of_a_possible_stop(text, start)]
        piece, self._given = text[self._given :], max(self._given, len(text))
        return str(piece)

    def _start_of_a_possible_stop(self, text: str, start: int) -> int:
        places = range(start, len(text))
        begun = (n for n in places if any(stop.startswith(text[n:]) for stop in self._cut_at))
        return next(begun, len(text))


def stream(model: LoadedModel, prompt: np.ndarray, place: int, recipe: Recipe) -> Iterator[str]:
    """Yields one output's pieces. It has an engine to itself, which works only as they are read."""
    decoder, pieces = engine.engine_for(model, draft=recipe.draft), Pieces(recipe)
    (request,) = recipe.requests(prompt, place)
    decoder.submit(request)
    while not decoder.is_idle:
        with quiet_loggers():
            updates = decoder.step()
        for update in updates:
            if update.error:
                raise update.error
            if piece := pieces.add(update.outputs[0], update.is_final):
                yield piece
