"""Times a train step on a GPU, on a machine that has JAX and no TensorFlow.

    .venv/bin/python benchmarks/gpu.py export FOLDER    # Where mtf_model is installed.
    python benchmarks/gpu.py run FOLDER --peak_tflops 989    # Where the GPU is.

The folder holds programs and no weights, so it is small. Those are drawn from a seed.
"""

import argparse
import functools
import importlib.util
import json
import os
import pathlib
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

import numpy as np
import workloads
from contenders import WARM_UP_TURNS, show

# bfloat16 products are summed in another order on each platform.
_MAX_LOSS_APART = 0.01


def export(flags: argparse.Namespace) -> None:
    import ours

    from mtf_model import MtfModel
    from mtf_model.convert import stablehlo

    # An export is portable, and so has no fused kernel. This one has the step that `train` runs.
    fusing = functools.partial(stablehlo.lower_training, fuses=True)
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.object(stablehlo, "lower_training", fusing),
    ):
        model = MtfModel(
            folder,
            gin_file=flags.preset,
            extra_gin_bindings="dropout_rate = 0.1",
            batch_size=flags.rows,
            sequence_length={"inputs": flags.inputs, "targets": flags.targets},
            microbatches=flags.microbatches,
            precision="bfloat16",
            layers={"attention": flags.attention, "chunked_logits": flags.chunked_logits},
            learning_rate_schedule=workloads.LEARNING_RATE,
        )
        model.train(ours.random_task(), 0)
        model.export(flags.folder, format="stablehlo", program="train", steps=10**6)
    (flags.folder / "variables.npz").unlink()
    (flags.folder / "benchmark.json").write_text(json.dumps({"microbatches": flags.microbatches}))


def run(flags: argparse.Namespace) -> None:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch needs memory too.
    sys.path.insert(0, str(flags.folder))
    from program import Program

    about = json.loads((flags.folder / "program.json").read_text())
    variables, batch = _variables(about["variables"]), _batch(about["features"])

    def stepping(platform: str) -> Callable[[], float]:
        program = Program(flags.folder, platform, variables)

        def step() -> float:
            outputs = program(batch)
            return float(outputs["cross_entropy"] / outputs["target_tokens"])

        return step

    loss, ours = _timed(stepping(flags.platform), flags.turns)
    print("| Work: the other side | Ours | Theirs | Ratio |\n|---|---|---|---|")
    least = about["flops_per_step"] / (flags.peak_tflops * 1e12)
    show("Train step: the peak rate", ours, [least] * len(ours))
    if all(map(importlib.util.find_spec, ("torch", "transformers"))):
        show(
            "Train step: transformers",
            ours,
            _timed(_transformers(flags, about, batch), flags.turns)[1],
        )
    else:
        print("| Train step: transformers on PyTorch is not installed | | | |", flush=True)
    on_cpu = stepping("cpu")()
    print(f"| First loss: the CPU | {loss:.4f} | {on_cpu:.4f} | |", flush=True)
    if not abs(loss / on_cpu - 1) <= _MAX_LOSS_APART:
        raise SystemExit("The losses differ.")


def _timed(step: Callable[[], float], turns: int) -> tuple[float, list[float]]:
    """Returns the first step's loss, and the seconds of each step after the warm-up."""
    losses, seconds = [], []
    for _ in range(WARM_UP_TURNS + turns):
        start = time.perf_counter()
        losses.append(step())
        seconds.append(time.perf_counter() - start)
    return losses[0], seconds[WARM_UP_TURNS:]


def _variables(shapes: dict[str, list[int]]) -> dict[str, np.ndarray]:
    numbers, variables = np.random.default_rng(0), {}
    for name, shape in shapes.items():
        if "_slot_" in name:
            variables[name] = np.zeros(shape, np.float32)
        elif name.endswith("/scale"):
            variables[name] = np.ones(shape, np.float32)
        else:
            variables[name] = numbers.standard_normal(shape, np.float32) * np.float32(0.02)
    return variables


def _batch(features: dict[str, Any]) -> dict[str, np.ndarray]:
    """Returns one example a row, with no padding."""
    batch = {}
    for side in ("inputs", "targets"):
        batch[side] = ids = workloads.random_ids(*features[side]["shape"])
        batch[f"{side}_position"] = np.broadcast_to(np.arange(ids.shape[1]), ids.shape)
        batch[f"{side}_segmentation"] = np.ones_like(ids)
    return batch


def _transformers(
    flags: argparse.Namespace, about: dict[str, Any], batch: dict[str, np.ndarray]
) -> Callable[[], float]:
    """Returns the step of a T5 1.1 of the same sizes, on the same batch and microbatches."""
    import torch
    import transformers
    from with_transformers import Trainer

    shapes, block = about["variables"], "encoder/block_000"
    heads, _ = shapes[f"{block}/layer_000/SelfAttention/relative_attention_bias"]
    d_model, d_ff = shapes[f"{block}/layer_001/DenseReluDense/wi_0/kernel"]
    config = transformers.T5Config(
        vocab_size=shapes["shared/embedding"][0],
        d_model=d_model,
        d_ff=d_ff,
        d_kv=shapes[f"{block}/layer_000/SelfAttention/q"][1] // heads,
        num_heads=heads,
        num_layers=sum(name.endswith("/EncDecAttention/q") for name in shapes),
        feed_forward_proj="gated-gelu",
        tie_word_embeddings=False,
        decoder_start_token_id=0,
    )
    model = transformers.T5ForConditionalGeneration(config)
    # transformers 5 ties a new model's logits to its embedding, whatever the config says.
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.detach().clone())
    trainer = Trainer(model, "bfloat16", workloads.LEARNING_RATE)
    count = json.loads((flags.folder / "benchmark.json").read_text())["microbatches"]
    inputs, labels = (
        torch.tensor(batch[side]).long().chunk(count) for side in ("inputs", "targets")
    )
    parts = [{"input_ids": x, "labels": y} for x, y in zip(inputs, labels, strict=True)]
    return lambda: trainer.step(*parts)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    commands = parser.add_subparsers(required=True)
    exporting, running = commands.add_parser("export"), commands.add_parser("run")
    for command, function in ((exporting, export), (running, run)):
        command.add_argument("folder", type=pathlib.Path)
        command.set_defaults(function=function)
    exporting.add_argument("--preset", default="t5.1.1.base", help="a size of T5 1.1")
    exporting.add_argument("--attention", choices=("flash", "dense"), default="flash")
    exporting.add_argument("--chunked_logits", action="store_true")
    for name, default in (("rows", 128), ("inputs", 512), ("targets", 114), ("microbatches", 4)):
        exporting.add_argument(f"--{name}", type=int, default=default)
    running.add_argument("--platform", choices=("cuda", "tpu", "cpu"), default="cuda")
    running.add_argument("--peak_tflops", type=float, required=True, help="dense, in bfloat16")
    running.add_argument("--turns", type=int, default=7)
    flags = parser.parse_args()
    flags.function(flags)


if __name__ == "__main__":
    main()
