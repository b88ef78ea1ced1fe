"""Finds the files that paths and globs name, detects each one's format, and opens it as a table."""

import dataclasses
import itertools
import os
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from mtf_model.data.files import delimited, structured
from mtf_model.data.files.headers import Expected
from mtf_model.data.files.in_memory import is_in_memory, read_in_memory
from mtf_model.data.files.json_records import read_json
from mtf_model.data.files.language_columns import set_aside
from mtf_model.data.files.read_options import ReadOptions
from mtf_model.data.files.table import Batch, Grid, Table, in_batches
from mtf_model.errors import UsageError
from mtf_model.io import storage
from mtf_model.io.messages import quoted
from mtf_model.io.text import ByteFile, TextFile, no_such_file

# A path or a glob; or a tuple of two, parallel files of inputs and of targets; or a list of these.
Files = storage.PathLike | Sequence["Files"]

DELIMITED = {".csv": ",", ".tsv": "\t", ".tab": "\t"}
JSON_LINES = (".jsonl", ".ndjson")
BINARY = (".parquet", ".arrow", ".feather", ".xlsx")
TABLE_SUFFIXES = (*DELIMITED, ".json", *JSON_LINES, ".tmx", *BINARY)
_XML_SUFFIXES = (".xml", ".xlf", ".xliff", ".sdlxliff", ".sgm")
_OF_DATA_FILES = (*TABLE_SUFFIXES, ".txt", ".bin", ".idx")
_OF_METADATA = re.compile(
    r"(dataset_(dict|infos?)|state|tokens|metadata|index|stats)\.json|(readme|licen[cs]e)\.txt",
    re.IGNORECASE,
)
_JSON_START = re.compile(r'\ufeff?\s*(\{\s*("|$)|\[\s*([\[{"]|$))')
_XML_START = re.compile(r"\ufeff?\s*<(\?xml\s|tmx[\s>]|xliff[\s>])")
_POINTER = re.compile(rb"version https://git-lfs\.\S+\s+oid |/annex/objects/\S+\s*$")
_WEB_PAGE = re.compile(rb"\s*<(!doctype html|html)", re.IGNORECASE)


@dataclasses.dataclass(frozen=True)
class Parallel:
    """Two text files with one example across each pair of lines."""

    inputs: str
    targets: str


def list_files(files: Any) -> list[str | Parallel]:
    """Expands globs, and refuses a path that names no file. Data in memory has none."""
    return [] if is_in_memory(files) else _expanded(files)


def paths_in(files: Any) -> list[str]:
    """Returns the path of every file that `read_examples` would open."""
    sources = list_files(files)
    return [p for s in sources for p in ((s,) if isinstance(s, str) else (s.inputs, s.targets))]


def _expanded(files: Any) -> list[str | Parallel]:
    if isinstance(files, tuple) and len(files) == 2:
        inputs, targets = map(_expanded, files)
        if len(inputs) != len(targets):
            raise UsageError(f"The parallel files {files} must match as many files on each side.")
        return [Parallel(str(a), str(b)) for a, b in zip(inputs, targets, strict=True)]
    if isinstance(files, list | tuple):
        return [path for item in files for path in _expanded(item)]
    if not isinstance(files, str | os.PathLike):
        raise UsageError(
            f"{files!r} is not a file. Give a path, a glob or a list of them; or data in memory, "
            "such as a list of pairs or of dicts."
        )
    path = storage.as_path(files)
    if path != "-" and storage.is_directory(path):
        return list(_files_in(path))
    if path == "-" or storage.exists(path):
        return _without_indexes([path])
    if matches := storage.glob(path):
        return _without_indexes(matches)
    sides = path.split(",")
    if len(sides) == 2 and any(map(storage.glob, sides)):
        return _expanded(tuple(sides))
    raise no_such_file(path)


def _without_indexes(paths: Sequence[str]) -> list[str | Parallel]:
    """Megatron's two files go by the name of the one with the tokens."""
    return list(dict.fromkeys(re.sub(r"\.idx$", ".bin", path) for path in paths))


def _files_in(folder: str) -> list[str]:
    """Returns a folder's data files, at any depth, without the files that only describe them."""
    known = storage.files_under(folder, lambda name: suffix_of(name) in _OF_DATA_FILES)
    paths = [p for p in known if not _OF_METADATA.fullmatch(os.path.basename(p))]
    paths = [path for path in paths if not path.endswith(".idx")]
    if not paths:
        raise UsageError(
            f"The folder {folder!r} has no data files, such as .txt, .jsonl or .parquet. Name the "
            "files with a glob."
        )
    words = {w for path in paths for w in re.findall("[a-z]+", path.removeprefix(folder).lower())}
    if "train" in words and (others := words & {"validation", "valid", "val", "dev", "test"}):
        raise UsageError(
            f"The folder {folder!r} has files for 'train' and for {min(others)!r}, which must not "
            f"be read as one. Name a split with a glob, as in {os.path.join(folder, '*train*')!r}."
        )
    return paths


class PlainText(Table):
    """A text file as one column, with a row for each line.

    Unless it `is_verbatim`, blank lines are left out.
    """

    def __init__(self, file: TextFile, is_verbatim: bool) -> None:
        form, lines = f"plain text in {file.encoding}", _lines(file, is_verbatim)
        super().__init__(file.path, form, ["text"], lines, settings=["encoding"])

    def cells(self, batch: Batch, place: int, required: bool = True) -> list[Any]:
        return list(batch.rows)


def suffix_of(path: str) -> str:
    return os.path.splitext(without_compression(path.lower()))[1]


def without_compression(path: str) -> str:
    """Returns a path without a suffix such as `.gz`."""
    return re.sub(r"\.(gz|zstd?)$", "", path)


def is_plain_text(path: str, start: bytes) -> bool:
    """Whether neither a file's suffix nor its first bytes say that it is more than lines."""
    text, suffix = start[: 2**14].decode(errors="replace"), suffix_of(path)
    is_marked_up = _JSON_START.match(text) or (_XML_START.match(text) and suffix != ".txt")
    return suffix not in TABLE_SUFFIXES + _XML_SUFFIXES and not (
        is_marked_up or _POINTER.match(start)
    )


def expected_by(options: ReadOptions, likely: Sequence[Sequence[str]] = ()) -> Expected:
    """Returns what the settings say of a header. `likely` are other sets of names it may have."""
    in_templates = [name for template in options.templates if template for name in template.names]
    sets = [[name for name in names if not name.isdecimal()] for names in [in_templates, *likely]]
    is_by_number = all(name.isdecimal() for name in options.columns or ())
    names = () if is_by_number else options.columns or ()
    languages = tuple(filter(None, options.languages))
    return Expected(options.header, names, tuple(map(tuple, filter(None, sets))), None, languages)


def parts_of(source: Any) -> list[Any]:
    """Returns what `open_table` takes, for each file of a source or for its data in memory."""
    parts = [source] if is_in_memory(source) else list_files(source)
    if not parts:
        raise UsageError(f"{source!r} holds no examples. Give at least one file or row.")
    return parts


def open_table(
    part: Any,
    options: ReadOptions,
    likely: Sequence[Sequence[str]] = (),
    on_damage: Callable[[int, UsageError], None] | None = None,
) -> Table:
    """Opens one of `parts_of` a source. `likely` and `on_damage` are as in `Expected`."""
    expected = dataclasses.replace(expected_by(options, likely), on_damage=on_damage)
    if isinstance(part, Parallel):
        table = _read_parallel(part, options)
    elif not isinstance(part, str | ByteFile):
        table = read_in_memory(part, expected)
    elif is_binary(file := part if isinstance(part, ByteFile) else open_file(part)):
        is_workbook = file.start.startswith(structured.ZIP_SIGNATURE)
        table = (
            structured.read_workbook(file, expected) if is_workbook else structured.read_arrow(file)
        )
    else:
        text = TextFile(file, options.encoding)
        table = _read_text(text, options, expected)
        if text.doubt:
            table.notices.add(text.doubt)
    set_aside(table, options.languages)
    for setting in ("header", "delimiter", "encoding"):
        value = getattr(options, setting)
        is_so_anyway = value is False and isinstance(table, PlainText)
        if value is not None and setting not in table.settings and not is_so_anyway:
            table.notices.add(f"{setting}={value!r} does not apply to {table.name}: {table.form}.")
    return table


def open_file(path: str) -> ByteFile:
    """Opens a data file, or refuses what a failed download has left in its place."""
    file = ByteFile(path)
    if _POINTER.match(file.start):
        raise UsageError(
            f"{file.path} is a Git LFS or git-annex pointer, and not the data that it stands for. "
            "Fetch that with `git lfs pull` or `git annex get`."
        )
    if suffix_of(path) in TABLE_SUFFIXES and _WEB_PAGE.match(file.start):
        raise UsageError(f"{file.path} is a web page, and not a table. Download the raw file.")
    if suffix_of(path) in BINARY and not is_binary(file):
        raise UsageError(
            f"{file.path} is not a {suffix_of(path)} file: it starts {quoted(file.start[:20])}. "
            "Save it again, or give it the suffix of its true format."
        )
    return file


def is_binary(file: ByteFile) -> bool:
    return (
        file.start.startswith((structured.ZIP_SIGNATURE, *structured.ARROW_SIGNATURES))
        and b"\0" in file.start
    )


def _asks_for_a_table(options: ReadOptions) -> bool:
    """Whether the settings make sense only for a file with columns."""
    has_several = any(template and len(template.names) > 1 for template in options.templates)
    has_columns = options.columns not in (None, ("1",))
    return bool(has_columns or has_several or options.delimiter or options.header)


def read_plain_text(file: TextFile, expected: Expected, is_verbatim: bool = False) -> Table:
    """Opens a file as lines, with a warning if they all split alike."""
    table, lines = PlainText(file, is_verbatim), delimited.first_lines(file)
    for delimiter, fit in delimited.fits_of(lines, expected).items():
        is_regular = fit.agreement == 1 and not delimited.is_punctuation(delimiter, "".join(lines))
        if len(lines) > 1 and (is_regular or (fit.has_header and fit.agreement > 0.5)):
            table.notices.add(
                f"{file.path} looks like a table split at {delimiter!r}, and each of its lines is "
                "read whole. To read it as a table, give --columns by name or number."
            )
            break
    return table


def _read_text(file: TextFile, options: ReadOptions, expected: Expected) -> Table:
    suffix = suffix_of(file.path)
    with file.open() as stream:
        start = stream.read(2**14)
    if suffix == ".tmx" or (_XML_START.match(start) and re.search(r"<tmx[\s>]", start)):
        return structured.read_tmx(file, expected)
    if suffix in _XML_SUFFIXES or (_XML_START.match(start) and suffix != ".txt"):
        raise UsageError(
            f"{file.path} is XML, of which only TMX can be read. Convert it to TMX, CSV or JSON "
            "Lines. To read its markup as plain text, give it the suffix .txt."
        )
    is_delimited = suffix in DELIMITED or (options.delimiter and suffix not in TABLE_SUFFIXES)
    if suffix in (".json", *JSON_LINES) or (not is_delimited and _JSON_START.match(start)):
        return read_json(file, expected, suffix in JSON_LINES)
    lines = [line for line in start.removeprefix("\ufeff").split("\n") if line.strip()]
    has_tabs = sum("\t" in line.strip() for line in lines) > len(lines) / 2
    if is_delimited or has_tabs or _asks_for_a_table(options) or _has_a_header(lines, expected):
        usual = DELIMITED.get(suffix, "\t" if has_tabs else ",")
        return delimited.read_table(file, expected, options.delimiter, usual)
    return read_plain_text(file, expected)


def _has_a_header(lines: list[str], expected: Expected) -> bool:
    """Whether text starts with the names of columns, and most of its lines have that many."""
    at_the_top, below = delimited.fits_of(lines[:1], expected), delimited.fits_of(lines, expected)
    return any(fit.has_header and below[d].agreement > 0.5 for d, fit in at_the_top.items())


def _lines(file: TextFile, is_verbatim: bool) -> Iterator[Batch]:
    number = 1
    for block in file.blocks():
        lines = block.removesuffix("\n").split("\n")
        numbers = range(number, number := number + len(lines))
        if is_verbatim:
            yield Batch(numbers, lines)
        else:
            has_text = list(map(str.strip, lines))
            kept = list(itertools.compress(lines, has_text))
            yield Batch(list(itertools.compress(numbers, has_text)), kept)


def _read_parallel(files: Parallel, options: ReadOptions) -> Table:
    if options.columns:
        raise UsageError(
            f"columns={options.columns} does not apply to parallel files. Leave it out."
        )
    sides = [TextFile(open_file(path), options.encoding) for path in (files.inputs, files.targets)]
    form = f"parallel text in {' and '.join(dict.fromkeys(side.encoding for side in sides))}"
    name, pairs = f"{files.inputs},{files.targets}", in_batches(_pairs_of_lines(*sides))
    table = Grid(name, form, ["inputs", "targets"], pairs, settings=["encoding"])
    for doubt in filter(None, (side.doubt for side in sides)):
        table.notices.add(doubt)
    return table


def _pairs_of_lines(inputs: TextFile, targets: TextFile) -> Iterator[tuple[int, tuple[str, str]]]:
    for number, pair in enumerate(itertools.zip_longest(inputs.lines(), targets.lines()), 1):
        if not (pair[0] or "").strip() and not (pair[1] or "").strip():
            continue
        if None in pair:
            raise UsageError(
                f"{(inputs if pair[0] is None else targets).path} ends before line {number}, and "
                "its parallel file goes on. Give two files with the same number of lines."
            )
        yield number, (pair[0].removesuffix("\n"), pair[1].removesuffix("\n"))
