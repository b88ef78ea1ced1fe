"""A multiple-choice task in lm-evaluation-harness: our model, beside its transformers back end."""

import csv
import json
import os
import pathlib
import random
from collections.abc import Iterable, Mapping
from typing import Any

from contenders import show
from entrants import Command, Entrants, harness, mtf_model
from whole_commands import timed

_NAME = "distilbert/distilgpt2"
_QUESTIONS, _CHOICES, _LEAST_SPEEDUP = 1000, 4, 2.0
# Its default is 1, and "auto" first tries batches of whole contexts.
_THEIR_BATCH_SIZE = 32


def multiple_choice(entrants: Entrants, data: pathlib.Path) -> None:
    """Times whole commands, so loading and compiling count. There are no few-shot examples."""
    os.environ["HF_DATASETS_OFFLINE"] = "1"
    task = write_multiple_choice(entrants.folder, data, _QUESTIONS)
    theirs = harness("--model", "hf", "--device", "cpu", "--batch_size", _THEIR_BATCH_SIZE)
    seconds, found = [], []
    for name, program in (("ours", mtf_model("harness")), ("theirs", theirs)):
        folder = entrants.folder / name
        seconds.append([timed(with_tasks(program, f"pretrained={_NAME}", [task], folder))])
        found.append(results_in(folder)["choices"]["acc,none"])
    show(f"{_QUESTIONS:,} questions in the harness, DistilGPT2: transformers", *seconds)
    print(f"| Its accuracy | {found[0]:.2%} | {found[1]:.2%} | |", flush=True)
    if found[0] != found[1] or seconds[1][0] < _LEAST_SPEEDUP * seconds[0][0]:
        raise SystemExit(
            f"Ours must have the same accuracy, and be {_LEAST_SPEEDUP} times as fast."
        )


def with_tasks(
    program: Command, model_args: str, tasks: Iterable[pathlib.Path], output: pathlib.Path
) -> Command:
    flags = ["--model_args", model_args, "--output_path", output, "--tasks", *tasks]
    return [*program, *map(str, flags)]


def results_in(folder: pathlib.Path) -> dict[str, Any]:
    return json.loads(next(folder.glob("*/results_*.json")).read_text())["results"]


def write_multiple_choice(folder: pathlib.Path, data: pathlib.Path, count: int) -> pathlib.Path:
    """Asks for the intents of Banking77's test requests, each among three wrong ones."""
    with open(data / "banking77/test.csv", newline="", encoding="utf-8") as lines:
        rows = [(text, label.replace("_", " ")) for text, label in list(csv.reader(lines))[1:]]
    chooser, labels, records = random.Random(0), sorted({label for _, label in rows}), []
    for text, label in chooser.sample(rows, count):
        choices = chooser.sample([each for each in labels if each != label], _CHOICES - 1)
        choices.insert(right := chooser.randrange(_CHOICES), label)
        records.append({"text": text.strip(), "choices": choices, "right": right})
    fields = {
        "output_type": "multiple_choice",
        "doc_to_text": "A customer asks the bank: {{text}}\nThe request is about",
        **{"doc_to_choice": "choices", "doc_to_target": "right"},
    }
    return write_task(folder, "choices", records, fields)


def write_task(
    folder: pathlib.Path, name: str, records: Iterable[Any], fields: Mapping[str, Any]
) -> pathlib.Path:
    """Writes a task that reads a local file, and returns the path of its definition."""
    rows, task = folder / f"{name}.jsonl", folder / f"{name}.yaml"
    rows.write_text("".join(f"{json.dumps(record)}\n" for record in records))
    source = {"data_files": {"test": str(rows)}, "cache_dir": str(folder / "datasets")}
    usual = {"task": name, "dataset_path": "json", "dataset_kwargs": source, "test_split": "test"}
    task.write_text(json.dumps({**usual, **fields}))
    return task
