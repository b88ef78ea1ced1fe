"""Reads a TMX translation memory as a table with a column for each language."""

import itertools
from collections.abc import Iterator
from typing import Any
from xml.etree.ElementTree import Element, ParseError

from mtf_model.data.files.columns import normalized
from mtf_model.data.files.headers import Expected
from mtf_model.data.files.table import BATCH_ROWS, Grid, Notices, Table, in_batches
from mtf_model.errors import UsageError
from mtf_model.io.text import TextFile

_LANGUAGE = "{http://www.w3.org/XML/1998/namespace}lang"
# These elements hold the formatting codes of the document that was translated, and not its text.
_CODES = ("bpt", "ept", "it", "ph", "ut")


def read_tmx(file: TextFile, expected: Expected) -> Table:
    """The source language is the first column. A unit that lacks a wanted language is skipped."""
    units = _units(file)
    sample = list(itertools.islice(units, BATCH_ROWS))
    languages = list(dict.fromkeys(itertools.chain.from_iterable(sample)))
    asked = set(map(normalized, expected.names or next(iter(expected.likely), ())))
    wanted = [language for language in languages if normalized(language) in asked]
    wanted = languages if len(languages) == 2 and not wanted else wanted
    notices = Notices()

    def rows() -> Iterator[tuple[int, list[Any]]]:
        for number, unit in enumerate(itertools.chain(sample, units), 1):
            if lacking := [language for language in wanted if language not in unit]:
                told = f"{file.path}: skipped unit {number}, which has no text in {lacking[0]}."
                notices.add(told, "units that lack a language")
            else:
                yield number, [unit.get(language) for language in languages]

    form, batches = f"TMX in {file.encoding}", in_batches(rows())
    return Grid(file.path, form, languages, batches, notices, "unit", ["encoding"])


def _units(file: TextFile) -> Iterator[dict[str, str]]:
    """Yields each translation unit's texts by language, the source language first."""
    from defusedxml import DefusedXmlException, ElementTree

    source, body = "", None
    with file.open() as stream:
        try:
            for event, element in ElementTree.iterparse(stream, ("start", "end")):
                kind = (event, _name_of(element))
                if kind == ("start", "header"):
                    source = element.get("srclang", "").lower()
                elif kind == ("start", "body"):
                    body = element
                elif kind == ("end", "tu"):
                    texts = {
                        variant.get(_LANGUAGE, variant.get("lang", "")).lower(): _text_of(segment)
                        for variant in element.iterfind("{*}tuv")
                        for segment in variant.iterfind("{*}seg")
                    }
                    yield dict(sorted(texts.items(), key=lambda item: item[0] != source))
                    if body is not None:
                        body.clear()  # The parser would otherwise keep every unit.
        except (ParseError, DefusedXmlException) as error:
            raise UsageError(
                f"{file.path} cannot be read as TMX: {error}. Mend it, or export it again."
            ) from None


def _name_of(element: Element) -> str:
    return element.tag.rpartition("}")[2]


def _text_of(segment: Element) -> str:
    for code in [element for element in segment.iter() if _name_of(element) in _CODES]:
        code.text = None
        del code[:]
    return "".join(segment.itertext())
