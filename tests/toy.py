"""A task that a one-layer model learns in seconds, and ways to look at what a run left."""

import csv
import importlib.util
import io
import itertools
import json
import pathlib
import random
import re

import numpy as np
import pytest
import sentencepiece
import tensorflow as tf

import mtf_model

import mesh_tensorflow as mtf  # isort: skip

ROOT = pathlib.Path(__file__).parents[1]
FIXTURES = ROOT / "tests" / "fixtures"
# Adafactor magnifies the rounding noise in a gradient that should be zero, and SGD does not. Under
# SGD the first step's change in the weights is also the gradient itself, times the rate.
SGD = {"optimizer": mtf.optimize.SgdOptimizer, "learning_rate_schedule": 0.5, "batch_size": 8}
WORDS = {
    "red": "rot",
    "blue": "blau",
    "green": "gruen",
    "cat": "katze",
    "dog": "hund",
    "fox": "fuchs",
}
TRAINED_STEPS = 400
LENGTHS = {"inputs": 12, "targets": 10}
ONE_LAYER = ["num_layers = 1", "num_heads = 4", "d_kv = 8", "dropout_rate = 0.0"]


def examples():
    """Returns every sequence of one to three words with its translation, shuffled."""
    phrases = [words for n in (1, 2, 3) for words in itertools.product(WORDS, repeat=n)]
    random.Random(0).shuffle(phrases)
    return [(" ".join(words), " ".join(WORDS[word] for word in words)) for words in phrases]


TEST, TRAIN = examples()[:24], examples()[24:]
INPUTS, TARGETS = (list(side) for side in zip(*TEST, strict=True))


def write_csv(path, rows):
    with open(path, "w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([("inputs", "targets"), *rows])
    return path


def write_vocabulary(path, words, **ids):
    """Writes a SentencePiece model in which each word is a token."""
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(words),
        model_writer=model,
        model_type="word",
        vocab_size=len(words) + 3,
        minloglevel=2,
        **{"pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1, **ids},
    )
    path.write_bytes(model.getvalue())
    return path


def write_files(folder):
    write_csv(folder / "train.csv", TRAIN)
    write_csv(folder / "test.csv", TEST)
    write_vocabulary(folder / "words.model", [*WORDS, *WORDS.values()])


def model(path, data, bindings=(), **options):
    """Returns a one-layer model with the toy vocabulary."""
    defaults = {
        "gin_file": "t5.1.0.tiny",
        "extra_gin_bindings": [*ONE_LAYER, *bindings],
        "vocabulary": data / "words.model",
        "batch_size": 4,
        "sequence_length": LENGTHS,
        "log_every": 1,
        "validate_every": 0,
    }
    return mtf_model.MtfModel(path, **{**defaults, **options})


def steady_model(path, data, **options):
    """Returns a language model at a constant rate, so that runs of any length share one program."""
    options = {"model_type": "lm", "learning_rate_schedule": 0.01, **options}
    return model(path, data, ["dropout_rate = 0.1"], **options)


def with_metrics(data, metrics=(), validation=None):
    """Registers the toy task as "steps", with other metrics or another validation file."""
    files = {"train": data / "train.csv", "validation": validation or data / "test.csv"}
    return mtf_model.register_task("steps", **files, metrics=metrics)


def tensors(directory, step=None):
    """Reads a checkpoint with TensorFlow's own reader."""
    latest = step is None and tf.train.latest_checkpoint(str(directory))
    reader = tf.compat.v1.train.NewCheckpointReader(latest or f"{directory}/model.ckpt-{step}")
    return {name: reader.get_tensor(name) for name in reader.get_variable_to_shape_map()}


def weights(directory, step=None):
    found = tensors(directory, step)
    return {k: v for k, v in found.items() if k != "global_step" and "_slot_" not in k}


def logged(directory, name):
    lines = (pathlib.Path(directory) / "metrics.jsonl").read_text().splitlines()
    return [json.loads(line).get(name) for line in lines]


def steps(directory):
    """Returns the saved steps. A save that is under way has files of other names."""
    names = (
        re.fullmatch(r"model\.ckpt-(\d+)\.index", p.name) for p in pathlib.Path(directory).glob("*")
    )
    return sorted(int(name[1]) for name in names if name)


def snapshot(directory):
    return {p: p.read_bytes() for p in pathlib.Path(directory).rglob("*") if p.is_file()}


def rms(value):
    return np.sqrt(np.mean(np.square(value.astype(np.float64))))


def assert_close(actual, expected, tolerance):
    """Compares tensors by name, each relative to its root mean square."""
    assert actual.keys() == expected.keys()
    for name, value in expected.items():
        np.testing.assert_allclose(actual[name], value, 0, tolerance * rms(value), err_msg=name)


def task(folder, rows, **options):
    """Registers rows as both splits of a task."""
    path = write_csv(folder / "rows.csv", rows)
    return mtf_model.register_task("rows", train=path, validation=path, **options).name


def assert_same_training(split, whole):
    for name in ("loss", "objective"):
        np.testing.assert_allclose(logged(split, name), logged(whole, name), 0, 1e-5)
    assert_close(weights(split, 0), weights(whole, 0), 0)
    assert_close(learned(split, 5), learned(whole, 5), 1e-5)
    before, ours, theirs = learned(whole, 0), learned(split, 1), learned(whole, 1)
    for name, start in before.items():
        gradient, expected = ((start.astype(float) - after[name]) for after in (ours, theirs))
        # A gradient read off float32 weights is known only to their last place.
        unknown = np.spacing(np.maximum(np.abs(start), np.abs(theirs[name])))
        allowed = 1e-5 * np.sqrt(np.mean(expected**2)) + unknown
        assert (np.abs(gradient - expected) <= allowed).all(), name


def learned(directory, step):
    """Leaves out the keys' biases. A softmax ignores them, so they hold only rounding noise."""
    found = weights(directory, step)
    for name in [name for name in found if name.endswith("/k_bias")]:
        assert np.abs(found.pop(name)).max() < 1e-6, name
    return found


needs_libtpu = pytest.mark.skipif(
    not importlib.util.find_spec("libtpu"), reason="Compiling for a TPU needs libtpu"
)


def long(*values):
    """Marks parameters of a test to be run only with --long."""
    return pytest.param(*values, marks=pytest.mark.long)


# For a test whose half on the Estimator is slow, and whose subject is common to both runtimes.
estimator_if_long = pytest.mark.parametrize("runtime", ["xla", long("estimator")])
