"""The parts of the benchmark on data files of a million rows and of ten million."""

import csv
import itertools
import json
import os
import pathlib
import statistics
import sys
import tempfile
from typing import Any

from contenders import show
from entrants import Entrants
from whole_commands import output_of

_ROWS = 10**6
_TURNS = 3
# Of SentencePiece's own time. The second is a tenth of the first.
_MAX_FIRST_TIME, _MAX_SECOND_TIME = 2.0, 0.2
_MAX_MEMORY_GROWTH = 1.1
_WORKER = pathlib.Path(__file__).with_name("first_batch.py")


def million_rows(entrants: Entrants, data: pathlib.Path) -> None:
    """Times `train` up to its first batch, beside SentencePiece alone on the same texts."""
    misses = []
    for kind in ("Banking77", "NTREX"):
        file = write_rows(entrants.folder / "million.csv", data, kind, _ROWS)
        turns = []
        for _ in range(_TURNS):
            with tempfile.TemporaryDirectory(dir=entrants.folder) as cache:
                sides = ("sentencepiece", "train", "train")
                turns.append([_run(side, entrants, file, cache)["seconds"] for side in sides])
        alone, first, second = zip(*turns, strict=True)
        show(f"A million rows like {kind}'s to the first batch: SentencePiece alone", first, alone)
        show("The same, the second time", second, alone)
        for seconds, most in ((first, _MAX_FIRST_TIME), (second, _MAX_SECOND_TIME)):
            if (ratio := statistics.median(seconds) / statistics.median(alone)) > most:
                misses.append(f"{kind} takes {ratio:.2f} of SentencePiece's time, above {most}.")
    if misses:
        raise SystemExit(" ".join(misses))


def ten_million_rows(entrants: Entrants, data: pathlib.Path) -> None:
    """Compares the peak memory of `train`, up to its first batch, on two sizes of file."""
    peaks = []
    for rows in (10 * _ROWS, _ROWS):
        file = write_rows(entrants.folder / "rows.csv", data, "Banking77", rows)
        with tempfile.TemporaryDirectory(dir=entrants.folder) as cache:
            peaks.append(_run("train", entrants, file, cache)["megabytes"])
    growth = peaks[0] / peaks[1]
    figures = f"{peaks[0]:,.0f} MB | {peaks[1]:,.0f} MB | {growth:.2f} times the memory"
    print(f"| Peak memory to the first batch of ten million rows: a million | {figures} |")
    if growth > _MAX_MEMORY_GROWTH:
        raise SystemExit(f"Ten times the rows take more than {_MAX_MEMORY_GROWTH} times as much.")


def write_rows(path: pathlib.Path, data: pathlib.Path, kind: str, count: int) -> pathlib.Path:
    """Repeats a data set, and numbers each sentence so that none is there twice. Labels repeat."""
    if kind == "Banking77":
        with open(data / "banking77/train.csv", newline="", encoding="utf-8") as file:
            pairs = [(text.strip(), label) for text, label in list(csv.reader(file))[1:]]
        rows = ((f"{a} {n}", b) for n, (a, b) in enumerate(itertools.cycle(pairs)))
    else:
        files = (data / f"ntrex/newstest2019.{code}.txt" for code in ("en", "de"))
        pairs = list(zip(*(file.read_text("utf-8").splitlines() for file in files), strict=True))
        rows = ((f"{a} {n}", f"{b} {n}") for n, (a, b) in enumerate(itertools.cycle(pairs)))
    with open(path, "w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(("inputs", "targets"))
        writer.writerows(itertools.islice(rows, count))
    return path


def _run(side: str, entrants: Entrants, file: pathlib.Path, cache: str) -> Any:
    os.environ["MTF_MODEL_CACHE"] = cache
    return json.loads(output_of([sys.executable, _WORKER, side, entrants.model, file]))
