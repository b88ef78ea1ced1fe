"""Reads the inputs that `predict` answers, from a table or from lines of text."""

import csv
import dataclasses
import re
from collections.abc import Mapping, Sequence
from typing import Any

from mtf_model.data.files import dialects, formats, layouts
from mtf_model.data.files.choice import inputs_column
from mtf_model.data.files.examples import summary
from mtf_model.data.files.headers import find_header, width_of
from mtf_model.data.files.reading import Reading
from mtf_model.data.files.saved_templates import Saved, Templates, fit, options_for_inputs, pick
from mtf_model.data.files.sides import Side
from mtf_model.data.files.table import Notices, Table
from mtf_model.data.files.templates import Template
from mtf_model.errors import UsageError
from mtf_model.system import storage
from mtf_model.system.notices import counted, log
from mtf_model.system.quoting import quoted
from mtf_model.system.text import TextFile

# A whole line in quotes, or the start of one that goes on, with what a spreadsheet quotes for.
_QUOTED_LINE = re.compile(r'"(?=.*([,;]|"")|[^"]*$)([^"]|"")*+("\s*)?')


@dataclasses.dataclass(frozen=True)
class Prompts:
    """The texts to give a model, with any template applied, and the row that each is made from."""

    texts: list[str]
    records: list[Mapping[str, Any]]
    is_table: bool

    def only(self, places: Sequence[int]) -> "Prompts":
        return Prompts(
            [self.texts[n] for n in places], [self.records[n] for n in places], self.is_table
        )


def read_prompts(path: storage.PathLike, reading: Reading, saved: Saved) -> Prompts:
    """Reads a file, and logs how. `saved` are the model's templates."""
    options = options_for_inputs(saved, reading.template)
    table = _open(storage.as_path(path), reading, options)
    if table.first is None:
        log.warning(f"{table.name} holds no inputs.")
        return Prompts([], [], not isinstance(table, formats.PlainText))
    side = inputs_side(table, pick(options, table), reading)
    is_table = not isinstance(table, formats.PlainText)
    texts: list[str] = []
    records: list[Mapping[str, Any]] = []
    for batch in table.batches:
        texts += side.texts(table, batch) if is_table or side.template else batch.rows
        records += table.records(batch)
    uses = f"Inputs are from {side if is_table or side.template else 'each line'}"
    if is_table and not side.template and not reading.columns and len(table.columns) > 1:
        uses += " (--columns chooses another)"
    for notice in summary(table, counted(len(texts), "row"), uses, quoted(texts[0])):
        log.log(*notice)
    if side.template:
        warn_if_applied_twice(side.template, texts)
    return Prompts(texts, records, is_table)


def inputs_side(table: Table, chosen: Templates, reading: Reading) -> Side:
    """Returns how to make a table's inputs. Of two `columns`, as for training, it is the first."""
    column = next(iter([table.column(name) for name in reading.columns or ()]), None)
    if not chosen.template:
        known = None if column else layouts.inputs_of(table)
        # A model that was trained on one column of such a table goes on getting only that one.
        if known and not chosen.column:
            return known
        # A column that was known by its number means nothing in a table of another shape.
        is_alike = not table.has_names and str(len(table.names)) == chosen.width
        if not column and chosen.column and (is_alike or not chosen.column.isdecimal()):
            column = table.find(chosen.column)
        return Side((column or inputs_column(table),))
    template = Template.parse(chosen.template)
    if column or chosen.template != reading.template:
        template = fit(template, table, column)
    side = Side.of_template(table, template, "template")
    if column and column not in side.columns:
        raise UsageError(
            f"columns={reading.columns} names {column.name!r}, which the template "
            f"{quoted(chosen.template)} does not use. Leave it out, or give --no_template."
        )
    return side


def warn_if_applied_twice(template: Template, texts: Sequence[str]) -> None:
    """Warns if the user has written a template's opening words into the text that fills it."""
    start = template.texts[0]
    is_wording = any(map(str.isalpha, start))
    if is_wording and (twice := [text for text in texts if text.startswith(start * 2)]):
        log.warning(
            f"The template {quoted(str(template))} was applied to {counted(len(twice), 'text')} "
            f"that had it already, which gave {quoted(twice[0])}. Leave those words out, or give "
            "--no_template (in Python, template=False)."
        )


def _open(path: str, reading: Reading, options: Saved) -> Table:
    """Opens a file as a table if its name, its bytes or the settings say that it is one."""
    file, likely = formats.open_file(path), [option.names for option in options.values()]
    bare = dataclasses.replace(reading, template=None)
    needs_several = all(len(names) > 1 for names in likely)
    suffix = formats.suffix_of(path)
    is_asked_for = needs_several or reading.columns or reading.delimiter or reading.header
    if suffix in formats.DELIMITED and not is_asked_for and reading.header is None:
        if _is_more_than_lines(TextFile(file, reading.encoding), formats.DELIMITED[suffix], likely):
            return formats.open_table(file, bare, likely)
    elif is_asked_for or suffix in formats.TABLE_SUFFIXES or formats.is_binary(file):
        table = formats.open_table(file, bare, likely)
        if not isinstance(table, formats.PlainText):
            return table
    text = TextFile(file, reading.encoding)
    table = formats.read_plain_text(text, formats.expected_by(bare, likely), is_verbatim=True)
    if text.doubt:
        table.notices.add(text.doubt)
    return table


def _is_more_than_lines(file: TextFile, usual: str, likely: list[tuple[str, ...]]) -> bool:
    """Whether a .csv or .tsv file has a header or quoted text, as a mere list of inputs has not."""
    expected, lines = formats.expected_by(Reading(), likely), dialects.first_lines(file)
    delimiter = dialects.find_delimiter(file, expected, usual, Notices())
    fields = dialects.reader(lines, delimiter, delimiter != "\t", strict=False)
    try:
        rows = [(n, [field.strip('"') for field in row]) for n, row in enumerate(fields)]
    except csv.Error:
        return True  # Reading it as a table will say what is wrong, and where.
    rows = [(n, row) for n, row in rows if width_of(row)]
    has_header = bool(rows) and find_header(rows, expected, file.path, Notices())[0] > 0
    return has_header or any(map(_QUOTED_LINE.fullmatch, lines))
