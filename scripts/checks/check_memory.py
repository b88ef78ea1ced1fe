"""Checks that memory stays flat over 5,000 training steps and 1,000 calls of `generate`."""

import argparse
import pathlib
import random
import sys
import tempfile

import psutil

from mtf_model import MtfModel, register_task

# Growth after the warm-up, in which every shape is compiled.
MAX_MEBIBYTES = 30


def resident() -> float:
    return psutil.Process().memory_info().rss / 2**20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runtime", default="xla")
    generator = random.Random(0)

    def text(longest: int) -> str:
        return "".join(generator.choices("abcdef ", k=generator.randint(1, longest))) + "."

    with tempfile.TemporaryDirectory() as scratch:
        data = pathlib.Path(scratch, "data.tsv")
        data.write_text("inputs\ttargets\n" + "".join(f"{text(40)}\tok\n" for _ in range(3000)))
        training: list[float] = []
        model = MtfModel(
            pathlib.Path(scratch, "run"),
            gin_file="t5.1.0.tiny",
            extra_gin_bindings=["num_layers = 1"],
            vocabulary="bytes",
            runtime=parser.parse_args().runtime,
            batch_size=2,
            sequence_length={"inputs": 128, "targets": 16},
            save_checkpoints_steps=250,
            keep_checkpoint_max=2,
            callbacks=[lambda _: training.append(resident())],
        )
        model.train(register_task("lengths", train=data), 5000)
        generating = []
        for _ in range(1000):
            model.generate([text(120) for _ in range(generator.randint(1, 4))])
            generating.append(resident())

    growth = {}
    for name, sizes in (("training", training), ("generating", generating)):
        growth[name] = sizes[-1] - sizes[len(sizes) // 5]
        print(f"{name}: {growth[name]:+.1f} MiB over the last four fifths, to {sizes[-1]:,.0f} MiB")
    if max(growth.values()) > MAX_MEBIBYTES:
        sys.exit(f"Memory grew by more than {MAX_MEBIBYTES} MiB.")


if __name__ == "__main__":
    main()
