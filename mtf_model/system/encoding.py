"""Finds the encoding of a text file. What is not UTF-8 is left to chardet."""

import codecs
import itertools
from collections.abc import Iterator
from typing import IO

from mtf_model.errors import UsageError
from mtf_model.system.byte_files import ByteFile, chunks_of
from mtf_model.system.quoting import quoted

_WIDE_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
_NOT_TEXT = {
    b"PK\x03\x04": "a zip archive or an Excel workbook",
    b"\xd0\xcf\x11\xe0": "an Excel workbook of the old .xls kind",
    b"PAR1": "a Parquet file",
}
_SAMPLE_LINES = 1000
_LINE_BYTES = 2**22


def encoding_of(file: ByteFile) -> tuple[str, str | None]:
    """Returns the encoding, and a warning if that is only the likeliest of several."""
    kind = next((kind for start, kind in _NOT_TEXT.items() if file.start.startswith(start)), None)
    if kind is None and (b"\0" in file.start or file.start.startswith(_WIDE_MARKS)):
        for encoding in _likeliest(file.start):
            if encoding.startswith(("utf-16", "utf-32")):
                return encoding, None
        line = file.start.count(b"\n", 0, file.start.find(b"\0")) + 1
        kind = f"binary (it has a NUL byte on line {line})"
    if kind:
        raise UsageError(f"{file.path} is {kind}, not text. Save it as CSV, TSV or JSON Lines.")
    with file.open() as stream:
        try:
            for _ in codecs.iterdecode(chunks_of(stream), "utf-8"):
                pass  # The only byte that is not UTF-8 may be the file's last.
            return "utf-8", None
        except UnicodeDecodeError:
            pass
    return _legacy_encoding(file)


def _legacy_encoding(file: ByteFile) -> tuple[str, str]:
    """Guesses from the lines that are not UTF-8, and refuses a file that mixes encodings."""
    with file.open() as stream:
        lines = _lines_beyond_ascii(stream)
        sample = list(itertools.islice(lines, _SAMPLE_LINES))
        invalid = [(number, line) for number, line in sample if not _is_utf8(line)]
        later = (pair for pair in lines if not _is_utf8(pair[1]))
        number, line = next(itertools.chain(invalid, later))
    text = b"".join(line for _, line in invalid)
    encoding = next(iter(_likeliest(text)), "utf-8")
    # A few short lines of Chinese, Japanese or Korean are valid UTF-8 by chance.
    is_multibyte = len(text.decode(encoding, "replace")) < len(text)
    valid = len(sample) - len(invalid)
    if valid >= (len(invalid) if is_multibyte else 1):
        raise UsageError(
            f"{file.path}, line {number}: a byte is not UTF-8, though other text in the file is. "
            "Mend that line, or save the whole file as UTF-8."
        )
    return encoding, (
        f"{file.path} is not UTF-8, and seems to be {encoding}, in which line {number} is "
        f"{quoted(line.decode(encoding, 'replace').strip())}. If that is wrong, save the file "
        "as UTF-8, or give a data file's --encoding."
    )


def _likeliest(sample: bytes) -> list[str]:
    """Returns the encodings that chardet cannot tell apart, with Windows-1252 first among them.

    Its first choice alone misread 31 of 100 samples whose only non-ASCII text was three
    words like "café" or "£5". With this tie-break, 5 were.
    """
    import chardet

    guesses = chardet.detect_all(
        sample,
        ignore_threshold=True,
        encoding_era=chardet.EncodingEra.MODERN_WEB,
        prefer_superset=True,
    )
    floor = guesses[0]["confidence"] * 0.95 - 0.005
    tied = [
        codecs.lookup(guess["encoding"]).name
        for guess in guesses
        if guess["encoding"] and guess["confidence"] >= floor
    ]
    return sorted(tied, key=lambda name: name != "cp1252")


def _lines_beyond_ascii(stream: IO[bytes]) -> Iterator[tuple[int, bytes]]:
    lines = iter(lambda: stream.readline(_LINE_BYTES), b"")
    return ((number, line) for number, line in enumerate(lines, 1) if not line.isascii())


def _is_utf8(line: bytes) -> bool:
    return line.decode(errors="ignore").encode() == line
