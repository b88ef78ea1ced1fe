"""The parts of the benchmark that time how long a person waits for a first result."""

import pathlib
import subprocess
import tempfile
import time

import workloads
from contenders import show, started
from entrants import NAME, Command, Entrants, mtf_model
from whole_commands import output_of

_TURNS = 5


def first_step(entrants: Entrants, data: pathlib.Path) -> None:
    """Fine-tunes from the Hub's files, which are on disk already, until a step is reported."""
    file = data / "banking77/train.csv"
    lengths = ",".join(f"{side}={n}" for side, n in workloads.TRAIN_LENGTHS.items())
    flags = ("--data", file, "--batch_size", workloads.TRAIN_ROWS, "--sequence_length", lengths)

    def train() -> float:
        with tempfile.TemporaryDirectory(dir=entrants.folder) as folder:
            command = ("train", "--model_dir", folder, "--pretrained", NAME, "--steps", 100)
            return _seconds_to_a_step(mtf_model(*command, *flags, "--log_every", 1))

    entrants.model  # noqa: B018  Downloads the files.
    cold = train()
    script = entrants.transformers("first_step", file)
    _seconds_to_a_step(script)  # Reads its libraries from the disk, as ours have been.
    turns = [(train(), _seconds_to_a_step(script)) for _ in range(_TURNS)]
    show("Command to the first train step, empty cache: transformers", [cold], [turns[0][1]])
    show("The same, the second time: transformers", *zip(*turns, strict=True))


def one_line(entrants: Entrants, _: int) -> None:
    file = entrants.folder / "line.txt"
    file.write_text(f"{workloads.SHORT_TEXT}\n")
    commands = (
        mtf_model("predict", "--model_dir", entrants.model, "--input_file", file),
        entrants.transformers("predict", file),
    )
    seconds: tuple[list[float], ...] = ([], [])
    answers = set()
    for _ in range(1 + _TURNS):
        for command, times in zip(commands, seconds, strict=True):
            start = time.perf_counter()
            answers.add(output_of(command))
            times.append(time.perf_counter() - start)
    if len(answers) > 1:
        raise SystemExit(f"The answers differ: {answers}.")
    ours, theirs = seconds
    show("`predict` of one line, empty cache: transformers", ours[:1], theirs[1:2])
    show("The same, the second time", ours[1:], theirs[1:])


def depth(entrants: Entrants, _: int) -> None:
    def seconds(layers: int) -> float:
        with started(entrants.ours("compiling", "float32", layers)) as contender:
            return contender.replies[0]["seconds"]

    turns = [(seconds(6), seconds(24)) for _ in range(_TURNS)]
    show("Building, lowering and compiling 6 layers: 24 layers", *zip(*turns, strict=True))


def _seconds_to_a_step(command: Command) -> float:
    start, lines = time.perf_counter(), []
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        for line in process.stderr:
            if line.startswith(workloads.FIRST_STEP):
                seconds = time.perf_counter() - start
                process.kill()
                return seconds
            lines.append(line)
    raise SystemExit(f"{command} ended before a step:\n{''.join(lines)[-4000:]}")
