"""Compiles a 12-layer GPT-2 with each memory option, and checks the savings and `plan`'s estimates.

It compiles for a TPU in bfloat16, or without libtpu for the CPU in float32. With --time it trains
each for a few steps on this machine, which should be idle.
"""

import argparse
import importlib.util
import itertools
import re
import statistics
import sys
import tempfile
import time
from typing import Any

import seqio
import tensorflow as tf

from mtf_model import MtfModel

SIZES = ["num_layers = 12", "d_model = 256", "d_ff = 1024", "num_heads = 4", "d_kv = 64"]
LENGTH, ROWS, TOKENS = 2048, 4, 1000
HAS_LIBTPU, TOLERANCE = importlib.util.find_spec("libtpu") is not None, 0.15
FLASH = {"attention": "flash"}
OPTIONS: dict[str, dict[str, Any]] = {
    "none": {},
    "minimal": {"recompute": "minimal"},
    "minimal_offloaded": {"recompute": "minimal_offloaded"},
    "full": {"recompute": "full"},
    "full, groups of 3": {"recompute": "full", "recompute_group": 3},
    "full, offloaded": {"recompute": "full", "offload_saved_inputs": True},
    "chunked": {"attention": "chunked"},
    "flash": FLASH,
    "flash, minimal_flash": {**FLASH, "recompute": "minimal_flash"},
    "flash, full": {**FLASH, "recompute": "full"},
    "flash, chunked feed-forward": {**FLASH, "chunked_feed_forward": True},
    "sparse": {"sparse_attention": "all"},
}


def model(folder: str, name: str, length: int, **settings: Any) -> MtfModel:
    return MtfModel(
        folder,
        gin_file="gpt2.small",
        extra_gin_bindings=[*SIZES, f"Unitransformer.max_length = {4 * LENGTH}"],
        layers=OPTIONS[name],
        sequence_length=length,
        microbatches=1,
        **settings,
    )


def planned(name: str, length: int, compile: bool = False) -> dict[str, Any]:
    slice_ = {"tpu_topology": "v6e-1", "model_parallelism": 1} if HAS_LIBTPU else {}
    unused = model("unused", name, length, batch_size=ROWS, **slice_)
    return unused.plan(compile=compile, vocab_size=TOKENS)


def compiled(name: str, length: int = LENGTH) -> dict[str, Any]:
    plan = planned(name, length, compile=True)
    device, host = plan["temporary_bytes_per_device"], plan["host_bytes_per_device"]
    error = plan["estimated_bytes_per_device"] / plan["bytes_per_device"] - 1
    print(
        f"{name}, length {length}: {device / 2**20:,.0f} MiB of temporaries, "
        f"{host / 2**20:,.0f} MiB on the host, {plan['flops_per_step'] / 1e9:,.0f} GFLOP, "
        f"and an estimate of the total that is off by {error:+.0%}",
        flush=True,
    )
    return {"device": device, "host": host, "flops": plan["flops_per_step"], "error": error}


def seconds_a_step(name: str) -> float:
    ids = tf.range(LENGTH) % (TOKENS - 2) + 2
    source = seqio.FunctionDataSource(
        lambda split, shuffle_files: tf.data.Dataset.from_tensors({"targets": ids}), ["train"]
    )
    task = seqio.Task(
        "ids", source, {"targets": seqio.Feature(seqio.PassThroughVocabulary(TOKENS, 1))}
    )
    times: list[float] = []
    with tempfile.TemporaryDirectory() as folder:
        timing = {"log_every": 1, "callbacks": [lambda _: times.append(time.perf_counter())]}
        model(folder, name, LENGTH, batch_size=1, iterations_per_loop=1, **timing).train(task, 4)
    return statistics.median(b - a for a, b in itertools.pairwise(times))


def check_memory(pattern: str) -> None:
    got = {name: compiled(name) for name in OPTIONS if re.search(pattern, name)}
    if len(got) < len(OPTIONS):
        return
    device = {name: figures["device"] for name, figures in got.items()}
    flash, sparse = compiled("flash", 4 * LENGTH), planned("sparse", 4 * LENGTH)["flops_per_step"]
    claims = {
        "full needs at most a third of none": 3 * device["full"] <= device["none"],
        "minimal lies between": device["full"] < device["minimal"] < device["none"],
        "every estimate is close": all(abs(each["error"]) <= TOLERANCE for each in got.values()),
        "flash needs at most five times the memory": flash["device"] <= 5 * device["flash"],
        "sparse attention's arithmetic is linear": sparse == 4 * got["sparse"]["flops"],
    }
    if HAS_LIBTPU:
        moved = got["minimal_offloaded"]["host"] and device["minimal_offloaded"] < device["minimal"]
        claims["offloading moves memory to the host"] = bool(moved)
    if failed := [claim for claim, holds in claims.items() if not holds]:
        sys.exit(f"These do not hold: {failed}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--time", action="store_true", help="time steps here, and compile nothing")
    parser.add_argument("--only", default="", metavar="REGEX", help="of the options' names")
    flags = parser.parse_args()
    if not flags.time:
        check_memory(flags.only)
        return
    for name in filter(re.compile(flags.only).search, OPTIONS):
        print(f"{name}: {seconds_a_step(name):.2f} s a step", flush=True)


if __name__ == "__main__":
    main()
