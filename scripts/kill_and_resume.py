"""Kills a real training process at random moments, and checks that it ends as if it never was.

Each trainer is forked from this process once the libraries are imported, to spare their start-up.
"""

import argparse
import json
import multiprocessing
import os
import pathlib
import random
import re
import signal
import sys
import tempfile
import time

import numpy as np

import mtf_model.model  # noqa: F401
from mtf_model import cli

import tensorflow as tf  # isort: skip

STEPS_PER_KILL = 40
SAVE_EVERY = 4
# A trainer that is to be killed must not finish first, however busy the machine is.
NEVER = 10**6
# So the schedule cannot depend on where a run stops. It still changes at every step.
SCHEDULE = {"total_train_steps": NEVER, "warmup_steps": 1, "multiplier": 0.05}


def start(folder: pathlib.Path, name: str, steps: int) -> multiprocessing.process.BaseProcess:
    flags = [
        *("train", "--model_dir", folder / name, "--data", folder / "data.csv", "--steps", steps),
        *("--gin_file", "t5.1.0.tiny", "--gin_param", "num_layers=1", "--vocabulary", "bytes"),
        *("--batch_size", 4, "--sequence_length", 24, "--log_every", 1),
        *("--save_every", SAVE_EVERY, "--keep_checkpoint_max", 2),
        *(f"--gin_param=learning_rate_schedule_noam.{k}={v}" for k, v in SCHEDULE.items()),
    ]

    def train() -> None:
        os.dup2(os.open(folder / "log", os.O_WRONLY | os.O_APPEND | os.O_CREAT), 2)
        sys.exit(cli.main(list(map(str, flags))))

    process = multiprocessing.get_context("fork").Process(target=train)
    process.start()
    return process


def finish(folder: pathlib.Path, name: str, steps: int) -> None:
    process = start(folder, name, steps)
    process.join()
    if process.exitcode:
        sys.exit((folder / "log").read_text()[-3000:])


def is_saving(run: pathlib.Path) -> bool:
    return any(run.glob("model.ckpt-*partial*"))


def last_saved(run: pathlib.Path) -> int:
    names = (re.fullmatch(r"model\.ckpt-(\d+)\.index", path.name) for path in run.glob("*"))
    return max((int(name[1]) for name in names if name), default=0)


def kill_once(folder: pathlib.Path, generator: random.Random) -> bool:
    """Kills a trainer as it starts, as it trains, or as it saves. Returns whether it was saving."""
    run, moment = (
        folder / "killed",
        generator.choice(["starting", "training", "training", "saving", "saving"]),
    )
    before = last_saved(run)
    process = start(folder, "killed", NEVER)
    if moment == "starting":
        time.sleep(generator.uniform(0, 1))
    else:
        while process.is_alive() and last_saved(run) <= before:
            time.sleep(0.002)
        time.sleep(generator.uniform(0, 0.05))
        while moment == "saving" and process.is_alive() and not is_saving(run):
            pass
    if not process.is_alive():
        sys.exit(f"A trainer ended before it was killed.\n{(folder / 'log').read_text()[-3000:]}")
    os.kill(process.pid, signal.SIGKILL)
    process.join()
    return moment != "starting" and is_saving(run)


def outcome(run: pathlib.Path) -> tuple[dict[str, bytes], list[tuple[int, float]]]:
    reader = tf.train.load_checkpoint(str(run))
    tensors = {
        n: np.asarray(reader.get_tensor(n)).tobytes() for n in reader.get_variable_to_shape_map()
    }
    records = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return tensors, [(record["step"], record["loss"]) for record in records]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    flags = parser.parse_args()
    generator = random.Random(flags.seed)

    with tempfile.TemporaryDirectory() as scratch:
        folder = pathlib.Path(scratch)
        os.environ.setdefault("MTF_MODEL_CACHE", str(folder / "cache"))
        sums = [
            (generator.randrange(10 ** generator.randint(1, 5)), generator.randrange(100))
            for _ in range(1500)
        ]
        (folder / "data.csv").write_text(
            "inputs,targets\n" + "".join(f"{a}+{b},{a + b}\n" for a, b in sums)
        )

        inside_saves = sum(kill_once(folder, generator) for _ in range(flags.kills))
        steps = max(STEPS_PER_KILL * (flags.kills + 2), last_saved(folder / "killed") + SAVE_EVERY)
        for name in ("killed", "undisturbed"):
            finish(folder, name, steps)
        if outcome(folder / "killed") != outcome(folder / "undisturbed"):
            sys.exit("The killed run ended with other weights or losses.")
        if leftovers := [
            *(folder / "killed").glob("*partial*"),
            *(folder / "killed").glob("*.lease"),
        ]:
            sys.exit(f"The killed run left {leftovers}.")
    print(
        f"{flags.kills} kills, {inside_saves} inside a save: "
        f"all {steps} losses and every tensor are identical."
    )


if __name__ == "__main__":
    main()
