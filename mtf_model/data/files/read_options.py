"""The options that say how to read a user's data: columns, templates and format."""

import codecs
import dataclasses
from typing import Any

from mtf_model.data.files.columns import Columns, parse_columns
from mtf_model.data.files.templates import Template
from mtf_model.errors import UsageError, check_flag
from mtf_model.tokenizers.language_codes import LanguagePair, check_language

_DELIMITER_NAMES = {"tab": "\t", "\\t": "\t", "comma": ",", "semicolon": ";", "space": " "}


@dataclasses.dataclass(frozen=True)
class ReadOptions:
    """Settings for `read_examples`, checked as they are given. What is None is found from the data.

    Attributes:
        columns: The names or numbers of the inputs' and targets' columns, or the targets' alone.
        template: Makes the inputs from columns, as in "question: {qText}". It may also name one
            that a model has saved. False or "" turns off the model's templates.
        target_template: The same for the targets.
        header: Whether a table's first row holds the columns' names.
        delimiter: The character between a table's fields.
        encoding: The name of a text file's encoding.
        source_language: The code of the inputs' language, or a column of codes, as in "{from}".
        target_language: The same for the targets.
        is_verbatim: Whether the user gave `template=False`, which turns off a chat template too.
            An empty `template` says only that no template of columns applies.
        keeps_rows: Whether each example is a `PromptRow`, as a reward needs.
        lacks_targets: Whether the rows are only prompts, whose targets are then empty.
    """

    columns: Columns | None = None
    template: str | None = None
    target_template: str | None = None
    header: bool | None = None
    delimiter: str | None = None
    encoding: str | None = None
    source_language: str | None = None
    target_language: str | None = None
    is_verbatim: bool | None = None
    keeps_rows: bool | None = None
    lacks_targets: bool | None = None

    def __post_init__(self) -> None:
        if self.template is False:  # type: ignore[comparison-overlap]
            object.__setattr__(self, "is_verbatim", True)
        for name, value in self.given().items():
            object.__setattr__(self, name, _CHECKS[name](name, value))

    @property
    def templates(self) -> tuple[Template | None, Template | None]:
        """The template and the target template, parsed."""
        return (
            Template.parse(self.template) if self.template else None,
            Template.parse(self.target_template, "target_template")
            if self.target_template
            else None,
        )

    @property
    def languages(self) -> LanguagePair:
        return LanguagePair(self.source_language, self.target_language)

    @classmethod
    def of_prompts(cls, template: Any, source_language: Any, target_language: Any) -> "ReadOptions":
        """Returns the options of a call that takes its inputs from Python, and has no targets."""
        return cls(
            template=template, source_language=source_language, target_language=target_language
        )

    def with_languages(self, languages: LanguagePair) -> "ReadOptions":
        source, target = languages
        return dataclasses.replace(self, source_language=source, target_language=target)

    def given(self) -> dict[str, Any]:
        """Returns the settings that are not None, as keywords for `ReadOptions`."""
        return {name: value for name, value in vars(self).items() if value is not None}


_DERIVED = ("is_verbatim", "keeps_rows", "lacks_targets")
# The options that a user gives.
NAMES = tuple(field.name for field in dataclasses.fields(ReadOptions) if field.name not in _DERIVED)


def _template(name: str, value: Any) -> str:
    if value is not False and not isinstance(value, str):
        raise UsageError(f"{name}={value!r} must be text, such as 'question: {{text}}', or False.")
    if value and ("{" in value or "}" in value):  # Any other text may name a saved template.
        Template.parse(value, name)
    return value or ""


def _delimiter(name: str, value: Any) -> str:
    character = _DELIMITER_NAMES.get(value, value) if isinstance(value, str) else ""
    if len(character) != 1 or character in '"\r\n':
        raise UsageError(
            f"{name}={value!r} must be one character, and not a quote or a line break. Use one "
            "such as ';', or the word tab."
        )
    return character


def _encoding(name: str, value: Any) -> str:
    try:
        "".encode(value)
    except (LookupError, TypeError, ValueError):
        raise UsageError(
            f"{name}={value!r} is not a text encoding that Python knows. Use a name such as utf-8, "
            "utf-16, cp1252 or shift_jis."
        ) from None
    return codecs.lookup(value).name


_CHECKS: dict[str, Any] = {
    "columns": lambda _, value: parse_columns(value),
    "template": _template,
    "target_template": _template,
    "source_language": check_language,
    "target_language": check_language,
    "header": check_flag,
    **dict.fromkeys(_DERIVED, check_flag),
    "delimiter": _delimiter,
    "encoding": _encoding,
}
