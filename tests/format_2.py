"""The task of `fixtures/format-2`, and the program that made that directory on two hosts.

Its checkpoint is in slices, and in the second epoch of a task that is read in blocks. The expected
losses are those of the same run, uninterrupted.
"""

import json
import pathlib
import shutil
import sys
import tempfile

import seqio
import tensorflow as tf
import toy
from processes import Process, reserved_address

from mtf_model import MtfModel

SAVED, FURTHER = 130, 4
SIZES = ["num_layers = 1", "d_model = 8", "d_ff = 8", "num_heads = 2", "d_kv = 4"]


def task():
    @seqio.map_over_dataset(num_seeds=1)
    def example(number, seed):
        drawn = tf.random.stateless_uniform([], seed, 2, 60, tf.int64)
        return {"targets": tf.stack([2 + number // 60, 2 + number % 60, drawn])}

    def numbers(split, shuffle_files):
        return tf.data.Dataset.range(3000)

    features = {"targets": seqio.Feature(seqio.PassThroughVocabulary(64, eos_id=1), dtype=tf.int64)}
    steps = [example, seqio.preprocessors.append_eos]
    return seqio.Task("format_2", seqio.FunctionDataSource(numbers, ["train"]), features, steps)


def train(folder, address, index):
    MtfModel(
        folder,
        model_type="lm",
        gin_file="t5.1.0.tiny",
        extra_gin_bindings=SIZES,
        batch_size=8,
        sequence_length=16,
        learning_rate_schedule=0.01,
        log_every=1,
        save_checkpoints_steps=SAVED,
        mesh_shape="batch:2,model:2",
        fully_sharded=True,
        coordinator=address,
        hosts=2,
        host_index=int(index),
    ).train(task(), SAVED + FURTHER)


def write(fixture):
    with tempfile.TemporaryDirectory() as run, reserved_address() as address:
        for host in [Process(sys.executable, __file__, run, address, n) for n in (0, 1)]:
            status, output = host.finish()
            assert status == 0, output
        left_out = (f"*ckpt-{SAVED + FURTHER}.*", "checkpoint", "events*", "metrics*")
        shutil.copytree(run, fixture / "model", ignore=shutil.ignore_patterns(*left_out))
        losses = toy.logged(run, "loss")[SAVED:]
    (fixture / "expected.json").write_text(json.dumps({"losses": losses}) + "\n")


if __name__ == "__main__":
    train(*sys.argv[1:]) if sys.argv[2:] else write(pathlib.Path(sys.argv[1]))
