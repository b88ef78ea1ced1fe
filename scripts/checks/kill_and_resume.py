"""Kills a real training process at random moments, and checks that it ends as if it never was.

Every other kill is inside a save. With --hosts, the run has several processes: a random one is
killed, and the rest must exit unaided. Two things spare the start-ups. Each process is forked from
this one once the libraries are imported, and each host loads the train step that it first compiled.
"""

import argparse
import hashlib
import itertools
import json
import multiprocessing
import os
import pathlib
import pickle
import random
import re
import signal
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

sys.path.insert(0, str(pathlib.Path(__file__).parents[2] / "tests"))

import bucket as buckets
import jax
import numpy as np
import processes
import tensorflow as tf
from jax.experimental import serialize_executable

import mtf_model.model
from mtf_model import cli
from mtf_model.backends.xla import cache

STEPS_AFTER_THE_KILLS = 8
SAVE_EVERY = 2
# A trainer that is to be killed must not finish first, however busy the machine is.
NEVER = 10**6
# So the schedule cannot depend on where a run stops. It still changes at every step.
SCHEDULE = {"total_train_steps": NEVER, "warmup_steps": 1, "multiplier": 0.05}


class Run:
    """A model directory. The trainers know it as `path`, and its files are in the local `files`."""

    def __init__(self, scratch: pathlib.Path, hosts: int, path: str, files: pathlib.Path) -> None:
        self.scratch, self.hosts, self.path, self.files = scratch, hosts, path, files

    def is_saving(self) -> bool:
        return any(self.files.glob("model.ckpt-*partial*"))

    def last_saved(self) -> int:
        names = (re.fullmatch(r"model\.ckpt-(\d+)\.index", p.name) for p in self.files.glob("*"))
        return max((int(name[1]) for name in names if name), default=0)

    def finish(self, steps: int) -> None:
        with Trainer(self, steps) as trainer:
            trainer.require(not any(trainer.statuses()), "A trainer has failed.")

    def outcome(self) -> tuple[dict[str, bytes], list[tuple[int, float]]]:
        reader = tf.train.load_checkpoint(str(self.files))
        names = reader.get_variable_to_shape_map()
        records = map(json.loads, (self.files / "metrics.jsonl").read_text().splitlines())
        tensors = {name: np.asarray(reader.get_tensor(name)).tobytes() for name in names}
        return tensors, [(record["step"], record["loss"]) for record in records]


class Trainer:
    """One start of the command, as a process for each host."""

    def __init__(self, run: Run, steps: int) -> None:
        self._run, self._log = run, run.scratch / "log"
        self._flags = [
            *("train", "--model_dir", run.path, "--data", run.scratch / "data.csv"),
            *("--gin_file", "lm.tiny", "--gin_param", "num_layers=1", "--vocabulary", "bytes"),
            *("--gin_param", "dropout_rate=0.1", "--batch_size", 4, "--sequence_length", 24),
            *("--steps", steps, "--log_every", 1),
            *("--save_every", SAVE_EVERY, "--keep_checkpoint_max", 2),
            *(f"--gin_param=learning_rate_schedule_noam.{k}={v}" for k, v in SCHEDULE.items()),
        ]

    def __enter__(self) -> "Trainer":
        self._reservation = processes.reserved_address()
        address, fork = self._reservation.__enter__(), multiprocessing.get_context("fork").Process
        self._log.write_text("")
        self.hosts = [fork(target=self._train, args=(address, n)) for n in range(self._run.hosts)]
        for host in self.hosts:
            host.start()
        return self

    def __exit__(self, *error: Any) -> None:
        for host in self.hosts:
            host.kill()
        self._reservation.__exit__(*error)

    def _train(self, address: str, index: int) -> None:
        for stream in (1, 2):
            os.dup2(os.open(self._log, os.O_WRONLY | os.O_APPEND), stream)
        flags, hosts = self._flags, self._run.hosts
        if hosts > 1:
            flags += ["--coordinator", address, "--hosts", hosts, "--host_index", index]
            flags += ["--mesh_shape", f"batch:{hosts}", "--fully_sharded"]
            keep_programs_in(self._run.scratch / f"host-{index}")
        status = cli.main(list(map(str, flags)))
        # A forked process skips the exit handlers, in which JAX waits for the other hosts.
        jax.distributed.shutdown()
        sys.exit(status)

    def output(self) -> str:
        return self._log.read_text()

    def require(self, condition: bool, complaint: str) -> None:
        if not condition:
            sys.exit(f"{complaint}\n{self.output()[-6000:]}")

    def wait_until(self, condition: Callable[[], bool], is_brief: bool = False) -> None:
        deadline = time.monotonic() + processes.PATIENCE
        while not condition():
            self.require(all(host.is_alive() for host in self.hosts), "A trainer ended by itself.")
            self.require(time.monotonic() < deadline, "The trainers hang.")
            time.sleep(0.005 if is_brief else 0.05)

    def statuses(self) -> list[int | None]:
        for host in self.hosts:
            host.join(processes.PATIENCE)
            self.require(not host.is_alive(), "A trainer hangs.")
        return [host.exitcode for host in self.hosts]


def keep_programs_in(folder: pathlib.Path) -> None:
    """Gives one host a cache of its own. That is safe here, since all hit or all miss."""

    def compiled(program: jax.stages.Lowered, options: Any = None) -> jax.stages.Compiled:
        path = folder / hashlib.sha256(program.as_text().encode()).hexdigest()
        if not path.exists():
            folder.mkdir(exist_ok=True)
            path.write_bytes(pickle.dumps(serialize_executable.serialize(program.compile(options))))
        return serialize_executable.deserialize_and_load(*pickle.loads(path.read_bytes()))

    cache.compiled = compiled


def kill_once(run: Run, host: int, moment: str, generator: random.Random) -> None:
    """Starts the run, and kills one host as it is "starting", "training" or "saving"."""
    before = run.last_saved()
    with Trainer(run, NEVER) as trainer:
        victim = trainer.hosts[host]

        def is_caught() -> bool:
            """Stops the victim, and lets it go on if the moment has passed by then."""
            if run.is_saving() != (moment == "saving"):
                return False
            os.kill(victim.pid, signal.SIGSTOP)
            if run.is_saving() != (moment == "saving"):
                os.kill(victim.pid, signal.SIGCONT)
                return False
            return True

        if moment == "starting":
            time.sleep(generator.uniform(0, 1))
        else:
            trainer.wait_until(lambda: run.last_saved() > before)
            # From a millisecond to a second, so that it may fall anywhere in a quick or slow save.
            time.sleep(10 ** generator.uniform(-3, 0))
            trainer.wait_until(is_caught, is_brief=True)
        trainer.require(victim.is_alive(), "A trainer ended before it was killed.")
        saved = run.last_saved()
        victim.kill()
        trainer.require(all(trainer.statuses()), "A host outlived the kill, and reported success.")
        trainer.require(run.last_saved() >= saved, f"The checkpoint of step {saved} is lost.")


def write_sums(path: pathlib.Path, generator: random.Random) -> None:
    firsts = (generator.randrange(10 ** generator.randint(1, 5)) for _ in range(1500))
    pairs = ((first, generator.randrange(100)) for first in firsts)
    path.write_text("inputs,targets\n" + "".join(f"{a}+{b},{a + b}\n" for a, b in pairs))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--hosts", type=int, default=1, choices=(1, 2, 4))
    parser.add_argument("--bucket", action="store_true", help="Train in the tests' mock bucket")
    flags = parser.parse_args()
    generator = random.Random(flags.seed)
    mtf_model.tune_process()

    with tempfile.TemporaryDirectory() as folder:
        scratch = pathlib.Path(folder)
        os.environ.setdefault("MTF_MODEL_CACHE", str(scratch / "cache"))
        write_sums(scratch / "data.csv", generator)
        undisturbed = Run(scratch, flags.hosts, f"{folder}/undisturbed", scratch / "undisturbed")
        killed = Run(scratch, flags.hosts, f"{folder}/killed", scratch / "killed")
        if flags.bucket:
            buckets.use_here()
            bucket = buckets.Bucket(latency=0.002, failure_rate=0.002)
            killed = Run(scratch, flags.hosts, f"{bucket.url}/killed", bucket.objects / "killed")

        # A host that has not joined yet is one that the others would wait five minutes for.
        moments = ["saving", "training", "saving", "starting" if flags.hosts == 1 else "training"]
        victims = [number % flags.hosts for number in range(flags.kills)]
        generator.shuffle(victims)
        for host, moment in zip(victims, itertools.cycle(moments)):
            kill_once(killed, host, moment, generator)
            print(f"Killed host {host}, {moment}, at step {killed.last_saved()}.", file=sys.stderr)
        steps = killed.last_saved() + STEPS_AFTER_THE_KILLS
        killed.finish(steps)
        undisturbed.finish(steps)
        if killed.outcome() != undisturbed.outcome():
            sys.exit("The killed run ended with other weights or losses.")
        patterns = ("*partial*", "*.lease", "damaged")
        if leftovers := [path for pattern in patterns for path in killed.files.glob(pattern)]:
            sys.exit(f"The killed run left {leftovers}.")
    print(
        f"{flags.kills} kills, {(flags.kills + 1) // 2} inside a save: "
        f"all {steps} losses and every tensor are identical."
    )


if __name__ == "__main__":
    main()
