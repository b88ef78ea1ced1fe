"""Prints the seconds and peak megabytes that one side needs for a CSV file's rows.

Usage: first_batch.py train|sentencepiece MODEL_DIR FILE [FLAG ...]
"""

import csv
import gc
import itertools
import json
import os
import pathlib
import sys
import tempfile
import time
from collections.abc import Iterator
from typing import Any
from unittest import mock

import workloads

_BLOCK = 2**14


class _FirstBatchError(BaseException):
    """Ends the command at its first batch."""


def train(model_dir: str, file: str, *flags: str) -> float:
    """Times `mtf-model train` to its first batch. A run on 100 rows does the imports beforehand."""
    from mtf_model import cli
    from mtf_model.compat import lazy_imports

    def seconds_for(data: Any) -> float:
        command = ["train", "--model_dir", folder / "run", "--pretrained", model_dir]
        command += ["--data", data, *(flags or ("--steps", 100))]
        sys.argv[1:] = map(str, command)
        start = time.perf_counter()
        try:
            status = cli.main()
        except _FirstBatchError:
            return time.perf_counter() - start
        raise SystemExit(f"The command ended with status {status} before a batch.")

    def first_only(stream: Any, position: Any) -> Iterator[Any]:
        next(batches(stream, position))
        raise _FirstBatchError

    lazy_imports.load_on_demand()  # As the command does, before anything imports TensorFlow.
    import mtf_model.data.stream

    batches = mtf_model.data.stream.Stream.batches
    with (
        tempfile.TemporaryDirectory() as name,
        mock.patch("mtf_model.data.stream.Stream.batches", first_only),
    ):
        folder = pathlib.Path(name)
        with open(folder / "start.csv", "w", newline="", encoding="utf-8") as start:
            csv.writer(start).writerows(itertools.islice(_rows(file), 101))
        seconds_for(folder / "start.csv")
        return seconds_for(file)


def sentencepiece(model_dir: str, file: str) -> float:
    """Times encoding both columns on all cores, from memory, with nothing kept or collected."""
    import sentencepiece

    encode = sentencepiece.SentencePieceProcessor(f"{model_dir}/spiece.model").encode
    texts = [text for row in itertools.islice(_rows(file), 1, None) for text in row]
    blocks = [texts[first : first + _BLOCK] for first in range(0, len(texts), _BLOCK)]
    gc.disable()
    start = time.perf_counter()
    for block in blocks:
        encode(block, num_threads=len(os.sched_getaffinity(0)))
    return time.perf_counter() - start


def _rows(file: str) -> Iterator[list[str]]:
    with open(file, newline="", encoding="utf-8") as lines:
        yield from csv.reader(lines)


if __name__ == "__main__":
    seconds = {"train": train, "sentencepiece": sentencepiece}[sys.argv[1]](*sys.argv[2:])
    megabytes = workloads.peak() * 1024 / 1e6
    print(json.dumps({"seconds": seconds, "megabytes": megabytes}))
