"""Compiles two large training steps for TPUs, and checks `plan`'s memory estimates against them."""

import sys

from mtf_model import MtfModel

RUNS = {
    "base": {"gin_file": "t5.1.0.base", "tpu_topology": "v5e-8", "model_parallelism": 1},
    "3B": {"gin_file": "t5.1.0.3B", "tpu_topology": "v5p-8", "model_parallelism": 4},
}
SHAPES = {"batch_size": 128, "sequence_length": {"inputs": 512, "targets": 128}}
TOLERANCE = 0.25


def main() -> None:
    worst = 0.0
    for name in sys.argv[1:] or RUNS:
        plan = MtfModel("unused", **RUNS[name], **SHAPES).plan(compile=True)
        estimated, compiled = plan["estimated_bytes_per_device"], plan["bytes_per_device"]
        error = estimated / compiled - 1
        worst = max(worst, abs(error))
        print(
            str(plan).partition("\n\n")[0], f"\nThe estimate is off by {error:+.0%}.\n", flush=True
        )
    if worst > TOLERANCE:
        sys.exit(f"An estimate is off by more than {TOLERANCE:.0%}.")


if __name__ == "__main__":
    main()
