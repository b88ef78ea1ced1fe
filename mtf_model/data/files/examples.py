"""Examples from data files of any supported kind."""

import dataclasses
import itertools
import logging
import os
import re
from collections.abc import Iterator, Sequence

from mtf_model.data.files.columns import Columns, Example
from mtf_model.data.files.json_records import read_json
from mtf_model.data.files.reading import Reading
from mtf_model.data.files.tables import read_table
from mtf_model.errors import UsageError
from mtf_model.system import storage
from mtf_model.system.notices import counted, log
from mtf_model.system.text import TextFile, no_such_file

# A path or a glob; or a tuple of two, parallel files of inputs and of targets; or a list of these.
Files = storage.PathLike | Sequence["Files"]

_JSON_START = re.compile(r'\s*(\{\s*("|$)|\[\s*([\[{"]|$))')
_TABLES = {".csv": ",", ".tsv": "\t", ".tab": "\t"}


@dataclasses.dataclass(frozen=True)
class Parallel:
    """Two text files with one example across each pair of lines."""

    inputs: str
    targets: str


def list_files(files: Files) -> list[str | Parallel]:
    """Expands globs, and refuses a path that names no file."""
    if isinstance(files, tuple) and len(files) == 2:
        inputs, targets = (list_files(side) for side in files)
        if len(inputs) != len(targets):
            raise UsageError(f"The parallel files {files} must match as many files on each side.")
        return [Parallel(str(a), str(b)) for a, b in zip(inputs, targets, strict=True)]
    if isinstance(files, list | tuple):
        return [path for item in files for path in list_files(item)]
    if not isinstance(files, str | os.PathLike):
        raise UsageError(f"{files!r} is not a file. Give a path, a glob, or a list of them.")
    path = storage.as_path(files)
    if path == "-" or storage.exists(path):
        return [path]
    if matches := storage.glob(path):
        return list(matches)
    sides = path.split(",")
    if len(sides) == 2 and any(map(storage.glob, sides)):
        return list_files(tuple(sides))
    raise no_such_file(path)


def paths_in(files: Files) -> list[str]:
    """Returns the path of every file that `read_examples` would open."""
    sources = list_files(files)
    return [p for s in sources for p in ((s,) if isinstance(s, str) else (s.inputs, s.targets))]


def read_examples(
    data: Files, reading: Reading, notices: list[tuple[int, str]] | None = None
) -> Iterator[Example]:
    """Yields the examples in order. All of them have inputs, or none do.

    At the end of each file it logs how the file was read. If `notices` is a list, those lines go
    there instead, as arguments for `log.log`.
    """
    if unknown := reading.given().keys() - {"columns"}:
        raise UsageError(f"{sorted(unknown)} cannot be applied yet. Leave them out.")
    columns = reading.columns
    has_inputs = None
    for source in list_files(data):
        count = empty = 0
        for example in _read(source, columns):
            if has_inputs not in (None, example.inputs is not None):
                raise UsageError(
                    f"{source} {'lacks' if has_inputs else 'has'} inputs, unlike the files before "
                    "it. Give files with the same columns."
                )
            has_inputs = example.inputs is not None
            count += 1
            empty += example.inputs == "" or not example.targets[0]
            yield example
        if not count:
            raise UsageError(f"{source} holds no examples. Give a file with at least one row.")
        if empty:
            text = f"{source}: {counted(empty, 'example')} with empty inputs or targets kept."
            if notices is None:
                log.warning(text)
            else:
                notices.append((logging.WARNING, text))


def _read(source: str | Parallel, columns: Columns | None) -> Iterator[Example]:
    if isinstance(source, Parallel):
        if columns:
            raise UsageError(f"columns={columns} does not apply to parallel files. Leave it out.")
        return _read_parallel(source)
    file = TextFile(source)
    suffix = os.path.splitext(source.lower().removesuffix(".gz"))[1]
    with file.open() as stream:
        start = stream.read(2**14)
    if suffix in (".json", ".jsonl", ".ndjson") or (
        suffix not in _TABLES and _JSON_START.match(start)
    ):
        return read_json(file, columns)
    lines = [line for line in start.split("\n") if line.strip()]
    has_tabs = sum("\t" in line.strip() for line in lines) > len(lines) / 2
    if suffix in _TABLES or has_tabs or (columns and columns != ("1",)):
        return read_table(file, columns, _TABLES.get(suffix, "\t" if has_tabs else ","))
    if lines and re.match(r'(?i)"?inputs"?\s*[,;]\s*"?targets', lines[0]):
        return read_table(file, columns, ",")
    return (Example(None, (line.strip(),)) for line in file.lines() if line.strip())


def _read_parallel(files: Parallel) -> Iterator[Example]:
    pairs = itertools.zip_longest(TextFile(files.inputs).lines(), TextFile(files.targets).lines())
    for number, (inputs, targets) in enumerate(pairs, 1):
        if not (inputs or "").strip() and not (targets or "").strip():
            continue
        if inputs is None or targets is None:
            shorter = files.inputs if inputs is None else files.targets
            raise UsageError(
                f"{shorter} ends before line {number}, and its parallel file goes on. Give two "
                "files with the same number of lines."
            )
        yield Example(inputs.strip(), (targets.strip(),))
