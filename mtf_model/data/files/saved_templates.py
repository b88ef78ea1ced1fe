"""Chooses among the templates that a model was trained with, and fits them to a table's columns."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

from mtf_model.data.files import delimited
from mtf_model.data.files.column_choice import choose, default_columns, inputs_column
from mtf_model.data.files.formats import (
    DELIMITED,
    TABLE_SUFFIXES,
    PlainText,
    is_binary,
    open_file,
    open_table,
    parts_of,
    suffix_of,
)
from mtf_model.data.files.headers import width_of
from mtf_model.data.files.language_columns import with_defaults
from mtf_model.data.files.read_options import ReadOptions
from mtf_model.data.files.table import Column, Table
from mtf_model.data.files.templates import Template
from mtf_model.errors import UsageError, suggestion
from mtf_model.io.messages import quoted
from mtf_model.io.text import TextFile
from mtf_model.tokenizers.language_codes import LanguagePair

_MIN_SHARE_ALIKE, _MANY_ROWS = 0.9, 5


class Templates(NamedTuple):
    """The templates and columns with which one training source was read.

    Attributes:
        column: With no `template`, the inputs' column, which tells the source from its mixture's.
        width: If the source was a delimited file with no header, its number of columns, as text.
        delimiter: The character at which such a file was split.
        columns: The user's `columns` as "a,b", or the two that were chosen in such a file.
        source_language: As in `ReadOptions`, and so is `target_language`.
    """

    template: str | None = None
    target_template: str | None = None
    column: str | None = None
    width: str | None = None
    delimiter: str | None = None
    columns: str | None = None
    source_language: str | None = None
    target_language: str | None = None

    @property
    def languages(self) -> LanguagePair:
        return LanguagePair(self.source_language, self.target_language)

    @property
    def names(self) -> tuple[str, ...]:
        """The columns that data of this source has."""
        parsed = (Template.parse(text) for text in self[:2] if text)
        names = [name for template in parsed for name in template.names]
        return tuple(dict.fromkeys([*names, self.column] if self.column else names))


Saved = Mapping[str, Templates]  # By the name of the task, or of each source in a mixture.


def templates_of(source: Any, options: ReadOptions) -> Templates:
    """Returns what to save for a source that is trained on."""
    table = _first_table(source, options)
    inputs = None if options.template else choose(table, options).inputs
    column = inputs.columns[0].name if inputs and len(inputs.columns) == 1 else None
    is_bare = table.delimiter and not table.has_names and len(table.names) > 1
    used = [table.column(name) for name in options.columns or ()]
    if options.lacks_targets:
        used = []
    elif is_bare and not used and not any(options.templates):
        used = default_columns(table)
    are_usable = all(each.name.strip() and "," not in each.name for each in used)
    return Templates(
        template=options.template or None,
        target_template=options.target_template or None,
        column=column,
        width=str(len(table.names)) if is_bare else None,
        delimiter=table.delimiter if is_bare else None,
        columns=",".join(each.name for each in used) if used and are_usable else None,
        source_language=options.source_language,
        target_language=options.target_language,
    )


def with_saved_languages(
    options: ReadOptions, saved: Saved, name: str | None = None
) -> ReadOptions:
    """Returns read options with the languages of training, unless templates are turned off.

    The options' template may name a source, and so may `name`.
    """
    if options.template == "":
        return options
    named = saved.get(options.template or "") or saved.get(name or "")
    pairs = (own.languages for own in ([named] if named else saved.values()))
    return options.with_languages(with_defaults(options.languages, pairs))


def delimiter_of_training(file: TextFile, saved: Saved) -> str | None:
    """Returns the delimiter of a training file with no header, if this file splits as that did."""
    for own in saved.values():
        if own.delimiter and len(own.delimiter) == 1:
            rows = delimited.first_rows(file, own.delimiter) or []
            alike = sum(str(width_of(row)) == own.width for _, row in rows)
            # A few sentences may each have one comma, and must not be cut there.
            is_prose = delimited.is_punctuation(own.delimiter, "".join(delimited.first_lines(file)))
            may_split = not is_prose or (suffix_of(file.path) in DELIMITED and alike >= _MANY_ROWS)
            if rows and may_split and alike >= _MIN_SHARE_ALIKE * len(rows):
                return own.delimiter
    return None


def with_saved_columns(source: Any, options: ReadOptions, saved: Saved) -> ReadOptions:
    """Returns read options that select the columns of training, if the data has those columns."""
    own = [each for each in saved.values() if each.columns]
    if not own or options.columns or (options.template, options.target_template) != (None, None):
        return options
    part, split = parts_of(source)[0], options
    if not isinstance(part, str):
        return options
    if not options.delimiter and suffix_of(part) not in set(TABLE_SUFFIXES) - set(DELIMITED):
        file = open_file(part)
        found = not is_binary(file) and delimiter_of_training(
            TextFile(file, options.encoding), saved
        )
        split = dataclasses.replace(options, delimiter=found or None)
    table = _first_table(source, split)
    width = None if table.has_names else str(len(table.names))
    alike = {
        names
        for each in own
        if each.width == width and table.has_all(names := tuple(str(each.columns).split(",")))
    }
    return dataclasses.replace(split, columns=alike.pop()) if len(alike) == 1 else options


def options_for(
    saved: Saved, options: ReadOptions, name: str | None = None
) -> dict[str, Templates]:
    """Returns the templates that may apply, with those of `options` in place of the saved ones.

    `options.template` may name a source, and so may `name`, which is that of the data's own task.
    """
    given, target = options.template, options.target_template
    if given and saved and "{" not in given:
        if given not in saved:
            raise UsageError(
                f"template={quoted(given)} has no column between braces, and the model has no "
                f"template of that name.{suggestion(given, saved)} It has {_listed(saved)}."
            )
        name, given = given, None
    if not saved or given == "":
        # Without its templates, the data of a model's only source still has the same columns.
        own = next(iter(saved.values())) if len(saved) == 1 else Templates()
        return {"": own._replace(template=given or None, target_template=target or None)}
    return {
        key: own._replace(
            template=given or own.template,
            target_template=own.target_template if target is None else target or None,
            column=own.column if given is None else None,
        )
        for key, own in saved.items()
        if key == name or name not in saved
    }


def options_for_inputs(saved: Saved, template: str | None) -> dict[str, Templates]:
    """As `options_for`, where there are only inputs. A source that had none is left out."""
    candidates = options_for(saved, ReadOptions(template=template, target_template=""))
    return {key: candidate for key, candidate in candidates.items() if candidate.names} or {
        "": Templates()
    }


def pick(candidates: Saved, table: Table | None) -> Templates:
    """Returns the only candidate, or the one whose columns a table has. Bare texts have none."""
    if found := _agreed(candidates) or (table and _fitting(candidates, table)):
        return found
    what = f"The columns of {table.name} do" if table else "A text alone does"
    raise UsageError(
        f"{what} not say which of the model's templates applies. It has {_listed(candidates)}. "
        f"Choose one by name, as in --template {next(iter(candidates))} (in Python, template=), or "
        "turn them off with --no_template (template=False)."
    )


def _fitting(candidates: Saved, table: Table) -> Templates | None:
    """Returns the templates that use the most of a table's columns, or None if that is a tie."""
    if isinstance(table, PlainText):
        return None
    used = {
        key: set(candidate.names)
        for key, candidate in candidates.items()
        if candidate.names
        and table.has_all(candidate.names)
        and not (table.has_names and all(map(str.isdecimal, candidate.names)))
    }
    widest = [key for key, names in used.items() if not any(names < n for n in used.values())]
    return _agreed({key: candidates[key] for key in widest})


def with_saved(
    source: Any,
    options: ReadOptions,
    saved: Saved,
    name: str | None = None,
    only_if_named: bool = False,
) -> ReadOptions:
    """Returns read options with both templates resolved. Resolving them again changes nothing.

    A one-column template takes whichever column holds its side. With `only_if_named`, a template
    applies only to data that has its very columns, and the languages are left as they are.
    """
    candidates = options_for(saved, options, name)
    options = options if only_if_named else with_saved_languages(options, saved, name)
    bare = dataclasses.replace(options, template="", target_template="")
    as_given = (options.template or None, options.target_template or None)
    if all(candidate[:2] == as_given for candidate in candidates.values()):
        return _stating(bare, *as_given)
    table = _first_table(source, bare, candidates)
    chosen = (
        (_fitting(candidates, table) or Templates()) if only_if_named else pick(candidates, table)
    )
    named = [table.column(column) for column in options.columns or ()]
    inputs, targets = named if len(named) == 2 else (None, None)

    template, target_template = chosen[:2]
    if template and template != options.template:
        fitted = fit(Template.parse(template), table, inputs)
        is_targets_alone = len(table.names) == 1 and not table.nested
        is_named_alone = len(named) == 1 and list(map(table.find, fitted.names)) == named
        lacks_inputs = (is_targets_alone or is_named_alone) and not options.lacks_targets
        template = None if lacks_inputs else str(fitted)
    if options.lacks_targets:
        target_template = None
    elif target_template and target_template != options.target_template:
        target_template = str(fit(Template.parse(target_template), table, targets, True))
    return _stating(bare, template, target_template)


def fit(
    template: Template, table: Table, column: Column | None, is_for_targets: bool = False
) -> Template:
    """Returns a saved template in terms of a table's columns. `column` is the user's choice."""
    if len(template.names) > 1:
        if lacking := [name for name in template.names if not table.find(name)]:
            raise UsageError(
                f"The model was trained with the template {quoted(str(template))}, and "
                f"{table.name} lacks {quoted(lacking)}. Give data with those columns, or another "
                "--template, or turn it off with --no_template (in Python, template=False)."
            )
        return template
    if column is None and table.has_all(template.names):
        return template
    if column is None:
        column = default_columns(table)[-1] if is_for_targets else inputs_column(table)
    is_usable = column.within or (table.names.count(column.name) == 1 and column.name.strip())
    has_braces = "{" in column.name or "}" in column.name
    return template.with_column(
        column.name if is_usable and not has_braces else f"{column.place + 1}"
    )


def _stating(
    options: ReadOptions, template: str | None, target_template: str | None
) -> ReadOptions:
    return dataclasses.replace(
        options, template=template or "", target_template=target_template or ""
    )


def _first_table(source: Any, options: ReadOptions, candidates: Saved | None = None) -> Table:
    likely = [candidate.names for candidate in (candidates or {}).values()]
    # A damaged row is reported by whoever goes on to read the rows.
    return open_table(parts_of(source)[0], options, likely, lambda line, error: None)


def _agreed(candidates: Saved) -> Templates | None:
    """Returns any of the candidates if all make the same text."""
    is_one = len({candidate[:2] for candidate in candidates.values()}) == 1
    return next(iter(candidates.values())) if is_one else None


def _listed(saved: Saved) -> str:
    return ", ".join(
        f"{quoted(name)} ({' -> '.join(map(quoted, filter(None, own[:2]))) or 'no template'})"
        for name, own in saved.items()
    )
