"""Reads Parquet and Arrow files, and Arrow tables in memory."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from mtf_model.data.files.table import BATCH_ROWS, Batch, Table
from mtf_model.errors import UsageError
from mtf_model.io.text import ByteFile

PARQUET, _ARROW_FILE, _ARROW_STREAM = b"PAR1", b"ARROW1", b"\xff\xff\xff\xff"
STARTS = (PARQUET, _ARROW_FILE, _ARROW_STREAM)


def read_arrow(file: ByteFile) -> Table:
    form = "Parquet" if file.start.startswith(PARQUET) else "Arrow"
    parts = _schema_and_batches(file, form)
    return ArrowTable(file.path, form, next(parts), parts)


class ArrowTable(Table):
    """A table of Arrow's record batches, of which only the chosen columns are converted."""

    has_padded_objects = True

    def __init__(self, name: str, form: str, schema: Any, batches: Iterable[Any]) -> None:
        self._class_names = _class_names(schema.metadata or {})
        # pandas saves an index that is not a plain range as one more column.
        names = ["" if name.startswith("__index_level_") else name for name in schema.names]
        super().__init__(name, form, names, _numbered(batches), unit="row")

    def cells(self, batch: Batch, place: int, required: bool = True) -> list[Any]:
        column = batch.rows.column(place)
        if column.type == "float32":
            # Widening would turn 0.1 into 0.10000000149011612.
            return [text and float(text) for text in column.cast("string").to_pylist()]
        classes = self._class_names.get(self.names[place])
        return named_classes(column.to_pylist(), classes) if classes else column.to_pylist()


def named_classes(numbers: Iterable[Any], names: Sequence[str]) -> list[str | None]:
    """Returns the names of a Hugging Face `ClassLabel`'s numbers, in which -1 is no label."""
    return list(map(dict(enumerate(names)).get, numbers))


def _class_names(metadata: Mapping[bytes, bytes]) -> dict[str, list[str]]:
    try:
        features = json.loads(metadata[b"huggingface"])["info"]["features"]
        return {
            name: list(feature["names"])
            for name, feature in features.items()
            if isinstance(feature, dict) and feature.get("_type") == "ClassLabel"
        }
    except (ValueError, LookupError, TypeError, AttributeError):
        return {}


def _numbered(batches: Iterable[Any]) -> Iterator[Batch]:
    number = 1
    for whole in batches:
        for start in range(0, whole.num_rows, BATCH_ROWS):
            rows = whole.slice(start, BATCH_ROWS)
            yield Batch(range(number, number + rows.num_rows), rows)
            number += rows.num_rows


def _schema_and_batches(file: ByteFile, form: str) -> Iterator[Any]:
    import pyarrow
    import pyarrow.parquet

    with file.open_seekable() as stream:
        try:
            if file.start.startswith(PARQUET):
                reader = pyarrow.parquet.ParquetFile(stream, buffer_size=2**20, pre_buffer=False)
                yield reader.schema_arrow
                yield from reader.iter_batches(16 * BATCH_ROWS, use_threads=False)
            elif file.start.startswith(_ARROW_FILE):
                reader = pyarrow.ipc.open_file(stream)
                yield reader.schema
                yield from map(reader.get_batch, range(reader.num_record_batches))
            else:
                reader = pyarrow.ipc.open_stream(stream)
                yield reader.schema
                yield from reader
        except pyarrow.ArrowException as error:
            raise UsageError(
                f"{file.path} cannot be read as {form}: {error} Is the file whole?"
            ) from None
