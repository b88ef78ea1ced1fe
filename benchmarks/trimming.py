"""Flan-T5-Small with its vocabulary trimmed to Banking77, beside the whole model."""

import csv
import json
import pathlib
import sys

import sentencepiece
import workloads
from contenders import in_turns, show
from entrants import Entrants, mtf_model
from whole_commands import output_of

_NAME = "google/flan-t5-small"
_MAX_SIZE, _MAX_POINTS_LOST, _LEAST_SPEEDUP = 2 / 3, 1.0, 1.3
_EPOCHS, _TURNS = 0.5, 5
# Decoding is timed on one test request in this many.
_ONE_IN = {"together": 6, "singly": 128}


def trimming(entrants: Entrants, data: pathlib.Path) -> None:
    """Trims to the training file alone, so the test file has words that the corpus lacks."""
    train, test = (data / "banking77" / name for name in ("train.csv", "test.csv"))
    trimmed, whole = sources = [entrants.folder / f"flan-{name}" for name in ("trimmed", "whole")]
    output_of(mtf_model("import", _NAME, "--model_dir", trimmed, "--trim_vocabulary", train))
    output_of(mtf_model("import", _NAME, "--model_dir", whole))
    if _pieces_of(train, trimmed) != _pieces_of(train, whole):
        raise SystemExit("The trimmed vocabulary cuts its own corpus into other tokens.")
    sizes = [sum(file.stat().st_size for file in each.glob("model.ckpt-*")) for each in sources]
    show("Flan-T5-Small's size, trimmed: whole", *([size / 1e6] for size in sizes), unit="MB")

    runs = [_tuned(source, train) for source in sources]
    evaluations = (mtf_model("eval", "--model_dir", run, "--data", test, "--json") for run in runs)
    ours, theirs = (json.loads(output_of(command))["accuracy"] for command in evaluations)
    print(f"| Exact match on Banking77 after tuning | {ours:.2f}% | {theirs:.2f}% | |", flush=True)

    seconds = seconds_to_decode(runs, test, "together")
    show("Decoding its test requests in one call", *seconds)
    show("Decoding them one at a time", *seconds_to_decode(runs, test, "singly"))
    speedup = sorted(slow / fast for fast, slow in zip(*seconds, strict=True))[_TURNS // 2]
    if (
        sizes[0] >= _MAX_SIZE * sizes[1]
        or ours < theirs - _MAX_POINTS_LOST
        or speedup < _LEAST_SPEEDUP
    ):
        raise SystemExit(
            f"The trimmed model must be under {_MAX_SIZE:.2f} of the size, lose at most "
            f"{_MAX_POINTS_LOST} point, and decode {_LEAST_SPEEDUP} times as fast."
        )


def seconds_to_decode(runs: list[pathlib.Path], test: pathlib.Path, how: str) -> list[list[float]]:
    commands = {run.name: [sys.executable, __file__, run, test, how] for run in runs}
    return [each.seconds for each in in_turns(commands, _TURNS).values()]


def _rows_of(file: str | pathlib.Path) -> list[list[str]]:
    with open(file, newline="", encoding="utf-8") as lines:
        return list(csv.reader(lines))[1:]


def _pieces_of(file: pathlib.Path, model_dir: pathlib.Path) -> list[list[str]]:
    vocabulary = sentencepiece.SentencePieceProcessor(str(model_dir / "spiece.model"))
    return vocabulary.encode([text for row in _rows_of(file) for text in row], out_type=str)


def _tuned(source: pathlib.Path, file: pathlib.Path) -> pathlib.Path:
    run = source.with_name(f"{source.name}-tuned")
    precision = "bfloat16" if workloads.has_bfloat16() else "float32"
    flags = ("--pretrained", source, "--data", file, "--epochs", _EPOCHS, "--precision", precision)
    output_of(mtf_model("train", "--model_dir", run, *flags, "--gin_param", "dropout_rate = 0.0"))
    return run


def _decode(model_dir: str, file: str, how: str) -> None:
    """Is a contender, with the defaults of `generate`."""
    from mtf_model import MtfModel, tune_process

    tune_process()
    model, texts = MtfModel(model_dir), [text for text, _ in _rows_of(file)[:: _ONE_IN[how]]]
    calls = [texts] if how == "together" else [[text] for text in texts]
    workloads.Turns().repeat(lambda: sum(len(model.generate(each)) for each in calls))


if __name__ == "__main__":
    _decode(*sys.argv[1:])
