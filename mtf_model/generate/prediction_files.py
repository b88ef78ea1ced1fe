"""`predict`: reads a file's inputs, and writes an answer for each, alone or beside its columns."""

import dataclasses
import decimal
import os
import re
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from mtf_model.checkpoint.history import History, read_history
from mtf_model.data.files.formats import BINARY, JSON_LINES
from mtf_model.data.files.prompts import PromptFile
from mtf_model.data.files.read_options import ReadOptions
from mtf_model.data.files.saved_templates import Saved
from mtf_model.data.files.table import Number
from mtf_model.data.holdout import Holdout, remembered
from mtf_model.errors import UsageError
from mtf_model.generate import resumable
from mtf_model.generate.resumable import Destination, OutputFile, Row, Rows
from mtf_model.io import json_files, spreadsheets, storage, text
from mtf_model.io.messages import counted, log
from mtf_model.tokenizers.chat import Conversation

if TYPE_CHECKING:  # They load TensorFlow, and the command reads its file before that.
    from mtf_model.generate.request_processor import RequestProcessor
    from mtf_model.loader.loaded_model import LoadedModel
    from mtf_model.loader.workspace import Workspace

# Whatever `str.splitlines` takes for the end of a line.
_LINE_BREAK = re.compile("[\n\r\v\f\x1c-\x1e\x85\u2028\u2029]")


@dataclasses.dataclass(frozen=True)
class Inputs:
    """The rows of an input file. The `inputs` of a blank row are None.

    Attributes:
        names: The names of all the columns that any row has.
        saved: The model's templates.
        template: The user's, which is "" if templates are turned off.
    """

    rows: Rows
    names: list[str]
    is_table: bool
    saved: Saved
    template: str | None

    def prompt_for(self, model: "LoadedModel", given: str | Conversation) -> Any:
        """Returns a row's inputs as `generate` would hand them to the model."""
        from mtf_model.data import templating

        if isinstance(given, str):
            return templating.as_user_texts([given], self.template)[0]
        return templating.chat_prompt(self.saved, given, model.spec.vocabularies, self.template)


def predict(
    workspace: "Workspace",
    input_file: storage.PathLike,
    output_file: storage.PathLike,
    steps: Any,
    reading: ReadOptions,
    holdout: Holdout | None,
    vocabulary: Any,
    options: Mapping[str, Any],
) -> list[str]:
    """Writes `<output_file>-<step>` for each checkpoint. `options` are keywords of `generate`."""
    name, failures = storage.as_path(output_file), []
    check_format(name)

    def write_step(step: int) -> str:
        path = f"{name}-{step}"
        inputs = read_inputs(workspace.directory.path, step, input_file, reading, holdout)
        text.check_writable(path)
        workspace.guard.check("output_file", [path], [input_file], vocabulary)
        model = workspace.loader.at(step, vocabulary)
        failures.append(write_answers(workspace, model, inputs, options, path, name))
        return path

    paths = workspace.loader.for_each(steps, write_step)
    resumable.refuse_failures(sum(failures))
    return paths


def check_format(output_file: str) -> None:
    if _suffix(output_file) in BINARY:
        raise UsageError(
            f"output_file={output_file!r} names a format that cannot be written. End it in .csv, "
            "which a spreadsheet opens, or in .jsonl or .txt."
        )


def read_inputs(
    directory: str,
    step: Any,
    input_file: storage.PathLike,
    reading: ReadOptions,
    holdout: Holdout | None,
) -> Inputs:
    """Reads a file as the run that saved a step read its own. A `holdout` keeps only its rows."""
    path, history = storage.as_path(input_file), History()
    try:
        history = read_history(directory, step)
    except UsageError:
        # With templates turned off, even a damaged record of them does not stand in the way.
        if reading.template != "" or holdout:
            raise
    file, names = PromptFile(path, reading, history.sources), dict[str, None]()
    holdout = holdout and remembered(holdout, path, history.holdouts, path)

    def rows() -> Iterator[Row]:
        for prompt, record, number in file.rows(holdout):
            names.update(dict.fromkeys(record))
            yield Row(prompt, record, f"{path}, {file.table.unit} {number}")

    copied = Rows(rows())
    return Inputs(copied, list(names), file.is_table, history.templates, reading.template)


def write_answers(
    workspace: "Workspace",
    model: "LoadedModel",
    inputs: Inputs,
    options: Mapping[str, Any],
    destination: Destination,
    name: str = "",
    keeps_line_breaks: bool = False,
) -> int:
    """Writes an answer for each row, and returns the number of rows that failed.

    Args:
        workspace: Opens the draft model, if the options name one.
        model: The model that answers.
        inputs: What `read_inputs` returned.
        options: Keywords of `generate`.
        destination: A path, or a function that takes texts.
        name: A file's name, whose suffix chooses the format.
        keeps_line_breaks: Whether an answer may take several lines, as for a person at a terminal.
    """
    from mtf_model.generate import generation

    processor = _processor_for(workspace, model, inputs, options)
    is_detailed = processor.is_a_list or processor.is_scored
    blank: Any = [] if processor.is_a_list else None if is_detailed else ""

    def work(windows: Iterator[dict[int, Any]], seed: int) -> Iterator[dict[int, Any]]:
        blanks: dict[int, Any] = {}

        def prompts() -> Iterator[dict[int, Any]]:
            for window in windows:
                blanks.update({place: blank for place, given in window.items() if not given})
                yield {n: inputs.prompt_for(model, given) for n, given in window.items() if given}

        params = dataclasses.replace(processor.params, seed=seed)
        seeded = dataclasses.replace(processor, params=params)
        for finished in generation.generate_as_finished(model, filter(None, prompts()), seeded):
            results = {place: blanks.pop(place) for place in list(blanks)}
            yield results | {place: _as_json(answer) for place, answer in finished.items()}
        yield blanks

    params, lines = processor.params, _Lines(is_detailed, keeps_line_breaks)
    job = {**params.options, "template": False if inputs.template == "" else None}
    if utility := job.get("mbr_utility"):  # Its `repr` differs in each process.
        job["mbr_utility"] = getattr(utility, "__qualname__", type(utility).__qualname__)
    if params.temperature:
        job["seed"] = options.get("seed", model.spec.settings.seed)
    header, text_of = _table_format(_suffix(name), inputs, is_detailed) or ("", lines.text_of)
    outputs = [OutputFile(destination, text_of, header)]
    failures = resumable.run(model, inputs.rows, work, outputs, "Decoding", job, params.seed)
    if lines.escaped:
        log.warning(
            f"The line breaks in {counted(lines.escaped, 'output')} are written as \\n, so that "
            "each input has one line. An output_file that ends in .jsonl or .csv keeps them."
        )
    return failures


def stream_answers(
    workspace: "Workspace", model: "LoadedModel", inputs: Inputs, options: Mapping[str, Any]
) -> Iterator[str]:
    """Yields the pieces of each answer as they are decoded, with a line break after each answer."""
    from mtf_model.generate import generation

    prompts = [row.inputs for row in inputs.rows]
    for error in (prompt for prompt in prompts if isinstance(prompt, UsageError)):
        raise error
    processor = _processor_for(workspace, model, inputs, options)
    # A blank row keeps its place, which decides a sample's draws, and its stream is never read.
    streams = generation.generate(
        model, [inputs.prompt_for(model, p or "") for p in prompts], processor
    )
    for prompt, pieces in zip(prompts, streams, strict=True):
        yield from () if prompt is None else pieces
        yield "\n"


def _processor_for(
    workspace: "Workspace", model: "LoadedModel", inputs: Inputs, options: Mapping[str, Any]
) -> "RequestProcessor":
    from mtf_model.generate.request_processor import request_processor_for

    draft = workspace.draft(options.get("draft"))
    return request_processor_for(model, template=inputs.template, **{**options, "draft": draft})


@dataclasses.dataclass
class _Lines:
    """Writes a line for each answer, and counts the answers whose line breaks it has escaped."""

    is_detailed: bool
    keeps_line_breaks: bool
    escaped: int = 0

    def text_of(self, _: Row, answer: Any) -> str:
        if self.is_detailed:
            return f"{json_files.one_line(answer)}\n"
        line = "" if answer is None else str(answer)
        if not self.keeps_line_breaks:
            line, breaks = _LINE_BREAK.subn(lambda found: ascii(found[0])[1:-1], line)
            self.escaped += breaks > 0
        return f"{line}\n"


def _table_format(
    suffix: str, inputs: Inputs, is_detailed: bool
) -> tuple[str, Callable[[Row, Any], str]] | None:
    """Returns the header and the `text_of` of a format that has the input's columns, if any."""
    column = "prediction"
    while column in inputs.names:
        column = f"new_{column}"
    # For lines of input, lines of answers are a TSV file already, and detailed ones are JSON Lines.
    if suffix in JSON_LINES and (inputs.is_table or not is_detailed):
        return "", lambda row, answer: f"{_json_text({**row.record, column: answer})}\n"
    if suffix != ".csv" and not (suffix == ".tsv" and inputs.is_table):
        return None
    delimiter = "\t" if suffix == ".tsv" else ","

    def text_of(row: Row, answer: Any) -> str:
        cells = [*map(row.record.get, inputs.names), answer]
        return spreadsheets.csv_lines([map(_cell, cells)], delimiter)

    return spreadsheets.as_csv([[*inputs.names, column]], delimiter), text_of


def _as_json(answer: Any) -> Any:
    if isinstance(answer, list):
        return list(map(_as_json, answer))
    return answer if isinstance(answer, str | int | UsageError) else dataclasses.asdict(answer)


def _suffix(name: str) -> str:
    return os.path.splitext(name.lower())[1]


def _json_text(value: Any) -> str:
    """Returns a value as one line of JSON, in which a number is spelt as the input had it."""
    if isinstance(value, Mapping):
        fields = (f"{_json_text(str(key))}: {_json_text(inner)}" for key, inner in value.items())
        return f"{{{', '.join(fields)}}}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_json_text, value))}]"
    if isinstance(value, Number | decimal.Decimal):
        return "null" if "Inf" in str(value) else str(value)
    return json_files.one_line(value.decode(errors="replace") if type(value) is bytes else value)


def _cell(value: Any) -> Any:
    if isinstance(value, dict | list | bool):
        return _json_text(value)
    if isinstance(value, int | float | None):
        return value
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)
