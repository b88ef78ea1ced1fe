"""Text files as people save them: any usual encoding, any line ending, perhaps gzipped."""

import contextlib
import io
import itertools
import os
from collections.abc import Iterable, Iterator
from typing import IO

from mtf_model.errors import UsageError
from mtf_model.system import storage
from mtf_model.system.byte_files import ByteFile
from mtf_model.system.byte_files import no_such_file as no_such_file
from mtf_model.system.encoding import encoding_of
from mtf_model.system.notices import log

MAX_RECORD_CHARACTERS = 2**20
_BLOCK = 2**16


class TextFile:
    """A text file that can be read any number of times. The path "-" is standard input.

    Attributes:
        doubt: A warning for the user, if the encoding is a guess.
    """

    def __init__(self, file: storage.PathLike | ByteFile, encoding: str | None = None) -> None:
        self._file = file if isinstance(file, ByteFile) else ByteFile(file)
        self.path = self._file.path
        self.encoding, self.doubt = (encoding, None) if encoding else encoding_of(self._file)

    def lines(self) -> Iterator[str]:
        """Yields each line with "\\n" as its ending, whatever ending it had."""
        return itertools.chain.from_iterable(map(io.StringIO, self.blocks()))

    def blocks(self) -> Iterator[str]:
        """Yields the text of `lines`, many whole lines at a time."""
        with self.open() as file:
            number = 1
            while block := file.read(_BLOCK):
                number += block.count("\n")
                room = MAX_RECORD_CHARACTERS - (len(block) - block.rfind("\n") - 1)
                rest = file.readline(room)
                if len(rest) == room and not rest.endswith("\n"):
                    raise too_long(self.path, number)
                number += 1
                # Files that were joined end to end have a byte-order mark at each seam.
                yield (block + rest).removeprefix("\ufeff").replace("\n\ufeff", "\n")

    @contextlib.contextmanager
    def open(self) -> Iterator[IO[str]]:
        with self._file.open() as file:
            try:
                yield io.TextIOWrapper(file, self.encoding)
            except UnicodeError as error:
                raise UsageError(
                    f"{self.path} is not valid {self.encoding} text: {error}. Save it as UTF-8, "
                    "or give a data file's true --encoding."
                ) from None


def read_text(path: storage.PathLike) -> str:
    return "".join(_opened(path).blocks())


def read_lines(path: storage.PathLike) -> list[str]:
    """Returns every line, blank ones too, without its ending."""
    return [line.removesuffix("\n") for line in _opened(path).lines()]


def _opened(path: storage.PathLike) -> TextFile:
    file = TextFile(path)
    if file.doubt:
        log.warning(file.doubt)
    return file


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
