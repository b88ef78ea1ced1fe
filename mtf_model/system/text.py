"""Text files as people save them: any usual encoding, any line ending, perhaps gzipped."""

import codecs
import contextlib
import gzip
import io
import os
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import IO

from mtf_model.errors import UsageError, suggestion
from mtf_model.system import storage
from mtf_model.system.notices import log
from mtf_model.system.temporary import temporary_copy

MAX_RECORD_CHARACTERS = 2**20
_CHUNK = 2**20
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_NOT_TEXT = {
    b"PK\x03\x04": "a zip archive or an Excel workbook",
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b"PAR1": "a Parquet file",
}


class TextFile:
    """A text file that can be read any number of times. The path "-" is standard input."""

    def __init__(self, path: storage.PathLike) -> None:
        self.path = storage.as_path(path)
        self._open_raw = _loader(self.path)
        with self._bytes() as file:
            self._encoding = _encoding_of(file, self.path)

    def lines(self) -> Iterator[str]:
        """Yields each line with "\\n" as its ending, whatever ending it had."""
        with self.open() as file:
            for number, line in enumerate(
                iter(lambda: file.readline(MAX_RECORD_CHARACTERS), ""), 1
            ):
                if len(line) == MAX_RECORD_CHARACTERS and not line.endswith("\n"):
                    raise too_long(self.path, number)
                # Files that were joined end to end have a byte-order mark at each seam.
                yield line.removeprefix("\ufeff")

    @contextlib.contextmanager
    def open(self) -> Iterator[IO[str]]:
        with self._bytes() as file:
            try:
                yield io.TextIOWrapper(file, self._encoding)
            except UnicodeError as error:
                raise UsageError(
                    f"{self.path} is not valid {self._encoding} text: {error}. Save it as UTF-8."
                ) from None

    @contextlib.contextmanager
    def _bytes(self) -> Iterator[IO[bytes]]:
        try:
            with self._open_raw() as probe:
                gzipped = probe.read(2) == b"\x1f\x8b"
            with self._open_raw() as file:
                yield gzip.GzipFile(fileobj=file) if gzipped else file  # type: ignore[misc]
        except (OSError, EOFError, zlib.error) as error:
            cause = getattr(error, "strerror", None) or error
            raise UsageError(f"{self.path} cannot be read: {cause}. Check the file.") from None


def read_text(path: storage.PathLike) -> str:
    return "".join(TextFile(path).lines())


def read_lines(path: storage.PathLike) -> list[str]:
    """Returns every line, blank ones too, without its ending."""
    return [line.removesuffix("\n") for line in TextFile(path).lines()]


def one_line(value: object) -> str:
    """Returns a value as text in which nothing counts as a line break."""
    text = value.decode(errors="replace") if isinstance(value, bytes) else str(value)
    return " ".join(text.splitlines())


def write_lines(path: str, values: Iterable[object]) -> None:
    """Writes UTF-8 with exactly one line for each value."""
    write_text(path, "".join(f"{one_line(value)}\n" for value in values))


def write_text(path: str, text: str) -> None:
    try:
        storage.write(path, text)
    except OSError as error:
        raise _cannot_write(path, error.strerror or str(error)) from None


def check_writable(path: str) -> None:
    """Refuses a file that could not be written, before the work that would fill it."""
    if storage.is_directory(path):
        raise _cannot_write(path, "it is a folder")
    if not storage.exists(path) and (
        obstacle := storage.obstacle_to_writing(os.path.dirname(path))
    ):
        raise _cannot_write(path, obstacle)


def _cannot_write(path: str, cause: str) -> UsageError:
    return UsageError(f"{path} cannot be written: {cause}. Choose another path.")


def too_long(path: str, line: int) -> UsageError:
    return UsageError(
        f"{path}, line {line}: the record is over the limit of {MAX_RECORD_CHARACTERS:,} "
        "characters. Look for an unclosed quote or missing line breaks, or split the text."
    )


def no_such_file(path: str) -> UsageError:
    folder, name = os.path.split(path)
    nearest = suggestion(name, storage.names_in(folder or "."))
    return UsageError(f"There is no file {path!r}.{nearest or ' Check the path.'}")


def _loader(path: str) -> Callable[[], IO[bytes]]:
    if path != "-":
        if not storage.exists(path):
            raise no_such_file(path)
        if storage.is_directory(path):
            raise UsageError(f"{path!r} is a folder. Name a file in it.")
        if not storage.is_local(path) or os.path.isfile(path):
            return lambda: storage.open_binary(path)
    elif sys.stdin is None:
        raise UsageError("The file '-' is standard input, which is closed. Name a file instead.")
    # A pipe can be read only once, so it is kept in a file that lives as long as the opener.
    with contextlib.nullcontext(sys.stdin.buffer) if path == "-" else open(path, "rb") as pipe:
        chunks = iter(lambda: pipe.read(_CHUNK), b"")
        copy = temporary_copy(chunks, "standard input" if path == "-" else path, named=True)
    return lambda: open(copy.name, "rb")


def _encoding_of(file: IO[bytes], path: str) -> str:
    chunk = file.read(_CHUNK)
    for mark, encoding in _MARKS:
        if chunk.startswith(mark):
            return encoding
    kind = next((kind for start, kind in _NOT_TEXT.items() if chunk.startswith(start)), None)
    if kind is None and b"\0" in chunk[:4096]:
        even, odd = chunk[:4096:2].count(0), chunk[1:4096:2].count(0)
        if min(even, odd) * 10 < max(even, odd) > len(chunk[:4096]) / 8:
            return "utf-16-be" if even > odd else "utf-16-le"
        line = chunk.count(b"\n", 0, chunk.index(b"\0")) + 1
        kind = f"binary (it has a NUL byte on line {line})"
    if kind:
        raise UsageError(f"{path} is {kind}, not text. Save it as CSV, TSV or JSON Lines.")
    return _utf8_or_windows(chunk, file, path)


def _utf8_or_windows(chunk: bytes, file: IO[bytes], path: str) -> str:
    """Reads the whole file, since its only byte that is not UTF-8 may be its last."""
    decoder = codecs.getincrementaldecoder("utf-8")("surrogateescape")
    line, first_bad_line, has_utf8 = 1, None, False
    while True:
        text = decoder.decode(chunk, final=not chunk)
        if not text.isascii():
            valid = text.encode("utf-8", "ignore")
            has_utf8 = has_utf8 or not valid.isascii()
            if first_bad_line is None and len(valid.decode()) < len(text):
                at = next(i for i, char in enumerate(text) if "\udc80" <= char <= "\udcff")
                first_bad_line = line + text.count("\n", 0, at)
        if not chunk:
            break
        line += text.count("\n")
        chunk = file.read(_CHUNK)
    if first_bad_line is None:
        return "utf-8"
    if has_utf8:
        raise UsageError(
            f"{path}, line {first_bad_line}: a byte is not UTF-8, though other text in the file "
            "is. Mend that line, or save the whole file as UTF-8."
        )
    log.info(f"{path} is not UTF-8 (see line {first_bad_line}), so it is read as Windows-1252.")
    return "cp1252"
