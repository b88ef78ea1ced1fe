"""Pairs of languages, texts that carry one, and the language that a code or a name stands for."""

import difflib
import functools
import re
from collections.abc import Collection
from typing import Any, NamedTuple, Self

from mtf_model import limits
from mtf_model.errors import UsageError
from mtf_model.io.messages import quoted

SETTINGS = ("source_language", "target_language")
_MAX_SUGGESTED = 5


class LanguagePair(NamedTuple):
    """The languages of the inputs and of the targets, as the user wrote them.

    In a setting, either may be the name of a column between braces.
    """

    source: str | None = None
    target: str | None = None

    @classmethod
    def checked(cls, source: Any, target: Any) -> Self:
        pairs = zip(SETTINGS, (source, target), strict=True)
        return cls(*(None if code is None else check_language(name, code) for name, code in pairs))


NO_LANGUAGES = LanguagePair()


class SourceText(str):
    """An input, with the languages that the `Tokenizer` is to mark it and its target with."""

    languages = NO_LANGUAGES


def in_languages(text: Any, languages: LanguagePair) -> Any:
    """Returns a text as a `SourceText`, unless there is no language."""
    if languages == NO_LANGUAGES:
        return text
    if not isinstance(text, str | bytes):
        raise UsageError(
            "source_language and target_language apply to texts, and an input is messages or "
            "token ids. Give a text."
        )
    marked = SourceText(text.decode(errors="replace") if isinstance(text, bytes) else text)
    marked.languages = languages
    return marked


def languages_of(text: Any) -> LanguagePair:
    return text.languages if isinstance(text, SourceText) else NO_LANGUAGES


def check_language(name: str, value: Any) -> str:
    if not isinstance(value, str) or not value.strip():
        raise UsageError(
            f"{name}={quoted(value)} must be a language's code, such as 'de' or 'deu_Latn', or a "
            "column between braces, such as '{language}'."
        )
    limits.TOKEN.check_total(f"The length of {name}", len(value))
    return value.strip()


def column_in(code: str | None) -> str | None:
    """Returns the column that a setting such as "{language}" names, if it names one."""
    return code[1:-1].strip() if code and code[0] + code[-1] == "{}" else None


@functools.lru_cache(1024)
def iso_code(code: str) -> str | None:
    """Returns "de" for "de", "deu", "deu_Latn", "de-DE" or "German", or None for no language."""
    names, aliases = _cldr()
    by_name = (iso for iso, name in names.items() if name.casefold() == code.casefold())
    first = re.split("[_-]", code)[0].lower()
    first = aliases.get(first, first).partition("_")[0]
    return first if first in names else next(by_name, None)


def english_name(code: str) -> str | None:
    return _cldr()[0].get(iso_code(code) or "")


def all_codes() -> list[str]:
    return [code for code in _cldr()[0] if len(code) == 2]


@functools.cache
def _cldr() -> tuple[dict[str, str], dict[str, str]]:
    """Returns Unicode's English name for each language, and its usual code for each other code."""
    import babel.core

    names = {code: name for code, name in babel.Locale("en").languages.items() if "_" not in code}
    return names, dict(babel.core.get_global("language_aliases"))


def name_for(code: str, names: Collection[str]) -> str | None:
    """Returns the name that is a code itself, or else the only one that stands for its language."""
    spelt = [name for name in names if name.casefold() == code.casefold()]
    same = [name for name in names if iso_code(code) and iso_code(name) == iso_code(code)]
    return spelt[0] if spelt else same[0] if len(same) == 1 else None


def among(setting: str, code: str, known: Collection[str], advice: str = "") -> str:
    """Returns a model's own code for a language, or refuses it with the nearest of those.

    A bare code or a name, such as "de" or "German", will do if the model has just one of its kind.
    """
    if code in known:
        return code
    language = iso_code(code)
    same = [each for each in known if language and iso_code(each) == language]
    if len(same) == 1 and not re.search("[_-]", code):
        return same[0]
    alike = difflib.get_close_matches(code, known, _MAX_SUGGESTED, cutoff=0.3)
    nearest = list(dict.fromkeys([*same, *alike] or known))[:_MAX_SUGGESTED]
    raise UsageError(
        f"{setting}={quoted(code)} is not one of the model's languages. The nearest are "
        f"{', '.join(nearest)}.{advice}"
    )
