"""An output's text in pieces, as its tokens come."""

import functools
from collections.abc import Iterator

from mtf_model.compat.quiet import quiet_loggers
from mtf_model.generate import engine
from mtf_model.generate.recipe import Recipe
from mtf_model.loader.loaded_model import LoadedModel


class Pieces:
    """Takes an output as it grows, and gives the text that is new and can no longer change.

    `joins` is as for `Steering.text`. With `cuts_stops`, the text ends before the first stop text
    that follows the prefix.
    """

    def __init__(self, recipe: Recipe, joins: bool, cuts_stops: bool = False) -> None:
        self._steering = steering = recipe.steering
        self._text = functools.partial(steering.text, joins=joins)
        self._stops = steering.stops if cuts_stops else None
        self._prefix_length = len(self._text(steering.prefix)) if steering.prefix else 0
        self._given = 0

    def add(self, output: engine.Output, is_final: bool) -> str:
        # A choice is given back as the user wrote it, which its first tokens need not spell.
        if "choices" in self._steering.controls and not is_final:
            return ""
        stops = self._stops
        text = stops.marked_text(output.ids, self._text) if stops else self._text(output.ids)
        start, cut_at = max(self._given, self._prefix_length), stops.texts if stops else ()
        found = [place for stop in cut_at if (place := text.find(stop, start)) >= 0]
        if found:
            text = text[: min(found)]
        elif not is_final:
            text = text.rstrip("\ufffd")  # The last character may lack some of its bytes.
            places = range(start, len(text))
            begun = (n for n in places if any(stop.startswith(text[n:]) for stop in cut_at))
            text = text[: next(begun, len(text))]
        piece, self._given = text[self._given :], max(self._given, len(text))
        return stops.without_marks(piece) if stops else str(piece)


def stream(
    model: LoadedModel, request: engine.Request, recipe: Recipe, joins: bool
) -> Iterator[str]:
    """Yields one output's pieces. It has an engine to itself, which works only as they are read."""
    decoder, pieces = engine.engine_for(model, draft=recipe.draft), Pieces(recipe, joins)
    decoder.submit(request)
    while not decoder.is_idle:
        with quiet_loggers():
            updates = decoder.step()
        for update in updates:
            if update.error:
                raise update.error
            (output,) = update.outputs
            if piece := pieces.add(output, update.is_final):
                yield piece
            recipe.report_cuts(int(output.finish == "length"), 1)
