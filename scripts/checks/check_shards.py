#!/usr/bin/env python
"""Measures what each of four processes writes, reads and holds of a 1 GB model on `model:4`.

The model directory is in the tests' mock bucket, which downloads ahead as Cloud Storage's client
does. Each run takes a step and saves, and is then resumed for another. It needs about 10 GB.
"""

import argparse
import contextlib
import os
import pathlib
import sys
import tempfile

import numpy as np

sys.path.insert(0, str(pathlib.Path(__file__).parents[2] / "tests"))

import bucket as buckets
from processes import Process, reserved_address

HOSTS = 4
MAX_BYTES, MAX_MEMORY = 0.35, 0.5
TINY = ["--gin_file", "t5.1.0.tiny"]


def train(url: str, data: pathlib.Path, model: list[str], hosts: int, steps: int) -> dict[int, int]:
    """Returns the peak resident bytes of each process, by its id."""
    command = [sys.executable, "-m", "mtf_model", "train", "--model_dir", url, "--data", data]
    command += [*model, "--steps", steps, "--batch_size", 2, "--sequence_length", 8]
    with reserved_address() as address, contextlib.ExitStack() as stack:
        together = ["--mesh_shape", f"model:{hosts}", "--coordinator", address, "--hosts", hosts]
        flags = [[*together, "--host_index", n] for n in range(hosts)] if hosts > 1 else [[]]
        peaks = {}
        for process in [stack.enter_context(Process(*command, *own)) for own in flags]:
            _, status, usage = os.wait4(process.pid, 0)
            if status:
                sys.exit(process.output())
            peaks[process.pid] = usage.ru_maxrss * 1024
    return peaks


def measure(
    bucket: buckets.Bucket, name: str, data: pathlib.Path, model: list[str], hosts: int
) -> dict[str, list[int]]:
    """Returns figures for each process: what its first run wrote, its second read, and its peak."""
    figures: dict[str, list[int]] = {}
    for steps, kind in ((1, "write"), (2, "read")):
        peaks = train(f"{bucket.url}/{name}", data, model, hosts, steps)
        requests = [request for request in bucket.take_requests() if request.kind == kind]
        figures[kind] = [sum(r.bytes for r in requests if r.process == pid) for pid in peaks]
        figures["peak"] = list(map(max, peaks.values(), figures.get("peak", [0] * hosts)))
    print(f"{name}: {figures}", file=sys.stderr)
    return figures


def difference(ours: pathlib.Path, theirs: pathlib.Path) -> float:
    """Returns the largest difference of two checkpoints' weights, as TensorFlow reads them."""
    import tensorflow as tf

    first, second = (tf.train.load_checkpoint(str(folder)) for folder in (ours, theirs))
    shapes = second.get_variable_to_shape_map()
    if first.get_variable_to_shape_map() != shapes:
        sys.exit("The checkpoints have different variables.")
    pairs = ((first.get_tensor(n), second.get_tensor(n)) for n in shapes if "_slot_" not in n)
    return max(float(np.abs(a - b).max() / np.sqrt(np.mean(np.square(b)))) for a, b in pairs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=16, help="of T5-Base's width, in each stack")
    large = ["--gin_file", "t5.1.0.base", "--gin_param", f"num_layers={parser.parse_args().layers}"]
    os.environ.update(buckets.environment())
    bucket = buckets.Bucket()
    with tempfile.TemporaryDirectory() as folder:
        data = pathlib.Path(folder) / "train.csv"
        data.write_text("inputs,targets\n" + "".join(f"a{n},b{n}\n" for n in range(20)))
        small = ["--gin_param", "num_heads=4", "--learning_rate", "1e-4"]
        large += ["--learning_rate", "1e-4"]
        tiny = {
            n: list(train(f"{bucket.url}/tiny-{n}", data, [*TINY, *small], n, 1).values())
            for n in (1, HOSTS)
        }
        print(f"tiny: {tiny}", file=sys.stderr)
        one, four = (measure(bucket, f"large-{n}", data, large, n) for n in (1, HOSTS))
    size = sum(path.stat().st_size for path in bucket.objects.glob("large-4/model.ckpt-1.*"))
    alone = one["peak"][0] - tiny[1][0]
    print(f"The checkpoint is {size / 1e6:,.0f} MB.")
    print(f"One process reads {one['read'][0] / size:.3f} of it to resume.")
    print(f"Its peak memory beyond a tiny model's is {alone / 1e6:,.0f} MB.")
    print("| Process | Writes | Reads to resume | Memory |\n|---|---|---|---|")
    is_met = True
    for host in range(HOSTS):
        written, read = four["write"][host] / size, four["read"][host] / size
        memory = (four["peak"][host] - tiny[HOSTS][host]) / alone
        print(f"| {host} | {written:.3f} | {read:.3f} | {memory:.3f} |")
        is_met &= max(written, read) <= MAX_BYTES and memory <= MAX_MEMORY
    apart = difference(bucket.objects / "large-4", bucket.objects / "large-1")
    print(f"In TensorFlow's reader, the weights are within {apart:.1e} of one process's.")
    sys.exit(0 if is_met and apart < 1e-5 else "A limit is passed.")


if __name__ == "__main__":
    main()
