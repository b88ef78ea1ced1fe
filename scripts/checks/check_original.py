#!/usr/bin/env python
"""Has t5 0.9.4 score with directories that we wrote, and compares its scores with ours.

The original runs in .venv-original, which `scripts/benchmark` makes. The last directory is the
1 GB model of check_shards.py, which four hosts save in slices.
"""

import argparse
import contextlib
import json
import pathlib
import subprocess
import sys
import tempfile
import types

sys.path.insert(0, str(pathlib.Path(__file__).parents[2] / "tests"))

from processes import Process, reserved_address

INPUTS, TARGETS = ["a1", "a12 and more"], ["b1", "not it"]
LENGTH, HOSTS, MAX_APART = 16, 4, 1e-4
TRAIN = "train --data {data} --steps 2"
TINY = f"{TRAIN} --gin_file t5.1.0.tiny"
COMMANDS = {
    "A new model, with the defaults": TINY,
    "T5.1.1, at a constant rate": f"{TRAIN} --gin_file t5.1.1.tiny --learning_rate 0.001",
    "A language model": f"{TINY} --model_type delimited_lm",
    "Checkpoints in bfloat16": f"{TINY} --checkpoint_dtype bfloat16",
    "Two stages": f"{TINY} --pipeline_stages 2",
    "The estimator runtime": f"{TINY} --runtime estimator",
    "Flan-T5-Small, imported": "import google/flan-t5-small",
    "T5-Small, fine-tuned": f"{TRAIN} --pretrained google-t5/t5-small",
    "Four hosts": f"{TRAIN} --gin_file t5.1.0.base --gin_param num_layers=16 --batch_size 2 "
    f"--mesh_shape model:{HOSTS} --hosts {HOSTS}",
}


def print_the_originals_scores(folder: pathlib.Path, model_type: str) -> None:
    # t5.models imports torch for a model that is not used here.
    sys.modules["t5.models.hf_model"] = types.SimpleNamespace(HfPyTorchModel=None)
    import seqio
    import t5.models

    record = json.loads((folder / "mtf_model.json").read_text())["vocabulary"]["targets"]
    if record["kind"] == "bytes":
        vocabulary = seqio.ByteVocabulary()
    else:
        pieces = str(folder / "spiece.model")
        vocabulary = seqio.SentencePieceVocabulary(pieces, record["extra_ids"])
    model = t5.models.MtfModel(
        str(folder),
        None,
        batch_size=2,
        sequence_length=LENGTH,
        model_type=model_type,
        # With the texts, its `score` fails on any directory.
        extra_gin_bindings=["save_scores.save_example_text = False"],
    )
    scores = model.score(INPUTS, TARGETS, vocabulary=vocabulary)
    print(json.dumps([float(score) for score in scores]))


def write(folder: pathlib.Path, arguments: list[str]) -> None:
    command = [sys.executable, "-m", "mtf_model", *arguments, "--model_dir", folder]
    with reserved_address() as address, contextlib.ExitStack() as stack:
        places = [["--coordinator", address, "--host_index", host] for host in range(HOSTS)]
        flags = places if "--hosts" in arguments else [[]]
        for process in [stack.enter_context(Process(*command, *own)) for own in flags]:
            if process.wait():
                sys.exit(process.output())


def distance(folder: pathlib.Path, original: str, model_type: str) -> float:
    """Returns the largest relative difference between the original's scores and ours."""
    from mtf_model import MtfModel

    command = [original, __file__, "--score", str(folder), model_type]
    theirs = subprocess.run(command, capture_output=True, text=True, check=False)
    if theirs.returncode:
        print(theirs.stderr[-2000:], file=sys.stderr)
        return float("inf")
    ours, _ = MtfModel(folder, batch_size=2, sequence_length=LENGTH).score(INPUTS, TARGETS)
    pairs = zip(json.loads(theirs.stdout.splitlines()[-1]), ours, strict=True)
    return max(abs(a / b - 1) for a, b in pairs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--original", default=".venv-original/bin/python", help="its Python")
    parser.add_argument("--score", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.score:
        return print_the_originals_scores(pathlib.Path(arguments.score[0]), arguments.score[1])
    print("| Directory | The scores differ by |\n|---|---|")
    distances = []
    for name, command in COMMANDS.items():
        with tempfile.TemporaryDirectory() as temporary:
            data, folder = pathlib.Path(temporary, "train.csv"), pathlib.Path(temporary, "model")
            data.write_text("inputs,targets\n" + "".join(f"a{n},b{n}\n" for n in range(20)))
            write(folder, [word.format(data=data) for word in command.split()])
            model_type = "delimited_lm" if "delimited_lm" in command else "bitransformer"
            distances.append(distance(folder, arguments.original, model_type))
        print(f"| {name} | {distances[-1]:.1e} |", flush=True)
    sys.exit(0 if max(distances) < MAX_APART else f"A difference is above {MAX_APART}.")


if __name__ == "__main__":
    main()
