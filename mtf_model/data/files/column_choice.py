"""Chooses the columns that hold the inputs and the targets.

A few well-known layouts, such as SQuAD's and Alpaca's, make their inputs from several columns.
"""

import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from mtf_model.data.files.columns import (
    CONTEXT_COLUMNS,
    HEADER_WORDS,
    Role,
    normalized,
    role_of,
    states_its_role,
)
from mtf_model.data.files.language_columns import column_of_language
from mtf_model.data.files.read_options import ReadOptions
from mtf_model.data.files.sides import Side
from mtf_model.data.files.table import Column, Table
from mtf_model.data.files.templates import Template
from mtf_model.errors import UsageError
from mtf_model.io.messages import quoted

# The wording that T5 was trained on for SQuAD.
_QUESTION = Template.parse("question: {question} context: {context}")
_ANSWERS = ("answers.text", "answers", "answer")
# Alpaca's name comes first, and then Dolly's.
_RESPONSES = ("output", "response")


class ColumnChoice(NamedTuple):
    """The columns or templates that make a table's inputs, if it has any, and its targets."""

    inputs: Side | None
    targets: Side

    @property
    def sides(self) -> list[Side]:
        return [self.inputs, self.targets] if self.inputs else [self.targets]


def choose(table: Table, options: ReadOptions) -> ColumnChoice:
    """Follows the settings, then the columns' names, then their contents, and then their order."""
    template, target = options.templates
    inputs = Side.of_template(table, template, "template") if template else None
    targets = Side.of_template(table, target, "target_template") if target else None
    named = [table.column(name) for name in options.columns or ()]
    by_language = [column_of_language(table, code) for code in options.languages]
    if options.lacks_targets:
        column = next(iter(named), by_language[0])
        inputs = inputs or (Side((column,)) if column else known_inputs(table))
        return ColumnChoice(inputs or Side((inputs_column(table),)), Side(()))
    if not (named or inputs or targets) and all(by_language) and len(set(by_language)) == 2:
        named = list(filter(None, by_language))
    if not inputs and not named and (known := known_inputs(table)):
        uses_its_columns = targets and not set(targets.columns).isdisjoint(known.columns)
        inputs = known if not uses_its_columns and (targets or _known_targets(table)) else None
    if not inputs and not targets:
        *before, last = (Side((column,)) for column in named or default_columns(table))
        return ColumnChoice(before[0] if before else None, last)

    if len(named) == 1:
        # One column is for the side that has no template, or else it is the targets alone.
        is_inputs = not inputs and targets and named[0] not in targets.columns
        given = [named[0], None] if is_inputs else [None, named[0]]
    else:
        given = [*named] or [None, None]
    for side, column, setting in zip((inputs, targets), given, ("", "target_"), strict=True):
        if side and column and column not in side.columns:
            raise UsageError(
                f"columns={options.columns} names {column.name!r}, which {setting}template does "
                "not use. Leave that column out, or put it in the template."
            )
    if not inputs and targets:
        found = given[0] if named else _left_for_inputs(table, targets)
        return ColumnChoice(found and Side((found,)), targets)
    assert inputs
    return ColumnChoice(inputs, targets or Side((given[1] or _left_for_targets(table, inputs),)))


def choose_like(
    table: Table, options: ReadOptions, earlier: Table, chosen: ColumnChoice
) -> ColumnChoice:
    """Chooses the columns that `chosen` has in an earlier file, wherever they are in this one."""
    wanted = [column for side in chosen.sides for column in side.columns]
    if table.has_names and earlier.has_names:
        found = [table.find(column.name) if column.name else None for column in wanted]
    elif not table.has_names and len(table.names) == len(earlier.names):
        # Of the parts of a file that was split, only the first has the header.
        found = [column._replace(name=str(column.place + 1)) for column in wanted]
    else:
        return choose(table, options)
    is_whole = len(chosen.sides) == 2 or len(table.columns) == len(earlier.columns)
    if all(found) and is_whole:
        rest = filter(None, found)
        sides = [
            Side(tuple(itertools.islice(rest, len(s.columns))), s.template) for s in chosen.sides
        ]
        return ColumnChoice(sides[0] if chosen.inputs else None, sides[-1])

    own = choose(table, options)
    if own.inputs and chosen.inputs and not options.columns:
        crossed = zip(own.sides, chosen.sides[::-1], strict=True)
        if any(_names(ours) & _names(theirs) for ours, theirs in crossed):
            raise UsageError(
                f"{table.name} has the columns {quoted(table.names)}, and {earlier.name} has "
                f"{quoted(earlier.names)}, so one column would be both inputs and targets. Give "
                "the files' columns the same names."
            )
        if Role.INPUTS not in map(role_of, _names(own.inputs)):
            table.notices.add(
                f"{table.name} lacks the columns of {earlier.name}, {quoted(earlier.names)}. "
                f"Check that its inputs are in {own.inputs}."
            )
    return own


def default_columns(table: Table) -> list[Column]:
    """Returns the inputs' column, if there is one, and the targets'."""
    columns = [c for c in table.columns if table.has_names or any(table.sample(c))] or table.columns
    names = [normalized(column.name) for column in columns]
    if "inputs" in names and "targets" in names:
        return [table.column("inputs"), table.column("targets")]
    holders = {column.place for column in table.nested}
    if len(columns) in (1, 2) and holders.isdisjoint(column.place for column in columns):
        return columns if len(columns) == 1 else _in_order(table, *columns)
    inputs, targets = (_with_role(table, role) for role in (Role.INPUTS, Role.TARGETS))
    if len(inputs) == len(targets) == 1:
        return inputs + targets
    if "targets" in names and not inputs:
        return [table.column("targets")]
    raise _ask(table, "and their names do not say which are the inputs and the targets")


def inputs_column(table: Table) -> Column:
    """Returns the column to predict from, in a table that need not have targets."""
    if found := table.find("inputs"):
        return found
    if len(named := _with_role(table, Role.INPUTS)) == 1:
        return named[0]
    others = [column for column in table.columns if not _is_id(table, column)]
    if len(others) == 1 and not table.nested:
        return others[0]
    if len(table.columns) <= 2 and not table.nested:
        return default_columns(table)[0]
    raise _ask(table, "and their names do not say which holds the inputs", "a")


def _in_order(table: Table, first: Column, second: Column) -> list[Column]:
    """Returns the two columns of a table as inputs and targets."""
    for column, other in ((first, second), (second, first)):
        if _is_id(table, column) or (column is first and _counts_sentences(table, column, other)):
            raise _ask(table, f"of which {column.name!r} seems only to number the rows")
    roles = (role_of(first.name), role_of(second.name))
    is_stated = (states_its_role(first.name), states_its_role(second.name))
    # A title is as often what a body is written from.
    is_open = normalized(first.name) == "title" and normalized(second.name) not in HEADER_WORDS
    if (
        (roles == (Role.TARGETS, Role.INPUTS) and not is_open)
        or (roles[0] is Role.TARGETS and is_stated == (True, False))
        or (roles[1] is Role.INPUTS and is_stated == (False, True) and roles[0] is not Role.INPUTS)
    ):
        return [second, first]
    if roles[0] is Role.INPUTS or roles[1] is Role.TARGETS:
        return [first, second]
    is_reversed = _labels_sentences(table, first, second)
    if is_reversed or roles[0] is Role.TARGETS:
        inputs, targets = (second, first) if is_reversed else (first, second)
        table.notices.add(
            f"{table.name}: {Side((inputs,))} is taken as the inputs, and {Side((targets,))} as "
            f"the targets. Give --columns {inputs.place + 1},{targets.place + 1} to confirm it, or "
            f"--columns {targets.place + 1},{inputs.place + 1} for the other way round."
        )
    return [second, first] if is_reversed else [first, second]


def _left_for_targets(table: Table, inputs: Side) -> Column:
    left = _left_by(table, inputs)
    if (known := _known_targets(table)) and known in left:
        return known
    named = [column for column in left if normalized(column.name) == "targets"]
    found = named or [column for column in left if role_of(column.name) is Role.TARGETS] or left
    if len(found) != 1:
        raise _ask(table, "and the template does not leave just one for the targets", "b")
    return found[0]


def _left_for_inputs(table: Table, targets: Side) -> Column | None:
    left = _left_by(table, targets)
    found = [column for column in left if role_of(column.name) is Role.INPUTS]
    if len(found) > 1:
        raise _ask(table, "and target_template leaves several that could be the inputs", "a")
    return next(iter(found or (left if len(table.columns) == 2 else [])), None)


def _left_by(table: Table, side: Side) -> list[Column]:
    columns = map(table.column, table.all_names())
    return [c for c in columns if c not in side.columns and not _is_id(table, c)]


def _with_role(table: Table, role: Role) -> list[Column]:
    holders = {column.place for column in table.nested}
    return [c for c in table.columns if role_of(c.name) is role and c.place not in holders]


def _texts(table: Table, column: Column) -> list[str]:
    return [str(value).strip() for value in table.sample(column)]


def _is_id(table: Table, column: Column) -> bool:
    if role_of(column.name) is not Role.ID:
        return False
    values = _texts(table, column)
    return len(set(values)) == len(values)


def _counts_sentences(table: Table, column: Column, other: Column) -> bool:
    """Whether a column of no known role counts up by one, beside a column of sentences."""
    values = _texts(table, column)
    are_numbers = all(value.isdecimal() and len(value) < 19 for value in values)
    if role_of(column.name) or len(values) < 3 or not are_numbers:
        return False
    counts_up = all(int(b) - int(a) == 1 for a, b in itertools.pairwise(values))
    return counts_up and _words_in(_texts(table, other)) >= 3


def _labels_sentences(table: Table, column: Column, other: Column) -> bool:
    """Whether a column holds a few short labels, and the other all different sentences."""
    labels, texts = _texts(table, column), _texts(table, other)
    repeats = len(labels) >= 4 and len(set(labels)) <= len(labels) / 2 < len(set(texts))
    is_named = role_of(column.name) is Role.TARGETS and normalized(column.name) != "title"
    return (repeats or is_named) and _words_in(labels) <= 2 and _words_in(texts) >= 3


def _words_in(texts: Sequence[str]) -> float:
    return sum(len(text.split()) for text in texts) / len(texts)


def _names(side: Side) -> set[str]:
    return {normalized(column.name) for column in side.columns}


def _ask(table: Table, reason: str, example: str = "a,b") -> UsageError:
    rows = table.records(table.first)[:1] if table.first and not table.has_names else []
    start = f" Its first row is {quoted(list(rows[0].values()))}." if rows else ""
    return UsageError(
        f"{table.name} has the columns {quoted(table.all_names())}, {reason}.{start} Say which to "
        f"use with --columns {example} (in Python, columns={example!r})."
    )


def known_inputs(table: Table) -> Side | None:
    """Returns the inputs of a table with SQuAD's, Alpaca's or Dolly's columns, and else None."""
    if not table.has_names or table.find("inputs"):
        return None
    if table.has_all(_QUESTION.names):
        return Side.of_template(table, _QUESTION, "template")
    instruction, context = table.find("instruction"), _first_of(table, CONTEXT_COLUMNS)
    return Side((instruction, context)) if instruction and context else None


def _known_targets(table: Table) -> Column | None:
    """Returns the targets' column of a table that `known_inputs` knows, if it has one."""
    if not (inputs := known_inputs(table)):
        return None
    return _first_of(table, _ANSWERS if inputs.template else _RESPONSES)


def _first_of(table: Table, names: Iterable[str]) -> Column | None:
    return next(filter(None, map(table.find, names)), None)
