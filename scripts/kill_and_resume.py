"""Kills a real training process at random moments, and checks that it ends as if it never was.

With --hosts, the run has several processes. A random one is killed, and the rest must exit unaided.
Each process is forked from this one once the libraries are imported, to spare their start-up.
"""

import argparse
import itertools
import json
import multiprocessing
import os
import pathlib
import random
import re
import socket
import sys
import tempfile
import time
from collections.abc import Callable

import numpy as np

import mtf_model.model  # noqa: F401
from mtf_model import cli
from mtf_model.runtime.hosts import lifeline

import jax  # isort: skip
import tensorflow as tf  # isort: skip

STEPS_AFTER_THE_KILLS = 40
PATIENCE = 600
SAVE_EVERY = 4
# A trainer that is to be killed must not finish first, however busy the machine is.
NEVER = 10**6
# So the schedule cannot depend on where a run stops. It still changes at every step.
SCHEDULE = {"total_train_steps": NEVER, "warmup_steps": 1, "multiplier": 0.05}


class Trainer:
    """One run of the command, as a process for each host."""

    def __init__(self, folder: pathlib.Path, name: str, steps: int, hosts: int) -> None:
        flags = [
            *("train", "--model_dir", folder / name, "--data", folder / "data.csv"),
            *("--gin_file", "t5.1.0.tiny", "--gin_param", "num_layers=1", "--vocabulary", "bytes"),
            *("--steps", steps, "--batch_size", 4, "--sequence_length", 24, "--log_every", 1),
            *("--save_every", SAVE_EVERY, "--keep_checkpoint_max", 2),
            *(f"--gin_param=learning_rate_schedule_noam.{k}={v}" for k, v in SCHEDULE.items()),
        ]
        self._log = folder / "log"
        each_hosts = [flags]
        if hosts > 1:
            with socket.create_server(("127.0.0.1", 0)) as free:
                flags += ["--coordinator", f"127.0.0.1:{free.getsockname()[1]}", "--hosts", hosts]
            flags += ["--mesh_shape", f"batch:{hosts}", "--fully_sharded"]
            each_hosts = [[*flags, "--host_index", index] for index in range(hosts)]
        fork = multiprocessing.get_context("fork").Process
        self.processes = [fork(target=self._train, args=[own], daemon=True) for own in each_hosts]
        for process in self.processes:
            process.start()

    def _train(self, flags: list[object]) -> None:
        os.dup2(os.open(self._log, os.O_WRONLY | os.O_APPEND | os.O_CREAT), 2)
        status = cli.main(list(map(str, flags)))
        # A forked process skips the exit handlers, in which the hosts take leave of each other.
        lifeline.say_farewell()
        jax.distributed.shutdown()
        sys.exit(status)

    def require(self, condition: bool, complaint: str) -> None:
        if not condition:
            for process in self.processes:
                process.kill()
            sys.exit(f"{complaint}\n{self._log.read_text()[-3000:]}")

    def wait_until(self, condition: Callable[[], bool], seconds_between: float) -> None:
        while not condition():
            self.require(all(p.is_alive() for p in self.processes), "A trainer ended by itself.")
            time.sleep(seconds_between)

    def statuses(self) -> list[int | None]:
        for process in self.processes:
            process.join(PATIENCE)
            self.require(not process.is_alive(), "A trainer hangs.")
        return [process.exitcode for process in self.processes]


def is_saving(run: pathlib.Path) -> bool:
    return any(run.glob("model.ckpt-*partial*"))


def last_saved(run: pathlib.Path) -> int:
    names = (re.fullmatch(r"model\.ckpt-(\d+)\.index", path.name) for path in run.glob("*"))
    return max((int(name[1]) for name in names if name), default=0)


def kill_once(folder: pathlib.Path, generator: random.Random, hosts: int, moment: str) -> bool:
    """Kills a host as it starts, as it trains, or as it saves. Returns whether it was saving."""
    run = folder / "killed"
    before = last_saved(run)
    trainer = Trainer(folder, "killed", NEVER, hosts)
    if moment == "starting":
        time.sleep(generator.uniform(0, 1))
    else:
        trainer.wait_until(lambda: last_saved(run) > before, 0.002)
        time.sleep(generator.uniform(0, 0.05))
        trainer.wait_until(lambda: moment != "saving" or is_saving(run), 0)
    victim = generator.choice(trainer.processes)
    trainer.require(victim.is_alive(), "A trainer ended before it was killed.")
    victim.kill()
    was_saving = moment != "starting" and is_saving(run)
    trainer.require(all(trainer.statuses()), "A host outlived the kill, and reported success.")
    return was_saving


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
    parser.add_argument("--hosts", type=int, default=1, choices=(1, 2, 4))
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

        # A host that has not joined yet is one that the others would wait five minutes for.
        moments = ["saving", "training", "saving", "starting" if flags.hosts == 1 else "training"]
        inside_saves = sum(
            kill_once(folder, generator, flags.hosts, moment)
            for moment in itertools.islice(itertools.cycle(moments), flags.kills)
        )
        steps = last_saved(folder / "killed") + STEPS_AFTER_THE_KILLS
        for name in ("killed", "undisturbed"):
            trainer = Trainer(folder, name, steps, flags.hosts)
            trainer.require(not any(trainer.statuses()), "A trainer has failed.")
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
