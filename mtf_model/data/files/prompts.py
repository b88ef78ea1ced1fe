"""Reads the inputs that `predict` answers, from a table or from lines of text."""

import collections
import dataclasses
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from mtf_model.data.conversations import prompts_in
from mtf_model.data.files import delimited, formats
from mtf_model.data.files.column_choice import inputs_column, known_inputs
from mtf_model.data.files.examples import summary
from mtf_model.data.files.headers import find_header
from mtf_model.data.files.language_columns import RowLanguages, column_of_language, set_aside
from mtf_model.data.files.read_options import ReadOptions
from mtf_model.data.files.saved_templates import (
    Saved,
    Templates,
    delimiter_of_training,
    fit,
    options_for_inputs,
    pick,
    with_saved_languages,
)
from mtf_model.data.files.sides import Side
from mtf_model.data.files.table import Batch, Notices, Table, rows_or_errors
from mtf_model.data.files.templates import Template
from mtf_model.data.holdout import Holdout
from mtf_model.errors import UsageError
from mtf_model.io.messages import counted, log, quoted
from mtf_model.io.text import TextFile

# A whole line in quotes, or the start of one that goes on, with what a spreadsheet quotes for.
_QUOTED_LINE = re.compile(r'"(?=.*([,;]|"")|[^"]*$)([^"]|"")*+("\s*)?')
_LEFT_OUT = object()


class PromptFile:
    """A file of inputs, read in the way that `saved` says the training data was read."""

    def __init__(self, path: str, options: ReadOptions, saved: Saved) -> None:
        options = with_saved_languages(options, saved)
        self._options, self._damaged = options, dict[int, UsageError]()
        self._candidates = options_for_inputs(saved, options.template)
        self.table = _open(path, options, self._candidates, self._damaged.__setitem__)
        self.is_table = not isinstance(self.table, formats.PlainText)

    def rows(self, holdout: Holdout | None) -> Iterator[tuple[Any, Mapping[str, Any], int]]:
        """Yields each row's prompt, its columns and its number, and then logs how they were read.

        The prompt has any template applied. It is None for a blank row, and the `UsageError` of a
        row that cannot be read. With a `holdout`, only the rows that it holds out are yielded.
        """
        table = self.table
        if table.first is None:
            log.warning(f"{table.name} holds no inputs.")
            return
        chats = prompts_in(table, self._options)
        side = None if chats else inputs_side(table, pick(self._candidates, table), self._options)
        template, languages = (
            side and side.template,
            RowLanguages.of(table, self._options.languages),
        )
        if chats and holdout and holdout.share:
            raise UsageError(
                f"validation_share={holdout.share} cannot choose among the conversations of "
                f"{table.name} in predict. Leave it out, or use eval, which takes those rows."
            )

        def convert(batch: Batch) -> list[Any]:
            if not side:
                return list(languages.marked(chats(batch), table, batch)) if chats else []
            prompts = languages.marked(side.prompts(table, batch), table, batch)
            is_kept = holdout.held_in(table, batch, side) if holdout else [True] * len(prompts)
            return [p if kept else _LEFT_OUT for p, kept in zip(prompts, is_kept, strict=True)]

        total, kept, first, twice = 0, 0, None, False
        for batch in table.batches:
            prompts = rows_or_errors(convert, batch, self._damaged)
            texts = [prompt for prompt in prompts if isinstance(prompt, str)]
            first = first or next((p for p in prompts if p and not isinstance(p, UsageError)), None)
            twice = twice or bool(template and warn_if_applied_twice(template, texts))
            rows = zip(prompts, table.records(batch), batch.numbers, strict=True)
            yield from (row for row in rows if row[0] is not _LEFT_OUT)
            total, kept = total + len(prompts), kept + len(prompts) - prompts.count(_LEFT_OUT)
        uses = f"Inputs are from {side if self.is_table or template else 'each line'}"
        if not side:
            uses = "Inputs are the conversations, less any last answer"
        elif not template and not self._options.columns and len(table.columns) > 1:
            uses += " (--columns chooses another)"
        for notice in summary(table, counted(total, "row"), uses, quoted(str(first or ""))):
            log.log(*notice)
        if holdout and holdout.share:
            log.info(holdout.summary(kept, total, table.name))


def inputs_side(table: Table, chosen: Templates, options: ReadOptions) -> Side:
    """Returns how to make a table's inputs. Of two `columns`, as for training, it is the first."""
    column = next(iter([table.column(name) for name in options.columns or ()]), None)
    set_aside(table, options.languages)
    if not chosen.template:
        column = column or column_of_language(table, options.source_language)
        known = None if column else known_inputs(table)
        # A model that was trained on one column of such a table goes on getting only that one.
        if known and not chosen.column:
            return known
        # A column that was known by its number means nothing in a table of another shape.
        is_alike = not table.has_names and str(len(table.names)) == chosen.width
        if not column and chosen.column and (is_alike or not chosen.column.isdecimal()):
            column = table.find(chosen.column)
        return Side((column or inputs_column(table),))
    template = Template.parse(chosen.template)
    if column or chosen.template != options.template:
        template = fit(template, table, column)
    side = Side.of_template(table, template, "template")
    if column and column not in side.columns:
        raise UsageError(
            f"columns={options.columns} names {column.name!r}, which the template "
            f"{quoted(chosen.template)} does not use. Leave it out, or give --no_template."
        )
    return side


def warn_if_applied_twice(template: Template, texts: Sequence[str]) -> bool:
    """Warns, and returns True, if a template's opening words were in a text that filled it."""
    start = template.texts[0]
    is_wording = any(map(str.isalpha, start))
    if is_wording and (twice := [text for text in texts if text.startswith(start * 2)]):
        log.warning(
            f"The template {quoted(str(template))} was applied to {counted(len(twice), 'text')} "
            f"that had it already, which gave {quoted(twice[0])}. Leave those words out, or give "
            "--no_template (in Python, template=False)."
        )
        return True
    return False


def _open(
    path: str, options: ReadOptions, candidates: Saved, on_damage: Callable[[int, UsageError], None]
) -> Table:
    """Opens a file as a table if its name, its bytes or the settings say that it is one."""
    file, likely = formats.open_file(path), [candidate.names for candidate in candidates.values()]
    bare = dataclasses.replace(options, template=None)
    needs_several = all(len(names) > 1 for names in likely)
    suffix = formats.suffix_of(path)
    is_asked_for = needs_several or options.columns or options.delimiter or options.header
    is_table = is_asked_for or suffix in formats.TABLE_SUFFIXES or formats.is_binary(file)
    may_be_lines = suffix in formats.DELIMITED or not is_table
    if may_be_lines and not options.delimiter and not formats.is_binary(file):
        text = TextFile(file, options.encoding)
        if delimiter := delimiter_of_training(text, candidates):
            bare, is_table = dataclasses.replace(bare, delimiter=delimiter), True
        elif is_table and not is_asked_for and options.header is None:
            is_table = _is_more_than_lines(text, formats.DELIMITED[suffix], likely)
    if is_table:
        table = formats.open_table(file, bare, likely, on_damage)
        if not isinstance(table, formats.PlainText):
            return table
    text = TextFile(file, options.encoding)
    table = formats.read_plain_text(text, formats.expected_by(bare, likely), is_verbatim=True)
    if text.doubt:
        table.notices.add(text.doubt)
    return table


def _is_more_than_lines(file: TextFile, usual: str, likely: list[tuple[str, ...]]) -> bool:
    """Whether a .csv or .tsv file has a header, columns or quotes, as a list of inputs has not."""
    expected, lines = formats.expected_by(ReadOptions(), likely), delimited.first_lines(file)
    delimiter = delimited.find_delimiter(file, expected, usual, Notices())
    if (rows := delimited.first_rows(file, delimiter)) is None:
        return True  # Reading it as a table will say what is wrong, and where.
    if not rows:
        return False
    widths = collections.Counter(len(row) for _, row in rows if len(row) > 1)
    is_punctuation = delimited.is_punctuation(delimiter, "".join(lines))
    return (
        (2 * max(widths.values(), default=0) > len(rows) and not is_punctuation)
        or find_header(rows, expected, file.path, Notices())[0] > 0
        or any(map(_QUOTED_LINE.fullmatch, lines))
    )
