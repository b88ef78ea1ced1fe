"""Reads examples from data files, and from data in memory."""

from collections.abc import Iterator

from mtf_model.data.files import examples
from mtf_model.data.files.columns import Columns, Example
from mtf_model.data.files.paths import Files, Parallel, list_files, paths_in
from mtf_model.data.files.reading import Reading

__all__ = ["Files", "Parallel", "list_files", "paths_in", "read_examples"]


def read_examples(files: Files, columns: Columns | None) -> Iterator[Example]:
    """Yields the files' examples. `examples.read_examples` takes every other setting too."""
    return examples.read_examples(files, Reading(columns))
