"""Writes `predict`'s answers: one to a line, or beside the columns that they came from."""

import dataclasses
import decimal
import functools
import json
import os
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from mtf_model.checkpoint.templates_file import read_templates
from mtf_model.data.files.columns import Example
from mtf_model.data.files.formats import BINARY, JSON_LINES
from mtf_model.data.files.prompts import Prompts, read_prompts
from mtf_model.data.files.reading import Reading
from mtf_model.data.files.table import Number
from mtf_model.data.holdout import Holdout, Notices
from mtf_model.errors import UsageError
from mtf_model.system import spreadsheets, storage, strict_json, text
from mtf_model.system.notices import log

if TYPE_CHECKING:  # It loads TensorFlow, and the command reads its file before that.
    from mtf_model.assembly.workspace import Workspace


def predict(
    workspace: "Workspace",
    input_file: storage.PathLike,
    output_file: storage.PathLike,
    steps: Any,
    reading: Reading,
    holdout: Holdout | None,
    vocabulary: Any,
    generate: Callable[..., Sequence[Any]],
    is_detailed: bool = False,
) -> list[str]:
    """Writes `<output_file>-<step>` for each checkpoint. `generate` is `MtfModel.generate`."""
    from mtf_model.runtime import hosts  # It loads JAX, which the command's reading does without.

    name = storage.as_path(output_file)
    prompts = open_inputs(workspace.directory.path, input_file, name, reading, holdout)

    def write_answers(step: int) -> str:
        path = f"{name}-{step}"
        text.check_writable(path)
        workspace.guard.check("output_file", [path], [input_file], vocabulary)
        answers = generate(prompts.texts, checkpoint_step=step, template=False)
        written = contents(name, prompts, answers, is_detailed)
        hosts.decide("results", functools.partial(text.write_text, path, written))
        return path

    return workspace.loader.for_each(steps, write_answers)


def open_inputs(
    directory: str,
    input_file: storage.PathLike,
    output_file: str | None,
    reading: Reading,
    holdout: Holdout | None,
) -> Prompts:
    """Reads the inputs with the model's template, once the output's format is seen to be known."""
    if output_file and _suffix(output_file) in BINARY:
        raise UsageError(
            f"output_file={output_file!r} names a format that cannot be written. End it in .csv, "
            "which a spreadsheet opens, or in .jsonl or .txt."
        )
    saved = {} if reading.template == "" else read_templates(directory)
    prompts = read_prompts(input_file, reading, saved)
    return _held_out(prompts, holdout, storage.as_path(input_file)) if holdout else prompts


def _held_out(prompts: Prompts, holdout: Holdout, name: str) -> Prompts:
    """Returns the rows that a run with this `validation_share` did not train on."""
    notices: Notices = []
    numbered = (Example(inputs, (str(place),)) for place, inputs in enumerate(prompts.texts))
    places = [int(example.targets[0]) for example in holdout.split(numbered, True, name, notices)]
    for notice in notices:
        log.log(*notice)
    return prompts.only(places)


def lines_of(answers: Sequence[Any], is_detailed: bool = False) -> list[str]:
    """Returns a line for each answer. If it `is_detailed`, it is a `Hypothesis` or a list."""
    if is_detailed:
        return [strict_json.one_line(_as_json(answer)) for answer in answers]
    return list(map(text.one_line, answers))


def contents(name: str, prompts: Prompts, answers: Sequence[Any], is_detailed: bool = False) -> str:
    """Returns the text of an output file, in the format that its name says."""
    suffix = _suffix(name)
    # For lines of input, lines of answers are a TSV file already, and detailed ones are JSON Lines.
    is_json = suffix in JSON_LINES and (prompts.is_table or not is_detailed)
    if not is_json and suffix != ".csv" and not (suffix == ".tsv" and prompts.is_table):
        return "".join(f"{line}\n" for line in lines_of(answers, is_detailed))

    names = list(dict.fromkeys(key for record in prompts.records for key in record))
    column = "prediction"
    while column in names:
        column = f"new_{column}"
    if is_detailed:
        answers = list(map(_as_json, answers))
    rows = [{**row, column: answer} for row, answer in zip(prompts.records, answers, strict=True)]
    if is_json:
        return "".join(f"{strict_json.one_line(_plain(row))}\n" for row in rows)
    names.append(column)
    cells = ([_cell(row.get(key)) for key in names] for row in rows)
    return spreadsheets.as_csv([names, *cells], "\t" if suffix == ".tsv" else ",")


def _as_json(answer: Any) -> Any:
    if isinstance(answer, list):
        return list(map(_as_json, answer))
    return answer if isinstance(answer, str | int) else dataclasses.asdict(answer)


def _suffix(name: str) -> str:
    return os.path.splitext(name.lower())[1]


def _plain(value: Any) -> Any:
    """Returns a value in which what was a number in JSON is one again, and bytes are text."""
    if isinstance(value, dict):
        return {key: _plain(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return list(map(_plain, value))
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    if isinstance(value, str) and not isinstance(value, Number):
        return value.encode(errors="replace").decode()  # Half of a surrogate pair has no UTF-8.
    return json.loads(str(value)) if isinstance(value, Number | decimal.Decimal) else value


def _cell(value: Any) -> Any:
    if isinstance(value, dict | list | bool):
        return strict_json.one_line(_plain(value))
    if isinstance(value, int | float | Number | None):
        return value
    return _plain(value if isinstance(value, bytes) else str(value))
