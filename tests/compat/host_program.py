"""A user's program with state of its own, which trains and generates and reports what changed.

Run as `python host_program.py DATA_FOLDER OUTPUT_FOLDER`. It prints one JSON object.
"""

import concurrent.futures
import csv
import gc
import json
import logging
import os
import random
import signal
import sys
import threading
import warnings
from random import shuffle

import gin
import jax
import numpy as np
import seqio
import tensorflow as tf
from absl import logging as absl_logging

DATA, OUTPUT = sys.argv[1:]
heard, seen_by_other_thread, draws = [], [], []
drawing = threading.Lock()


class Listener(logging.Handler):
    def emit(self, record):
        heard.append(record.getMessage())


@gin.configurable
def setting(early=None, from_thread=None, from_metric=None):
    return [early, from_thread, from_metric]


def patchable():
    """Returns the functions that the library is known to replace while it works."""
    return [random.shuffle, np.random.shuffle, tf.data.Dataset.random]


def state():
    loggers = [logging.getLogger(name) for name in (None, "absl", "tensorflow")]
    return {
        "logging": [(each.level, each.handlers[:], each.filters[:]) for each in loggers],
        "absl": absl_logging.log,
        **{f"${name}": value for name, value in os.environ.items()},
        **jax.config.values,
        "tensorflow": (tf.config.get_visible_devices(), tf.compat.v1.control_flow_v2_enabled()),
        "csv": csv.field_size_limit(),
        "collector": (gc.get_threshold(), gc.isenabled()),
        "signals": [signal.getsignal(number) for number in signal.valid_signals()],
        "functions": patchable(),
    }


def speak(who):
    absl_logging.warning(f"absl: {who}")
    tf.get_logger().error(f"tensorflow: {who}")
    warnings.warn(f"warning: {who}", stacklevel=1)


def draw():
    with drawing:
        draws.append([random.random(), np.random.random()])


def meanwhile():
    """Runs in another thread, while the library waits in the middle of its work."""
    speak("thread")
    draw()
    seen_by_other_thread.append([gin.config_str(), patchable() == before["functions"]])
    gin.bind_parameter("setting.from_thread", 2)
    warnings.filterwarnings("ignore", "added meanwhile")


def in_another_thread():
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        pool.submit(meanwhile).result()


def callback(record):
    speak("callback")
    draw()


def metric(targets, predictions):
    speak("metric")
    gin.bind_parameter("setting.from_metric", 3)
    in_another_thread()
    return {"constant": 1.0}


def dataset_fn(split, shuffle_files):
    in_another_thread()
    numbers = list(range(3, 11))
    if shuffle_files:
        shuffle(numbers)
        np.random.shuffle(numbers)
    rows = [[number] for number in numbers]
    return tf.data.Dataset.from_tensor_slices({"inputs": rows, "targets": rows})


def preprocessor(dataset):
    in_another_thread()
    return dataset


for name in ("absl", "tensorflow"):
    logging.getLogger(name).addHandler(Listener())
    logging.getLogger(name).setLevel(logging.INFO)
logging.basicConfig(handlers=[logging.NullHandler()])
warnings.showwarning = lambda message, *_: heard.append(str(message))
warnings.filterwarnings("always", "warning: ")
gin.bind_parameter("setting.early", 1)
random.seed(5)
np.random.seed(5)
tf.random.set_seed(5)
tensorflow_draws = [float(tf.random.normal([])) for _ in range(2)]
tf.random.set_seed(5)
filters = warnings.filters[:]
before = state()

import mtf_model  # noqa: E402

feature = seqio.Feature(seqio.SentencePieceVocabulary(f"{DATA}/words.model"))
source = seqio.FunctionDataSource(dataset_fn, ["train"])
tasks = {
    "file": mtf_model.register_task(
        "file", train=f"{DATA}/train.csv", validation=f"{DATA}/test.csv", metrics=[metric]
    ),
    "seqio": seqio.Task("seqio", source, {"inputs": feature, "targets": feature}, [preprocessor]),
}
for name, task in tasks.items():
    model = mtf_model.MtfModel(
        f"{OUTPUT}/{name}",
        gin_file="t5.1.0.tiny",
        extra_gin_bindings=["num_layers = 1"],
        vocabulary=f"{DATA}/words.model",
        batch_size=4,
        sequence_length=8,
        log_every=1,
        validate_every=2 if name == "file" else 0,
        callbacks=[callback],
    )
    model.train(task, 2)
model.generate(["red cat"])
draw()

after = state()
report = {
    # JAX's modules declare more options as they are imported.
    "changed": [
        key
        for key in {**before, **after}
        if before.get(key) != after.get(key) and (key in before or key.startswith("$"))
    ],
    "heard": sorted(set(heard)),
    "draws": draws,
    "tensorflow_draws": [tensorflow_draws, [float(tf.random.normal([])) for _ in range(2)]],
    "gin": setting(),
    "seen_by_other_thread": seen_by_other_thread,
    "lost_filters": repr([each for each in filters if each not in warnings.filters]),
    "new_filters": [repr(each) for each in warnings.filters if each not in filters],
}
print(json.dumps(report))
