"""Reads any part of one shard of a corpus, as blocks of documents.

Lines of UTF-8, Parquet and Megatron's files are opened at the part, or if compressed are skipped to
it unparsed. Any other table goes through the readers of `data/files`, from its beginning.
"""

import codecs
import contextlib
import dataclasses
import functools
import io
import itertools
import json
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import IO, Any

import numpy as np

from mtf_model import limits
from mtf_model.data.corpus import megatron
from mtf_model.data.corpus.blocks import BLOCK_BYTES, Block, Documents, Ids, Part, block_of_ids
from mtf_model.data.files import formats
from mtf_model.data.files.examples import describe, read_examples
from mtf_model.data.files.read_options import NAMES, ReadOptions
from mtf_model.errors import UsageError
from mtf_model.io import storage
from mtf_model.io.messages import log, quoted
from mtf_model.io.text import decompressed

# The columns that are taken unasked, the likeliest first.
_COLUMNS = ("text", "input_ids", "content", "raw_content")
_HEAD_BYTES, _MOST_OF_A_HEAD = 2**18, 2**22
_PARQUET_ROWS = 256


@dataclasses.dataclass(frozen=True)
class Shard:
    """A file, or rows from Python.

    Attributes:
        size: Its bytes as it is stored, or None for rows and for a pipe.
    """

    data: Any
    size: int | None
    options: ReadOptions

    @property
    def name(self) -> str:
        return describe(self.data)

    @property
    def given(self) -> dict[str, Any]:
        """The options that the user gave. An empty template only turns off a model's own."""
        return {n: x for n, x in self.options.given().items() if n in NAMES and x != ""}

    def blocks(self, part: Part) -> Iterator[Block]:
        with self._naming_damage():
            for block in self._reader(part) if self.size != 0 else ():
                yield block._replace(read=self._naming_damage()(block.read))

    @property
    def is_a_table(self) -> bool:
        """Whether each of its parts costs as much to read as all of it."""
        with self._naming_damage():
            return self._reader == self._table

    @property
    def is_seekable(self) -> bool:
        return not self.is_a_table and self._head[1] is None

    @functools.cached_property
    def _reader(self) -> Callable[[Part], Iterator[Block]]:
        if self.size is None:
            return self._table
        suffix, given = formats.suffix_of(self.data), self.given
        if suffix == ".bin":
            if given:
                raise UsageError(f"{min(given)} does not apply to {self.data}. Leave it out.")
            return functools.partial(megatron.blocks, self.data)
        head, ratio = self._head
        if given.keys() - {"columns"} or len(self.options.columns or ()) > 1:
            return self._table
        if head.startswith(b"PAR1") and ratio is None:
            return self._parquet
        if not _is_plain_utf8(head):
            return self._table
        line, is_whole, _ = head.removeprefix(codecs.BOM_UTF8).lstrip().partition(b"\n")
        if line.startswith(b"{") and (
            (not is_whole and len(head) >= _HEAD_BYTES) or self._has_text(line)
        ):
            return functools.partial(self._lines, self._of_json, ratio)
        is_text = not given and formats.is_plain_text(self.data, head)
        return functools.partial(self._lines, bytes.decode, ratio) if is_text else self._table

    @property
    def _head(self) -> tuple[bytes, float | None]:
        """Its first bytes, and if it is compressed about how many times larger it really is."""
        with storage.open_binary(self.data) as file:
            stored = file.read(_HEAD_BYTES)
        raw, chunks = io.BufferedReader(io.BytesIO(stored)), list[bytes]()
        if (stream := decompressed(raw)) is raw:
            return stored, None
        with contextlib.suppress(OSError, EOFError, zlib.error):  # The head ends in mid-stream.
            while len(chunks) < _MOST_OF_A_HEAD // 2**13 and (chunk := stream.read1(2**13)):  # type: ignore[attr-defined]
                chunks.append(chunk)
        return (head := b"".join(chunks)), max(len(head), 1) / len(stored)

    def _column_in(self, names: Iterable[str]) -> str | None:
        return next((name for name in self.options.columns or _COLUMNS if name in names), None)

    def _has_text(self, line: bytes) -> bool:
        try:
            return self._column_in(json.loads(line)) is not None
        except (ValueError, RecursionError):
            return False

    def _of_json(self, line: bytes) -> Any:
        record = json.loads(line)
        if not isinstance(record, dict) or (column := self._column_in(record)) is None:
            raise ValueError(f"it has no {quoted((self.options.columns or _COLUMNS)[0])}")
        if isinstance(text := record[column], str) and not text.isascii():
            # JSON can spell half of a surrogate pair, as text cut from the web does. UTF-8 cannot.
            return text.encode(errors="ignore").decode()
        return text

    def _lines(
        self, parse: Callable[[bytes], Any], ratio: float | None, part: Part
    ) -> Iterator[Block]:
        def read(start: int, data: bytes, bounds: np.ndarray, places: np.ndarray) -> Documents:
            values = []
            spans = zip(bounds[places].tolist(), bounds[places + 1].tolist(), strict=True)
            for line in (data[a : b - 1].removeprefix(codecs.BOM_UTF8) for a, b in spans):
                try:
                    if line.strip():
                        values.append(parse(line.removesuffix(b"\r")))
                except (ValueError, RecursionError) as error:
                    where = f"the line {quoted(line[:200].decode(errors='replace'))}"
                    hint = ", so it may need --encoding" if isinstance(error, UnicodeError) else ""
                    raise ValueError(f"{where}, after byte {start:,}: {error}{hint}") from None
            return _as_documents(values)

        size = self.size or 0
        start, end = part.bounds(size) if ratio is None else (part.start, 2**62)
        with storage.open_binary(self.data) as raw:
            file = decompressed(raw)
            if start:
                # The line that is under way there belongs to what came before.
                raw.seek(start - 1) if ratio is None else _skip(file, start - 1)
                start += len(_rest_of_the_line(file)) - 1
            while start < end and (data := file.read(min(BLOCK_BYTES, end - start))):
                data += b"" if data.endswith(b"\n") else _rest_of_the_line(file)
                breaks = np.flatnonzero(np.frombuffer(data, np.uint8)[:-1] == ord("\n"))
                # Where each line starts, as if the last too ended in a line break.
                bounds = np.concatenate([[0], breaks + 1, [len(data) + (data[-1:] != b"\n")]])
                if ratio is not None:
                    own = part.of_block(start, len(bounds) - 1)
                    bounds = bounds[own.start : own.stop + 1]
                share = (bounds[-1] - bounds[0]) / (size * (ratio or 1))
                yield Block(
                    start, np.diff(bounds), functools.partial(read, start, data, bounds), share
                )
                start += len(data)

    def _parquet(self, part: Part) -> Iterator[Block]:
        import pyarrow.parquet

        with storage.open_binary(self.data) as stream:
            file = pyarrow.parquet.ParquetFile(stream, buffer_size=2**20, pre_buffer=False)
            if (column := self._column_in(file.schema_arrow.names)) is None:
                yield from self._table(part)
                return
            (start, end), rows = part.bounds(file.metadata.num_rows), file.metadata.num_rows
            waiting, count, size = [], 0, 0
            for array in _arrays_in(file, column, start, end):
                waiting.append(array)
                count, size = count + len(array), size + array.nbytes
                if size >= BLOCK_BYTES or start + count == end:
                    yield _block_of_arrow(start, pyarrow.chunked_array(waiting), count / rows)
                    start, waiting, count, size = start + count, [], 0, 0

    def _table(self, part: Part) -> Iterator[Block]:
        options, notices = self.options, []  # type: ignore[var-annotated]
        if not options.columns and not any(options.templates):
            names = formats.open_table(formats.parts_of(self.data)[0], options).names
            options = dataclasses.replace(options, columns=self._column_in(names))  # type: ignore[arg-type]
        examples = itertools.islice(read_examples(self.data, options, notices), part.start, None)
        start = part.start
        while True:
            texts, size = [], 0
            for inputs, (text, *_) in examples:
                if inputs is not None:
                    raise UsageError(
                        f"An objective makes inputs and targets from plain text, and "
                        f"{self.name} has two columns. Choose one with --columns."
                    )
                texts.append(text)
                if (size := size + len(text) + 1) >= BLOCK_BYTES:
                    break
            if not texts:
                break
            yield _block_of_texts(start, texts[part.of_block(start, len(texts))], None)
            start += len(texts)
        for notice in (each for each in notices if each not in self._logged):
            self._logged.add(notice)
            log.log(*notice)

    @functools.cached_property
    def _logged(self) -> set[Any]:
        return set()

    @contextlib.contextmanager
    def _naming_damage(self) -> Iterator[None]:
        try:
            yield
        except UsageError:
            raise
        except (OSError, EOFError, zlib.error, ValueError, NotImplementedError) as error:
            advice = "Mend it or fetch it again, or empty it to go on without it."
            if storage.may_pass(error):
                advice = "That may pass, so run the same command again."
            cause = str(error).rstrip(". ")
            raise UsageError(f"{self.name} cannot be read: {cause}. {advice}") from None


def _is_plain_utf8(head: bytes) -> bool:
    """Whether a file's first bytes are UTF-8, whose lines end in a line feed."""
    try:
        head.decode()
    except UnicodeDecodeError as error:
        if error.start < len(head) - 3:  # The last character may be cut short.
            return False
    return b"\0" not in head and (b"\n" in head or b"\r" not in head)


def _skip(file: IO[bytes], count: int) -> None:
    while count and (data := file.read(min(count, BLOCK_BYTES))):
        count -= len(data)


def _rest_of_the_line(file: IO[bytes]) -> bytes:
    if len(rest := file.readline(limits.DOCUMENT.most + 1)) > limits.DOCUMENT.most:
        raise ValueError(f"a line is over the limit of {limits.DOCUMENT.most:,} bytes")
    return rest


def _as_documents(values: Sequence[Any]) -> Documents:
    """Takes a column's values, of which a null is no document."""
    values = [value for value in values if value is not None]
    if all(type(value) is str for value in values):
        return values
    if all(type(value) is list for value in values):
        ids = np.array(list(itertools.chain.from_iterable(values)) or np.zeros(0, np.int64))
        if ids.ndim == 1 and ids.dtype.kind == "i":
            return Ids(ids, np.array(list(map(len, values))))
    odd = next((value for value in values if type(value) is not str), None)
    raise ValueError(f"a document is {quoted(odd)}, and each must be text, or each a list of ids")


def _arrays_in(file: Any, column: str, start: int, end: int) -> Iterator[Any]:
    """Yields some rows of a Parquet file's column, and reads only the row groups that have them."""
    row = 0
    for group in range(file.num_row_groups):
        if row + (count := file.metadata.row_group(group).num_rows) <= start:
            row += count
            continue
        for batch in file.iter_batches(_PARQUET_ROWS, [group], [column], use_threads=False):
            if row >= end:
                return
            if row + len(batch) > start:
                yield batch.column(0)[max(0, start - row) : end - row]
            row += len(batch)


def _block_of_arrow(start: int, column: Any, share: float) -> Block:
    import pyarrow.compute

    if not pyarrow.types.is_integer(getattr(column.type, "value_type", pyarrow.null())):
        documents = _as_documents(column.to_pylist())
        assert isinstance(documents, list)
        return _block_of_texts(start, documents, share)
    lengths = pyarrow.compute.list_value_length(column).fill_null(0).to_numpy().astype(np.int64)
    ids = Ids(pyarrow.compute.list_flatten(column).fill_null(0).to_numpy(), lengths)
    return block_of_ids(start, ids, share)


def _block_of_texts(start: int, texts: list[str], share: float | None) -> Block:
    sizes = np.fromiter(map(len, texts), np.int64, len(texts)) + 1
    return Block(start, sizes, lambda places: [texts[place] for place in places.tolist()], share)
