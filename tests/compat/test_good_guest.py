"""That importing and calling the library leaves the rest of a user's process as it was."""

import json
import os
import pathlib
import random
import subprocess
import sys
from random import sample

import numpy as np
import pytest
import seqio
import sklearn.utils
import tensorflow as tf
import toy
from numpy.random import permutation

from mtf_model.data.seqio_internals import seedable_and_untrimmed


def run(*arguments):
    """Runs Python without the variables that importing the libraries has set in this process."""
    inherited = ("TF_CPP_MIN_LOG_LEVEL", "GRPC_VERBOSITY", "MTF_MODEL_VERBOSE")
    environment = {name: value for name, value in os.environ.items() if name not in inherited}
    result = subprocess.run(
        [sys.executable, *arguments], env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def report(data, tmp_path_factory):
    program = pathlib.Path(__file__).with_name("host_program.py")
    return json.loads(run(program, data, tmp_path_factory.mktemp("host")))


def test_logging_the_environment_and_jax_are_configured_as_they_were(report):
    assert report["changed"] == []


def test_the_users_logs_and_warnings_get_through_and_the_libraries_noise_does_not(report):
    speakers, channels = ("callback", "metric", "thread"), ("absl", "tensorflow", "warning")
    assert report["heard"] == sorted(f"{how}: {who}" for how in channels for who in speakers)


def test_warning_filters_stay_even_if_another_thread_adds_them_meanwhile(report):
    assert report["lost_filters"] == "[]"
    assert any("added meanwhile" in each for each in report["new_filters"])
    assert not any("mtf_model" in each for each in report["new_filters"])


def test_the_users_generators_give_the_numbers_that_they_would_alone(report):
    python, numpy = random.Random(5), np.random.RandomState(5)
    assert len(report["draws"]) > 5
    assert report["draws"] == [[python.random(), numpy.random()] for _ in report["draws"]]
    alone, afterwards = report["tensorflow_draws"]
    assert afterwards == alone


def test_other_threads_see_only_the_users_gin_and_no_binding_is_lost(report):
    assert report["gin"] == [1, 2, 3]
    assert len(report["seen_by_other_thread"]) > 2
    for config, has_original_functions in report["seen_by_other_thread"]:
        bindings = [line for line in config.splitlines() if " = " in line]
        assert {line.partition(".")[0] for line in bindings} == {"setting"}
        assert has_original_functions


@pytest.mark.parametrize(
    "order",
    [
        lambda: random.sample(range(20), 20),
        lambda: sample(range(20), 20),
        lambda: np.random.permutation(20).tolist(),
        lambda: permutation(20).tolist(),
        lambda: sklearn.utils.shuffle(list(range(20))),
    ],
    ids=["random", "from random", "numpy", "from numpy", "sklearn"],
)
def test_a_dataset_function_draws_what_the_global_generators_would_with_its_seed(order):
    def dataset_fn(split, shuffle_files):
        return tf.data.Dataset.from_tensor_slices(order())

    source = seqio.FunctionDataSource(dataset_fn, ["train"])
    task = seedable_and_untrimmed(seqio.Task("drawn", source, {}))
    drawn = [int(number) for number in task.source.get_dataset("train", seed=7)]
    random.seed(7)
    np.random.seed(7)
    assert drawn == order()


def test_tensorflow_keeps_its_gpus_and_takes_their_memory_only_as_needed(
    data, tmp_path, monkeypatch
):
    gpu, calls = tf.config.PhysicalDevice("/physical_device:GPU:0", "GPU"), []
    monkeypatch.setattr(tf.config, "get_visible_devices", lambda kind: [gpu])
    monkeypatch.setattr(tf.config, "set_visible_devices", lambda *args: calls.append("hidden"))
    monkeypatch.setattr(tf.config.experimental, "set_memory_growth", lambda *a: calls.append(a))
    toy.model(tmp_path, data).train(toy.with_metrics(data), 0)
    assert set(calls) == {(gpu, True)}


LIBRARY_FIRST = """
import builtins, logging, sys
import mtf_model.pipeline
import t5.models, gin
gin.parse_config("MtfModel.batch_size = 2")
assert not logging.root.handlers, "logging.basicConfig would now do nothing"
for name in ("tensorflow.python.keras.callbacks", "t5.evaluation.metrics"):
    assert vars(sys.modules[name])["__builtins__"] is vars(builtins)
"""
LIBRARY_LAST = """
import gin, jax, seqio, t5.data, tensorflow.compat.v1 as tf
import mtf_model
assert tf.estimator.ModeKeys.TRAIN == "train"
t5.data.TaskRegistry.add("old", dataset_fn=lambda split, shuffle_files: None, splits=["train"],
    text_preprocessor=[], metric_fns=[], sentencepiece_model_path="words.model")
import mesh_tensorflow, t5.models
assert t5.models.MtfModel is mtf_model.MtfModel
"""


@pytest.mark.parametrize("program", [LIBRARY_FIRST, LIBRARY_LAST], ids=["first", "last"])
def test_other_libraries_load_as_usual_before_or_after_this_one(program):
    run("-c", program)
