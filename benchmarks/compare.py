"""Times mtf_model beside its peers on T5-Small, taking turns on the same cores."""

import argparse
import os
import pathlib
import subprocess
import sys
import tempfile
from typing import Any

from contenders import in_turns, show, started

NAME = "google-t5/t5-small"
# The matrix products of one step of the training workload, as `mtf-model plan` counts them.
TRAIN_FLOPS = 200_722_612_224


class Benchmark:
    def __init__(self, folder: pathlib.Path, turns: int) -> None:
        self._folder, self._turns = folder, turns
        self._model, self._converted = folder / "model", folder / "ctranslate2"
        importing = ["-m", "mtf_model", "import", NAME, "--model_dir", self._model]
        subprocess.run([sys.executable, *importing], check=True)
        # The workloads are given as ids, so the directory keeps no vocabulary.
        (self._model / "mtf_model.json").unlink()
        (self._model / "spiece.model").rename(folder / "spiece.model")

    def train(self) -> None:
        commands = {
            "ours": self._ours("train", "float32"),
            "original": self._original("train"),
            "transformers": self._transformers("train", "float32"),
            "limit": self._ours("products", "float32"),
        }
        ours, original, transformers, limit = in_turns(commands, self._turns).values()
        _check_losses(ours, transformers)
        show("Train step, float32: the original", ours.seconds, original.seconds)
        show("Train step, float32: transformers", ours.seconds, transformers.seconds)
        show(
            "Train step, float32: the limit",
            ours.seconds,
            [TRAIN_FLOPS / rate for rate in limit.values("result")],
        )
        peaks = ([contender.replies[-1]["peak"] / 2**20] for contender in (ours, original))
        show("Peak memory in training: the original", *peaks, unit="GiB")
        show("Start to first step: the original", [ours.start_up], [original.start_up])
        with started(commands["ours"]) as again:
            show("The same, the second time", [again.start_up], [original.start_up])

    def train_bfloat16(self) -> None:
        commands = {
            "ours": self._ours("train", "bfloat16"),
            "transformers": self._transformers("train", "bfloat16"),
        }
        ours, transformers = in_turns(commands, self._turns).values()
        _check_losses(ours, transformers)
        show("Train step, bfloat16: transformers", ours.seconds, transformers.seconds)

    def decode(self) -> None:
        commands = {
            "ours": self._ours("decode", "float32"),
            "original": self._original("decode"),
            "float32": self._ctranslate2("decode", "float32"),
            "bfloat16": self._ours("decode", "bfloat16"),
            "int8": self._ctranslate2("decode", "int8"),
        }
        ours, original, float32, bfloat16, int8 = in_turns(commands, self._turns).values()
        _check_outputs(ours, original, float32)
        show("Greedy decoding, float32: the original", ours.seconds, original.seconds)
        show("Greedy decoding, float32: CTranslate2", ours.seconds, float32.seconds)
        show("Greedy decoding, bfloat16: CTranslate2 in int8", bfloat16.seconds, int8.seconds)

    def short(self) -> None:
        commands = {
            "ours": self._ours("short", "float32"),
            "theirs": self._ctranslate2("short", "float32"),
        }
        ours, theirs = in_turns(commands, self._turns).values()
        _check_outputs(ours, theirs)
        show("One short `generate`: CTranslate2", ours.seconds, theirs.seconds)

    def _ours(self, workload: str, precision: str) -> list[Any]:
        return [sys.executable, "ours.py", workload, self._model, precision]

    def _original(self, workload: str) -> list[Any]:
        return [_python("original"), "original.py", workload, self._model]

    def _transformers(self, workload: str, precision: str) -> list[Any]:
        return [_python("transformers"), "with_transformers.py", workload, NAME, precision]

    def _ctranslate2(self, workload: str, precision: str) -> list[Any]:
        if not self._converted.exists():
            converter = [_python("transformers"), "-m", "ctranslate2.converters.transformers"]
            subprocess.run(
                [*converter, "--model", NAME, "--output_dir", self._converted], check=True
            )
            (self._folder / "spiece.model").rename(self._converted / "spiece.model")
        return [_python("ctranslate2"), "with_ctranslate2.py", workload, self._converted, precision]


def _python(peer: str) -> pathlib.Path:
    return pathlib.Path(__file__).parents[1] / f".venv-{peer}/bin/python"


def _check_outputs(ours: Any, *others: Any) -> None:
    if any(other.values("result") != ours.values("result") for other in others):
        raise SystemExit("The contenders decoded different tokens.")


def _check_losses(ours: Any, theirs: Any) -> None:
    """Their dropout differs, so the first losses can only be near each other."""
    our, their = (contender.replies[0]["result"] for contender in (ours, theirs))
    if abs(our / their - 1) > 0.1:
        raise SystemExit(f"The first losses differ: {our} and {their}.")


def main() -> None:
    parts = [name for name in vars(Benchmark) if not name.startswith("_")]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=7)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.environ["MTF_MODEL_CACHE"] = f"{folder}/cache"
        benchmark = Benchmark(pathlib.Path(folder), flags.turns)
        print("| Work: the other side | Ours | Theirs | Ratio |\n|---|---|---|---|")
        for part in flags.only:
            getattr(benchmark, part)()


if __name__ == "__main__":
    main()
