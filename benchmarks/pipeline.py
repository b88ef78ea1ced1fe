"""Times two stages on two cores against one stage on one, and measures what microbatches cost.

Usage: python benchmarks/pipeline.py [speed | memory]
Each run is a process in which XLA computes on one thread for each device.
"""

import contextlib
import os
import sys
import tempfile
import threading
import time

import workloads
from contenders import Contender, in_turns, show

SIZES = ["num_layers = 8", "d_model = 512", "d_ff = 2048", "num_heads = 8", "d_kv = 64"]
ROWS, LENGTH, TOKENS = 2, 128, 256


def train(stages: int, microbatches: int, measures_memory: int) -> None:
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:stages])
    os.environ["XLA_FLAGS"] = "--xla_cpu_multi_thread_eigen=false"
    import jax
    import seqio
    import tensorflow as tf

    from mtf_model import MtfModel

    def rows(split: str, shuffle_files: bool) -> tf.data.Dataset:
        return tf.data.Dataset.from_tensors({"targets": tf.range(LENGTH) + 2}).repeat()

    def between_steps(record: dict) -> None:
        turns.end(max(held) if measures_memory else record["loss"])
        turns.begin()

    def watch_memory() -> None:
        while True:
            with contextlib.suppress(RuntimeError):  # An array may be freed as it is counted.
                held.append(sum(array.nbytes for array in jax.live_arrays()))
            time.sleep(0.02)

    held = [0]
    if measures_memory:
        jax.config.update("jax_num_cpu_devices", stages)  # JAX lists only its own devices' arrays.
        threading.Thread(target=watch_memory, daemon=True).start()

    feature = seqio.Feature(seqio.PassThroughVocabulary(TOKENS, eos_id=1))
    task = seqio.Task("ids", seqio.FunctionDataSource(rows, ["train"]), {"targets": feature})
    turns = workloads.Turns()
    model = MtfModel(
        sys.argv[4],
        gin_file="lm.small",
        extra_gin_bindings=SIZES,
        batch_size=ROWS * microbatches,
        sequence_length=LENGTH,
        pipeline_stages=stages,
        microbatches=microbatches,
        iterations_per_loop=1,
        log_every=1,
        callbacks=[between_steps],
    )
    turns.begin()
    model.train(task, 10**6)


def runs(*shapes: tuple[int, int, int], turns: int) -> list[Contender]:
    with tempfile.TemporaryDirectory() as folder:
        commands = {
            str(s): [sys.executable, __file__, *s, f"{folder}/{n}"] for n, s in enumerate(shapes)
        }
        return list(in_turns(commands, turns).values())


def speed() -> None:
    two, one = runs((2, 8, 0), (1, 8, 0), turns=5)
    if abs(two.replies[0]["result"] - one.replies[0]["result"]) > 1e-4:
        raise SystemExit("The two first losses differ.")
    show("2 stages on 2 cores: 1 stage on 1 core", two.seconds, one.seconds)


def memory() -> None:
    peaks = ([run.replies[-1]["result"] / 2**20] for run in runs((2, 4, 1), (2, 32, 1), turns=0))
    show("The most in arrays with 4 microbatches: with 32", *peaks, unit="MiB")


if __name__ == "__main__":
    if len(sys.argv) > 2:
        train(*map(int, sys.argv[1:4]))
    else:
        for name in sys.argv[1:] or ("speed", "memory"):
            {"speed": speed, "memory": memory}[name]()
