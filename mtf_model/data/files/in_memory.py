"""Reads lists, generators, DataFrames and Hugging Face datasets, without their libraries."""

import itertools
import os
import pickle
import re
import weakref
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from mtf_model.data.files.headers import Expected
from mtf_model.data.files.records import table_of
from mtf_model.data.files.structured import ArrowTable, named_classes
from mtf_model.data.files.table import BATCH_ROWS, Batch, Grid, Table, in_batches
from mtf_model.errors import UsageError
from mtf_model.io.storage import temporary_copy

_LIKE_A_PATH = re.compile(r"(\S*/.*|\S*)\.[A-Za-z*]\S*|\S*/\S*\*\S*")


def is_in_memory(source: Any) -> bool:
    """Whether a source holds rows, and not the paths of files."""
    if isinstance(source, str | bytes | os.PathLike):
        return False
    if not isinstance(source, list | tuple):
        return isinstance(source, Iterable) or callable(source) or hasattr(source, "to_batches")
    if not source or any(isinstance(item, str | os.PathLike) for item in source[:BATCH_ROWS]):
        return False
    return not _are_paths(source)


def _are_paths(items: Any) -> bool:
    """Whether sequences hold paths, as a list of parallel files does, and not examples' texts."""
    if not all(isinstance(item, list | tuple) for item in items[:BATCH_ROWS]):
        return False
    sides = [side for item in items[:BATCH_ROWS] for side in item]
    if any(isinstance(side, os.PathLike) for side in sides):
        return True
    if sides and all(isinstance(side, list | tuple) for side in sides):
        return _are_paths(sides)
    return all(
        isinstance(side, str) and (looks_like_a_path(side) or os.path.isfile(side))
        for side in sides
    )


def looks_like_a_path(text: str) -> bool:
    return bool(_LIKE_A_PATH.fullmatch(text[:4096]))


def is_a_table(source: Any) -> bool:
    """Whether a source is a DataFrame, an Arrow table or a Hugging Face dataset."""
    return any(hasattr(source, name) for name in ("itertuples", "to_batches", "features"))


def name_of(source: Any) -> str:
    return f"the {source.kind if isinstance(source, _Spooled) else type(source).__name__}"


def rereadable(source: Any) -> Any:
    """Returns a source that can be read many times, which for a generator is a copy on disk."""
    return _Spooled(source) if isinstance(source, Iterator) else source


def read_in_memory(source: Any, expected: Expected) -> Table:
    name = name_of(source)
    if callable(source) and not isinstance(source, Iterable):
        source = source()
    if hasattr(source, "itertuples"):  # pandas
        rows = enumerate(source.itertuples(index=False, name=None), 1)
        names = list(map(str, source.columns))
        return _from_arrow(Grid(name, "rows", names, in_batches(rows), unit="row"))
    if hasattr(source, "to_arrow"):  # Polars
        source = source.to_arrow()
    if hasattr(source, "to_batches"):
        return ArrowTable(name, "rows", source.schema, source.to_batches())
    if isinstance(source, Mapping):
        return _of_columns(name, source)
    if not isinstance(source, Iterable):
        raise UsageError(f"{name} gave {source!r}. Have it return or yield the rows.")
    if isinstance(source, set | frozenset):
        raise UsageError(f"{name} has no order, so a run on it could not be repeated. Sort it.")
    if hasattr(source, "with_format") and hasattr(source, "features"):
        return _from_arrow(_of_rows(name, _rows_of_dataset(source), expected))
    return _of_rows(name, iter(source), expected)


def _from_arrow(table: Table) -> Table:
    """Marks a table of a library that keeps its nested objects in Arrow, or reads them from it."""
    table.has_padded_objects = True
    return table


def _of_rows(name: str, rows: Iterator[Any], expected: Expected) -> Table:
    first = list(itertools.islice(rows, 1))
    rows = itertools.chain(first, rows)
    if first and isinstance(first[0], str | os.PathLike) and os.path.isfile(first[0]):
        raise UsageError(f"{name} gives the path {first[0]!r} as a row. Give files in a list.")
    if first and hasattr(first[0], "_asdict"):
        rows = (row._asdict() if hasattr(row, "_asdict") else row for row in rows)
    elif first and hasattr(first[0], "tolist") and not isinstance(first[0], str):
        rows = (row.tolist() if hasattr(row, "tolist") else row for row in rows)
    # A program's first pair is an example unless the program says otherwise.
    stated = Expected(bool(expected.header), expected.names)
    table = table_of(name, "rows", enumerate(rows, 1), stated, "row")
    if not table.has_names and len(table.names) == 2:
        pairs = _only_pairs(table)
        return Grid(name, "pairs", ["inputs", "targets"], pairs, None, "row", table.settings)
    return table


def _only_pairs(table: Table) -> Iterator[Batch]:
    for batch in table.batches:
        for index, row in enumerate(batch.rows):
            if len(row) != 2:
                raise UsageError(
                    f"{table.where(batch, index)} has {len(row)} values, and the first row is a "
                    "pair. Give each row its inputs and its targets."
                )
        yield batch


def _of_columns(name: str, columns: Mapping[Any, Any]) -> Table:
    if any(hasattr(values, "features") for values in columns.values()):
        splits = list(columns)
        raise UsageError(f"{name} holds the splits {splits}. Give one, as in data[{splits[0]!r}].")
    sizes = {
        key: len(values) if hasattr(values, "__len__") and not isinstance(values, str) else None
        for key, values in columns.items()
    }
    if None in sizes.values() or len(set(sizes.values())) > 1:
        raise UsageError(
            f"{name} must hold a list for each column, all of one length, and their lengths are "
            f"{sizes}. Give such lists, or a list with a dict for each row."
        )
    rows = enumerate(zip(*columns.values(), strict=True), 1)
    return Grid(name, "columns", list(map(str, columns)), in_batches(rows), unit="row")


def _rows_of_dataset(dataset: Any) -> Iterator[dict[str, Any]]:
    """Yields a Hugging Face dataset's rows, with each class's name in place of its number."""
    features = dataset.features or {}
    classes = {key: kind.names for key, kind in features.items() if hasattr(kind, "int2str")}
    # Dropping the format would drop a transform too, which is part of the data.
    is_transformed = getattr(dataset, "format", {}).get("type") == "custom"
    for batch in (dataset if is_transformed else dataset.with_format(None)).iter(BATCH_ROWS):
        columns = [
            named_classes(values, classes[key]) if key in classes and not is_transformed else values
            for key, values in batch.items()
        ]
        yield from (dict(zip(batch, row, strict=True)) for row in zip(*columns, strict=True))


class _Spooled:
    """The rows of a generator, in a temporary file that lasts as long as this does."""

    def __init__(self, rows: Iterator[Any]) -> None:
        self.kind = type(rows).__name__
        self._file = temporary_copy(map(self._pickled, rows), f"the {self.kind}", named=True)
        weakref.finalize(self, self._file.close)

    def __iter__(self) -> Iterator[Any]:
        with open(self._file.name, "rb") as file:
            while file.peek(1):
                yield pickle.load(file)

    def _pickled(self, row: Any) -> bytes:
        try:
            return pickle.dumps(row._asdict() if hasattr(row, "_asdict") else row)
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            raise UsageError(
                f"A row of the {self.kind} cannot be copied ({error}). Yield pairs or dicts."
            ) from None
