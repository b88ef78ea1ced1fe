"""Times mtf_model beside the original on T5-Small in float32, taking turns on the same cores."""

import argparse
import contextlib
import json
import os
import pathlib
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from typing import Any

HERE = pathlib.Path(__file__).parent
LEAST_RATIOS = {"train": 1.5, "decode": 2.0}
WARM_UP_TURNS = 3


@contextlib.contextmanager
def contender(
    python: str, script: str, workload: str, model_dir: str
) -> Iterator[subprocess.Popen]:
    with tempfile.TemporaryFile("w+") as errors:
        command = [python, str(HERE / script), workload, model_dir]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": errors}
        with subprocess.Popen(command, text=True, **pipes) as process:
            try:
                yield process
            finally:
                if process.poll():
                    errors.seek(0)
                    print(errors.read()[-4000:], file=sys.stderr)


def turn(process: subprocess.Popen) -> dict[str, Any]:
    print(file=process.stdin, flush=True)
    line = process.stdout.readline()
    if not line:
        raise SystemExit(f"{process.args} ended with status {process.wait()}.")
    return json.loads(line)


def compare(workload: str, flags: argparse.Namespace, model_dir: str) -> float:
    with (
        contender(flags.our_python, "ours.py", workload, model_dir) as ours,
        contender(flags.original_python, "original.py", workload, model_dir) as original,
    ):
        turns = [(turn(ours), turn(original)) for _ in range(WARM_UP_TURNS + flags.turns)]
    if workload == "decode" and any(a["result"] != b["result"] for a, b in turns):
        raise SystemExit("The two decoded different tokens.")
    pairs = [(a["seconds"], b["seconds"]) for a, b in turns[WARM_UP_TURNS:]]
    ratios = [theirs / our for our, theirs in pairs]
    our, theirs = (statistics.median(side) for side in zip(*pairs, strict=True))
    print(
        f"{workload}: ours {our:.2f} s, the original {theirs:.2f} s, ratio "
        f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
    )
    return statistics.median(ratios)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--original_python", required=True)
    parser.add_argument("--our_python", default=sys.executable)
    parser.add_argument("--turns", type=int, default=9)
    flags = parser.parse_args()

    with tempfile.TemporaryDirectory() as model_dir:
        importing = ["-m", "mtf_model", "import", "google-t5/t5-small", "--model_dir", model_dir]
        subprocess.run([flags.our_python, *importing], check=True)
        # Both contenders are given ids, so the directory keeps no vocabulary.
        for name in ("mtf_model.json", "spiece.model"):
            os.remove(os.path.join(model_dir, name))
        short = [w for w, least in LEAST_RATIOS.items() if compare(w, flags, model_dir) < least]
    if short:
        raise SystemExit(f"Below the ratios {LEAST_RATIOS}: {short}")


if __name__ == "__main__":
    main()
