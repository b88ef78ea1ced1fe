"""Examples from data files of any supported kind, and from data in memory."""

import functools
import itertools
import logging
import operator
from collections.abc import Generator, Iterator
from typing import Any

from mtf_model.data.files.column_choice import ColumnChoice, choose, choose_like
from mtf_model.data.files.columns import Example
from mtf_model.data.files.formats import (
    Files,
    PlainText,
    list_files,
    open_table,
    parts_of,
    paths_in,
)
from mtf_model.data.files.in_memory import is_in_memory, name_of, rereadable
from mtf_model.data.files.language_columns import RowLanguages
from mtf_model.data.files.read_options import ReadOptions
from mtf_model.data.files.table import Batch, Notice, Table, rows_or_errors
from mtf_model.errors import UsageError
from mtf_model.io.messages import counted, log, quoted

__all__ = [
    "Files",
    "describe",
    "is_in_memory",
    "list_files",
    "paths_in",
    "read_examples",
    "rereadable",
]

# Of more files than this, only the first gets a line that says how it was read.
_MAX_FILES_NAMED = 10
# The errors of rows that could not be read, by line. With None, the first of them is raised.
_Damaged = dict[int, UsageError] | None
_make_example = functools.partial(tuple.__new__, Example)  # `Example(...)` runs Python code.


def describe(source: Any) -> str:
    """Returns what to call a source in a message."""
    if is_in_memory(source):
        return name_of(source)
    return ", ".join(map(describe, source)) if isinstance(source, list | tuple) else str(source)


def read_examples(
    source: Any, options: ReadOptions, notices: list[Notice] | None = None, like: Any = None
) -> Generator[Example, None, None]:
    """Yields the examples in order. All of them have inputs, or none do.

    At the end of each file it logs how the file was read.

    Args:
        source: Files, or data in memory.
        options: The user's options.
        notices: A list that gets the lines in place of the log, as arguments for `log.log`.
        like: Another source, such as the training split, whose columns these are matched to.
    """
    return _read(source, options, notices, like, None)


def examples_or_errors(source: Any, options: ReadOptions) -> Iterator[Example | UsageError]:
    """As `read_examples`, but a row that cannot be read gives its error, and the rest go on."""
    return _read(source, options, None, None, {})


def _read(
    source: Any, options: ReadOptions, notices: list[Notice] | None, like: Any, damaged: _Damaged
) -> Generator[Any, None, None]:
    say = notices.append if notices is not None else lambda notice: log.log(*notice)
    first = None if like is None else _open(parts_of(like)[0], options, None)
    has_inputs, plain, parts = None, [], parts_of(source)
    unnamed_files = unnamed_rows = 0
    for number, part in enumerate(parts):
        table, choice = _open(part, options, first, damaged)
        first = first or (table, choice)
        if has_inputs not in (None, bool(choice.inputs)):
            raise UsageError(
                f"{table.name} {'lacks' if has_inputs else 'has'} inputs, unlike the files before "
                "it. Give files with the same columns."
            )
        has_inputs = bool(choice.inputs)
        is_named = len(parts) <= _MAX_FILES_NAMED or number == 0
        if any(options.languages) and not has_inputs:
            raise UsageError(
                f"source_language and target_language apply to pairs, and {table.name} has only "
                "targets. Give two columns, or two parallel files as INPUTS,TARGETS."
            )
        count = yield from _examples(table, choice, options, say, is_named, damaged)
        if not is_named:
            unnamed_files, unnamed_rows = unnamed_files + 1, unnamed_rows + count
        plain.append((table.name, count) if isinstance(table, PlainText) else None)
    if unnamed_files:
        rows = counted(unnamed_rows, "row")
        say((logging.INFO, f"Read {unnamed_files:,} more files, with {rows} in all."))
    if len(plain) == 2 and plain[0] and plain[1] and plain[0][1] == plain[1][1]:
        text = (
            f"{plain[0][0]} and {plain[1][0]} are read one after the other, as texts with no "
            f"inputs. To pair their lines, join them with a comma: {plain[0][0]},{plain[1][0]}."
        )
        say((logging.WARNING, text))


def summary(table: Table, rows: str, uses: str, first: str) -> list[Notice]:
    """Returns the line that says how a table was read, and then its notices."""
    is_plain = isinstance(table, PlainText) or not table.has_names
    columns = "" if is_plain else f" of {quoted(table.names)}"
    line = f"Read {table.name} as {table.form}: {rows}{columns}. {uses}, such as {first}."
    return [(logging.INFO, line), *table.notices]


def _open(
    part: Any,
    options: ReadOptions,
    first: tuple[Table, ColumnChoice] | None,
    damaged: _Damaged = None,
) -> tuple[Table, ColumnChoice]:
    likely = [first[0].names] if first and len(first[0].names) > 1 else []
    table = open_table(part, options, likely, None if damaged is None else damaged.__setitem__)
    if table.first is None:
        raise UsageError(f"{table.name} holds no examples. Give it at least one row.")
    return table, choose_like(table, options, *first) if first else choose(table, options)


def _examples(
    table: Table,
    choice: ColumnChoice,
    options: ReadOptions,
    say: Any,
    is_named: bool,
    damaged: _Damaged,
) -> Generator[Any, None, int]:
    count, empty, first, first_empty = 0, 0, None, ""
    languages = RowLanguages.of(table, options.languages)

    def convert(batch: Batch) -> list[Any]:
        nonlocal empty, first, first_empty
        inputs: Any = choice.inputs.texts(table, batch) if choice.inputs else ()
        inputs = languages.marked(inputs, table, batch)
        answers = choice.targets.answers(table, batch)
        pairs = zip(inputs or itertools.repeat(None), answers, strict=False)
        examples = list(map(_make_example, pairs))
        sides = [inputs, [] if options.lacks_targets else [*map(operator.itemgetter(0), answers)]]
        if not all(map(all, sides)):
            places = sorted({n for texts in sides for n, text in enumerate(texts) if not text})
            first_empty = first_empty or f"{table.unit} {batch.numbers[places[0]]}"
            empty += len(places)
        first = first or examples[0]
        return table.prompt_rows(batch, examples) if options.keeps_rows else examples

    try:
        for batch in table.batches:
            count += len(batch.numbers)
            yield from (
                convert(batch) if damaged is None else rows_or_errors(convert, batch, damaged)
            )
    except BrokenPipeError:  # Thrown in by a command whose reader has seen enough.
        _report(table, choice, f"the first {counted(count, 'row')}", first, say)
        raise
    if empty:
        table.notices.add(
            f"{table.name}: {counted(empty, 'example')} with empty inputs or targets kept, the "
            f"first at {first_empty}."
        )
    if is_named and first:
        _report(table, choice, counted(count, "row"), first, say)
    else:
        for notice in table.notices:
            say(notice)
    return count


def _report(table: Table, choice: ColumnChoice, rows: str, first: Any, say: Any) -> None:
    if not choice.targets.columns:
        uses, shown = f"Prompts are from {choice.inputs}", quoted(first.inputs)
    elif choice.inputs:
        uses = f"Inputs are from {choice.inputs} and targets from {choice.targets}"
        shown = f"{quoted(first.inputs)} -> {quoted(first.targets[0])}"
    else:
        is_as_it_is = isinstance(table, PlainText) and not choice.targets.template
        uses = f"Targets, with no inputs, are from {'each line' if is_as_it_is else choice.targets}"
        shown = quoted(first.targets[0])
    for notice in summary(table, rows, uses, shown):
        say(notice)
