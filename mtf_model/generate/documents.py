"""Cuts a document into sentences for a model that reads one at a time, and joins their outputs."""

import dataclasses
import itertools
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import sentencex

from mtf_model import limits
from mtf_model.data.files.templates import Template
from mtf_model.tokenizers.language_codes import in_languages, languages_of

# What T5, Marian and MADLAD-400 are told before each sentence.
_TASK_PREFIX = re.compile(r"translate \w+ to \w+: |>>[\w-]+<< ?|<2[\w-]+> ?")
# An indent, and the marks of lists, quotations and headings.
_LINE_START = re.compile(r"\s*(?:(?:[-*+•>]+|#+|\d{1,2}[.)])\s+)*")
# A line this long that stops in the middle of a sentence has been wrapped to fit a page.
_WRAPPED_LINE = 50
_ENDS_A_SENTENCE = re.compile(r"[.!?:。！？][\"'”’»)]*\s*$")  # noqa: RUF001
# sentencex keeps a quotation whole, however many sentences it has.
_WITHOUT_QUOTES = str.maketrans(dict.fromkeys('"“”„«»「」', " "))
_OPENING_APOSTROPHE = re.compile(r"(?<!\S)['‘](?=\w)")  # noqa: RUF001
# Its English lacks the first as an abbreviation, and takes the words of the second for some.
_TITLE, _WORD = re.compile(r"\b(Ms|Mx)\."), re.compile(r"\b(?:me|us|no)(?=\. +[A-Z])")
_CLOSING_MARKS = re.compile(r"[\"'’“”«»」]+(?=\s|$)|[”」]+")  # noqa: RUF001

_Span = tuple[int, int]


@dataclasses.dataclass(frozen=True)
class Document:
    """A prompt, as the prompts that the model is given for it.

    Attributes:
        sentences: Each with any template applied. A prompt that is not split is its only sentence.
        gaps: What is copied before each sentence's output, and after the last. It is empty for a
            prompt that is not split.
    """

    sentences: Sequence[Any]
    gaps: Sequence[str] = ()

    def joined(self, outputs: Sequence[str]) -> str:
        """Returns the text for the outputs of the first few sentences, or of all of them."""
        if len(self.gaps) <= 1:  # A text with no sentence in it is one gap.
            return (self.gaps or outputs)[0]
        pieces = [self.gaps[0], outputs[0].strip()]
        for gap, output in zip(self.gaps[1:], outputs[1:], strict=False):
            if gap in ("", " "):
                gap = "" if _needs_no_space_after(pieces[-1]) else " "
            pieces += [gap, output.strip()]
        return "".join(pieces) + (self.gaps[-1] if len(outputs) == len(self.sentences) else "")


class SentenceSplitter:
    """Splits prompts that may have been made with one of some templates.

    Each sentence gets the whole template. Of a template's columns, the longest is the document.
    """

    def __init__(self, templates: Iterable[str] = ()) -> None:
        parsed = (Template.parse(text).texts for text in templates)
        self._templates = sorted(parsed, key=lambda texts: -len("".join(texts)))

    def split(self, prompt: str, language: str = "en") -> Document:
        """`language` is an ISO 639-1 code, and decides which abbreviations are known."""
        start, end = self._text_within(prompt)
        text = prompt[start:end]
        spans = list(sentence_spans(text, language))
        limits.SENTENCES.check_total("An input", len(spans))
        if spans == [(0, len(text))]:
            return Document([prompt])
        edges = [0, *itertools.chain(*spans), len(text)]
        gaps = [text[a:b] for a, b in zip(edges[::2], edges[1::2], strict=True)]
        if spans and not gaps[-1].strip(" "):  # Spaces after the last sentence are no layout.
            gaps[-1] = ""
        sentences = [" ".join(map(str.strip, text[a:b].splitlines())) for a, b in spans]
        prompts = [prompt[:start] + sentence + prompt[end:] for sentence in sentences or [""]]
        return Document(
            [in_languages(type(prompt)(p), languages_of(prompt)) for p in prompts], gaps
        )

    def _text_within(self, prompt: str) -> _Span:
        found = (_columns_in(prompt, texts) for texts in self._templates)
        columns = next(filter(None, found), [(0, len(prompt))])
        start, end = max(columns, key=lambda span: span[1] - span[0])
        prefix = _TASK_PREFIX.match(prompt, start, end)
        return prefix.end() if prefix else start, end


def _columns_in(prompt: str, texts: Sequence[str]) -> list[_Span]:
    """Returns where the columns are in a prompt, if it has a template's fixed texts."""
    first, *inner, last = texts
    start, end = len(first), len(prompt) - len(last)
    if start > end or not prompt.startswith(first) or not prompt.endswith(last):
        return []
    columns = []
    for text in inner:
        if (place := prompt.find(text, start, end)) < 0:
            return []
        columns.append((start, place))
        start = place + len(text)
    return [*columns, (start, end)]


def sentence_spans(text: str, language: str = "en") -> Iterator[_Span]:
    """Yields where each sentence starts and ends. A stretch with no letter or digit is none."""
    for start, end in _paragraphs(text):
        marks = _LINE_START.match(text, start, end)
        start = marks.end() if marks else start
        paragraph = text[start:end]
        unwrapped = re.sub(r"\s", " ", paragraph)
        for first, last in itertools.pairwise([0, *_ends_in(unwrapped, language)]):
            if any(map(str.isalnum, sentence := paragraph[first:last])):
                yield start + last - len(sentence.lstrip()), start + first + len(sentence.rstrip())


def _paragraphs(text: str) -> Iterator[_Span]:
    """Yields each line, or each run of lines that were wrapped within a sentence."""
    start = end = 0
    for line, following in itertools.pairwise([*text.splitlines(keepends=True), ""]):
        end += len(line)
        is_unfinished = len(line.strip()) >= _WRAPPED_LINE and not _ENDS_A_SENTENCE.search(line)
        if not (is_unfinished and following.lstrip()[:1].islower()):
            yield start, end
            start = end


def _ends_in(paragraph: str, language: str) -> list[int]:
    """Returns the place after each sentence, and after any quotation mark that closes it."""
    bare, ends = _OPENING_APOSTROPHE.sub(" ", paragraph.translate(_WITHOUT_QUOTES)), []
    if language == "en":
        bare = _WORD.sub("it", _TITLE.sub("Mr.", bare))
    for found in sentencex.get_sentence_boundaries(language, bare)[:-1]:
        end = found["start_index"] + len(found["text"].rstrip())
        closing = _CLOSING_MARKS.match(paragraph, end)
        end = closing.end() if closing else end
        # As in: "Why?" she asked.
        if not bare[found["end_index"] : found["end_index"] + 1].islower() or not closing:
            ends.append(end)
    return [*ends, len(paragraph)]


def _needs_no_space_after(text: str) -> bool:
    """Chinese and Japanese end a sentence with a full-width mark, which has its own space."""
    return not text or (unicodedata.east_asian_width(text[-1]) in "WF" and not text[-1].isalnum())
