"""Compiles T5-Base's train step for v5e-8, and sets its FLOPs against the least that it needs."""

import argparse
import sys

from mtf_model import MtfModel

DEVICES, ROWS, INPUTS, TARGETS = 8, 32, 512, 128
LAYERS, D_MODEL, D_FF, VOCAB_SIZE = 12, 768, 3072, 32128
TOLERANCE = 0.10


def least_flops() -> int:
    """Counts only the matrix products of a step: each once forward and twice backward."""
    attention, feed_forward = 4 * D_MODEL**2, 2 * D_MODEL * D_FF
    encoder = INPUTS * (attention + feed_forward + 2 * INPUTS * D_MODEL)
    decoder = TARGETS * (attention + feed_forward + 2 * TARGETS * D_MODEL)
    between = (INPUTS + TARGETS) * attention // 2 + 2 * TARGETS * INPUTS * D_MODEL
    return 6 * ROWS * (LAYERS * (encoder + decoder + between) + TARGETS * D_MODEL * VOCAB_SIZE)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model_parallelism", type=int, nargs="+", default=[1, 4])
    least, worst = least_flops() / DEVICES, 0.0
    print(
        "| Mesh | TFLOP a device | The least | Over | Collectives a device |\n|---|---|---|---|---|"
    )
    for ways in parser.parse_args().model_parallelism:
        plan = MtfModel(
            "unused",
            gin_file="t5.1.0.base",
            tpu_topology="v5e-8",
            model_parallelism=ways,
            batch_size=ROWS,
            microbatches=1,  # The compiler would count a loop's body once.
            scan_layers=False,
            sequence_length={"inputs": INPUTS, "targets": TARGETS},
        ).plan(compile=True, vocab_size=VOCAB_SIZE)
        flops = plan["compiled_flops"]
        worst = max(worst, flops / least - 1)
        mesh = ",".join(f"{axis}:{size}" for axis, size in plan["mesh_shape"].items())
        moved = "; ".join(
            f"{kind}, {each['bytes'] / 2**20:,.0f} MiB"
            for kind, each in plan["collectives"].items()
        )
        cells = (
            f"`{mesh}`",
            f"{flops / 1e12:.3f}",
            f"{least / 1e12:.3f}",
            f"{flops / least - 1:.1%}",
        )
        print("|", " | ".join([*cells, moved]), "|", flush=True)
    if worst > TOLERANCE:
        sys.exit(f"A step has more than {TOLERANCE:.0%} over the least arithmetic.")


if __name__ == "__main__":
    main()
