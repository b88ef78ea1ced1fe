"""Finds the languages of a table's rows: in the settings, in columns, or in the model's history."""

import dataclasses
import functools
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

from mtf_model.data.files.sides import Side
from mtf_model.data.files.table import Batch, Column, Table
from mtf_model.errors import UsageError
from mtf_model.io.messages import quoted
from mtf_model.tokenizers.language_codes import (
    NO_LANGUAGES,
    SETTINGS,
    LanguagePair,
    column_in,
    in_languages,
    name_for,
)


def with_defaults(given: LanguagePair, saved: Iterable[LanguagePair]) -> LanguagePair:
    """Fills in a pair from those of the sources that a model was trained on, where they agree."""
    pairs = list(dict.fromkeys(saved))
    fitting = [p for p in pairs if all(a in (None, b) for a, b in zip(given, p, strict=True))]
    codes = []
    for side, (setting, code) in enumerate(zip(SETTINGS, given, strict=True)):
        others = list(dict.fromkeys(pair[side] for pair in fitting or pairs))
        if code is None and len(others) > 1 and None not in others:
            raise UsageError(
                f"The model was trained with several values of {setting}: {quoted(others)}. Choose "
                f"one, as in --{setting} {others[0]} (in Python, {setting}=)."
            )
        codes.append(code or (others[0] if len(others) == 1 else None))
    return LanguagePair(*codes)


def set_aside(table: Table, languages: LanguagePair) -> None:
    """Keeps the columns that hold languages' codes from being taken for inputs or targets."""
    found = (table.find(name) for name in map(column_in, languages) if name)
    table.set_aside(list(filter(None, found)))


def column_of_language(table: Table, code: str | None) -> Column | None:
    """Returns the column that is named for a language, as those of a TMX file are."""
    if not code or column_in(code) or not table.has_names:
        return None
    columns = {c.name.rpartition(".")[2]: c for c in (*table.columns, *table.nested)}
    return columns.get(name_for(code, columns) or "")


@dataclasses.dataclass(frozen=True)
class RowLanguages:
    """The source and the target language of each row, as a code for all rows or as a column."""

    sides: tuple[str | Side | None, ...]

    @classmethod
    def of(cls, table: Table | None, languages: LanguagePair) -> "RowLanguages":
        """With no table, the inputs are bare texts."""

        def side(setting: str, code: str | None) -> str | Side | None:
            if (name := column_in(code)) is None:
                return code
            if table and (column := table.find(name)):
                return Side((column,))
            raise UsageError(
                f"{setting}={quoted(code)} takes each row's language from a column, which "
                f"{table.name if table else 'a text alone'} lacks. Give that column, or a code, as "
                f"in --{setting} de (in Python, {setting}='de')."
            )

        return cls(tuple(map(side, SETTINGS, languages)))

    def marked(self, texts: Sequence[Any], table: Table, batch: Batch) -> Sequence[Any]:
        """Returns a batch's inputs, each with its languages. None stays None."""
        if self.sides == NO_LANGUAGES:
            return texts
        codes = (
            side.texts(table, batch) if isinstance(side, Side) else itertools.repeat(side)
            for side in self.sides
        )
        marked = []
        for index, (text, *pair) in enumerate(zip(texts, *codes, strict=False)):
            try:
                marked.append(text if text is None else in_languages(text, _checked(*pair)))
            except UsageError as error:
                raise UsageError(f"{table.where(batch, index)}: {error}") from None
        return marked


_checked = functools.lru_cache(2**16)(LanguagePair.checked)
