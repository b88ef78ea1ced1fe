"""Whatever ends a run, its last finite step is on disk. What can be checked first, is."""

import collections
import contextlib
import errno
import json
import os
import random
import shutil
import signal

import mesh_tensorflow as mtf
import numpy as np
import pytest
import seqio
import tensorflow.compat.v1 as tf
import toy

from mtf_model import TrainingError, UsageError
from mtf_model.backends.interface import TrainState
from mtf_model.backends.xla.runtime import XlaRuntime
from mtf_model.checkpoint.directory import ModelDirectory
from mtf_model.data import packing
from mtf_model.io.progress import Progress
from mtf_model.pipeline import PipelineModel, weight
from mtf_model.score import scorer
from mtf_model.train.logging import MetricsLog

STEPS = 70


@pytest.fixture(scope="module")
def undisturbed(data, tmp_path_factory):
    path = tmp_path_factory.mktemp("undisturbed")
    toy.steady_model(path, data, save_checkpoints_steps=1).train("toy", STEPS)
    return path


class Faults:
    """Raises once at a chosen point, and notes the last step that the devices were given."""

    def __init__(self):
        self.point, self.taken = None, 0

    def arm(self, point, after_step, error):
        self.point, self.after_step, self.error = point, after_step, error

    def reach(self, point):
        if point == self.point and self.taken >= self.after_step:
            self.point = None
            raise self.error

    def before(self, point, function):
        def faulty(*args, **kwargs):
            self.reach(point)
            return function(*args, **kwargs)

        return faulty

    def in_steps(self, train_state):
        @contextlib.contextmanager
        def faulty(runtime, training):
            with train_state(runtime, training) as state:

                def step(batch, number):
                    self.reach("before a step")
                    outputs = state.step(batch, number)
                    self.reach("within a step")
                    self.taken = max(self.taken, number + 1)
                    return {name: Late(value) for name, value in outputs.items()}

                yield TrainState(step, self.before("the weights", state.weights))

        return faulty


class Late:
    """An output that is never ready until it is waited for, so that the host runs ahead."""

    def __init__(self, value):
        self._value = value

    def is_ready(self):
        return False

    def __float__(self):
        return float(self._value)


def test_an_exception_at_any_point_of_the_loop_leaves_the_last_step(
    undisturbed, data, tmp_path, monkeypatch
):
    faults, draw = Faults(), random.Random(0)
    patched = {
        "a batch": (packing, "packed_batch"),
        "the log": (MetricsLog, "write"),
        "the progress": (Progress, "update"),
        "validation": (scorer, "log_likelihoods"),
        "a save": (ModelDirectory, "commit"),
    }
    for point, (holder, name) in patched.items():
        monkeypatch.setattr(holder, name, faults.before(point, getattr(holder, name)))
    monkeypatch.setattr(XlaRuntime, "train_state", faults.in_steps(XlaRuntime.train_state))

    def metric(targets, scores):
        faults.reach("a metric")
        return {}

    points = [*patched, "a metric", "a callback", "before a step", "within a step", "the weights"]
    draw.shuffle(points)
    for point in points:
        # Inside a step, only a second signal raises the last two, and that stops at once.
        kinds = [RuntimeError, ZeroDivisionError, KeyboardInterrupt, SystemExit]
        error = draw.choice(kinds[:2] if point.endswith("a step") else kinds)(point)
        began = faults.taken
        faults.arm(point, began + draw.randint(1, 2), error)
        options = {
            "callbacks": [lambda record: faults.reach("a callback")],
            "iterations_per_loop": draw.randint(1, 3),
            "validate_every": 2 if point in ("validation", "a metric", "the weights") else None,
            "save_checkpoints_steps": 2 if point == "a save" else 1000,
        }
        with pytest.raises(type(error)) as raised:
            toy.steady_model(tmp_path, data, **options).train(
                toy.with_metrics(data, [metric]), STEPS
            )
        assert raised.value is error
        assert toy.steps(tmp_path)[-1] == faults.taken > began, point
        toy.assert_close(toy.tensors(tmp_path), toy.tensors(undisturbed, faults.taken), 0)

    toy.steady_model(tmp_path, data).train("toy", STEPS)
    toy.assert_close(toy.tensors(tmp_path), toy.tensors(undisturbed), 0)
    assert toy.logged(tmp_path, "examples")[-1] == toy.logged(undisturbed, "examples")[-1]


def test_a_closed_terminal_saves_the_step(undisturbed, data, tmp_path):
    previous = signal.signal(signal.SIGHUP, signal.SIG_DFL)

    def hang_up(record):
        # Without a handler, the signal would end the tests.
        assert signal.getsignal(signal.SIGHUP) != signal.SIG_DFL
        signal.raise_signal(signal.SIGHUP)
        signal.raise_signal(signal.SIGHUP)

    try:
        with pytest.raises(SystemExit, match=str(128 + signal.SIGHUP)):
            toy.steady_model(tmp_path, data, callbacks=[hang_up], iterations_per_loop=1).train(
                "toy", STEPS
            )
    finally:
        signal.signal(signal.SIGHUP, previous)
    toy.assert_close(toy.tensors(tmp_path), toy.tensors(undisturbed, 1), 0)


def test_a_last_save_that_fails_once_is_tried_again(undisturbed, data, tmp_path, monkeypatch):
    faults = Faults()
    faults.arm("a save", 0, OSError(errno.ESTALE, "Stale file handle"))
    replace, failing = os.replace, faults.before("a save", os.replace)
    monkeypatch.setattr(
        os,
        "replace",
        lambda old, new: (failing if str(new).endswith(".index") else replace)(old, new),
    )
    toy.steady_model(tmp_path, data).train("toy", 3)
    assert faults.point is None
    toy.assert_close(toy.tensors(tmp_path), toy.tensors(undisturbed, 3), 0)


def test_a_run_that_diverges_saves_the_last_step_with_a_finite_loss(tmp_path):
    """Each step of SGD multiplies the weight by 1 - 2 * 128.5 = -256, and the loss by 2 ** 16."""

    def scaled(x):
        return x * weight("w", [], tf.ones_initializer())

    def trained(path, steps, **options):
        sgd = {"optimizer": mtf.optimize.SgdOptimizer, "learning_rate_schedule": 128.5}
        pipeline = PipelineModel(
            path, [scaled], lambda y, _: y * y, [], batch_size=2, **sgd, **options
        )
        pipeline.train(np.ones(4), np.ones(4), steps)

    # Step 9 reads the weight of step 8, which is 2 ** 64. Its square is too large for float32.
    for name, every, expected in (("once", 1000, [7]), ("often", 5, [5, 7])):
        with pytest.raises(TrainingError, match=r"inf at step 9.* checkpoint is \S+ckpt-7\."):
            trained(tmp_path / name, 20, save_checkpoints_steps=every)
        assert toy.steps(tmp_path / name) == expected
        assert list(toy.weights(tmp_path / name).values()) == [(-256.0) ** 7]


class Raising(tf.train.SessionRunHook):
    def __init__(self, error):
        self.error, self.runs = error, 0

    def after_run(self, run_context, run_values):
        self.runs += 1
        if self.runs == 3:
            raise self.error


@pytest.mark.parametrize(
    ("ending", "error"),
    [
        ("the data ends", None),
        ("the data fails", tf.errors.InvalidArgumentError),
        toy.long("a hook fails", KeyError),
        ("the session is lost", TrainingError),
    ],
)
def test_the_estimator_saves_its_last_step(ending, error, data, tmp_path):
    def input_fn(params):
        def batch(number):
            with tf.control_dependencies([tf.Assert(number < 3, ["a bad record"])]):
                return {"targets": tf.identity(tf.fill([4, toy.LENGTHS["targets"]], 3))}

        return tf.data.Dataset.range(3 if ending == "the data ends" else 9).map(batch)

    hooks = {
        "a hook fails": [Raising(KeyError())],
        "the session is lost": [Raising(tf.errors.AbortedError(None, None, "preempted"))],
    }
    with pytest.raises(error) if error else contextlib.nullcontext():
        toy.steady_model(tmp_path, data).estimator().train(
            input_fn, hooks.get(ending), max_steps=100
        )
    assert toy.steps(tmp_path) == [3]
    assert toy.logged(tmp_path, "step") == [1, 2, 3]


def test_a_callback_that_raises_on_the_estimator_runtime(undisturbed, data, tmp_path):
    callback = lambda record: 1 / (record["step"] - 3)  # noqa: E731
    with pytest.raises(ZeroDivisionError):
        toy.steady_model(tmp_path, data, runtime="estimator", callbacks=[callback]).train(
            "toy", STEPS
        )
    assert toy.steps(tmp_path) == [3]
    saved = json.loads((tmp_path / "model.ckpt-3.json").read_text())
    assert saved["data"]["examples"] == toy.logged(undisturbed, "examples")[2]


@pytest.mark.long
def test_a_run_that_diverges_on_the_estimator_runtime(undisturbed, data, tmp_path):
    def spike(step):
        return tf.where(tf.equal(step, 6), 1e30, 0.01)

    run = toy.steady_model(tmp_path, data, runtime="estimator", learning_rate_schedule=spike)
    with pytest.raises(TrainingError, match=r"at step 8.* checkpoint is \S+ckpt-6\."):
        run.train("toy", STEPS)
    saved = json.loads((tmp_path / "model.ckpt-6.json").read_text())
    assert saved["data"]["examples"] == toy.logged(undisturbed, "examples")[5]


def broken(targets, predictions):
    return {"share": len(targets) / 0}


def wordy(targets, predictions):
    return {"sample": seqio.metrics.Text(predictions[0])}


@pytest.mark.parametrize(
    ("metrics", "options", "message"),
    [
        ("accuracy", {"best_metric": "acuracy"}, "Did you mean 'accuracy'"),
        ("pearson_corrcoef", {}, "needs numbers as targets"),
        ([broken], {}, "training has not begun: ZeroDivisionError"),
        ([wordy], {"best_metric": "sample"}, "only a number can rank steps"),
        ("accuracy", {"extra_gin_bindings": "Bitransformer.decode.beam_size = 0"}, "beam_size=0"),
        ("accuracy", {"callbacks": [lambda: None]}, "cannot be called with one argument"),
    ],
)
def test_what_would_fail_later_is_refused_before_the_first_step(
    metrics, options, message, data, tmp_path, monkeypatch
):
    monkeypatch.setattr(XlaRuntime, "train_state", lambda *_: pytest.fail("It trained."))
    with pytest.raises(UsageError, match=message):
        toy.model(tmp_path, data, validate_every=2, **options).train(
            toy.with_metrics(data, metrics), 4
        )


def test_a_disk_with_no_room_for_a_checkpoint_is_refused(data, tmp_path, monkeypatch):
    usage = collections.namedtuple("usage", "total used free")(10**9, 10**9 - 1000, 1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    with pytest.raises(UsageError, match=r"A checkpoint takes 0\.1 MB, and the disk"):
        toy.steady_model(tmp_path / "run", data).train("toy", 4)
    assert not (tmp_path / "run").exists()


def test_a_huge_validation_row_costs_only_one_context(data, tmp_path):
    rows = [*toy.TEST[:2], ("red " * 225_000, "rot"), *toy.TEST[2:]]
    huge = toy.with_metrics(data, validation=toy.write_csv(tmp_path / "long.csv", rows))
    run = toy.steady_model(tmp_path / "run", data, validate_every=2)
    run.train(huge, 2)
    assert run.eval(huge)["loss"] == toy.logged(tmp_path / "run", "validation_loss")[-1]


def test_targets_beyond_the_position_table_are_scored_whole(data, tmp_path):
    learned = {"layers": {"positions": "learned"}, "model_type": "lm"}
    run = toy.model(tmp_path / "run", data, ["Unitransformer.max_length = 24"], **learned)
    run.train("toy", 0)
    rows = toy.write_csv(tmp_path / "long.csv", [("red", "rot " * 11), ("red", "rot " * 30)])
    # An example's targets end with one more token.
    assert run.eval(toy.with_metrics(data, validation=rows))["tokens"] == 12 + 31


@pytest.mark.parametrize(("first", "second"), [({"batch_size": 2}, {}), ({"seed": 1}, {"seed": 2})])
def test_epochs_count_examples_across_a_change_of_settings(first, second, data, tmp_path):
    toy.steady_model(tmp_path, data, **first).train("toy", 6)
    for _ in range(2):
        toy.steady_model(tmp_path, data, **second).train("toy", epochs=2)
        *_, before, last = toy.logged(tmp_path, "examples")
        assert before < 2 * len(toy.TRAIN) <= last


def test_epochs_from_a_directorys_own_checkpoint_are_extra(data, tmp_path):
    toy.steady_model(tmp_path, data).train("toy", 6)
    done = toy.logged(tmp_path, "examples")[-1]
    toy.steady_model(tmp_path, data, keep_checkpoint_max=1).finetune(
        "toy", None, tmp_path, epochs=0.5
    )
    toy.steady_model(tmp_path, data).train("toy", epochs=1)
    *_, before, last = toy.logged(tmp_path, "examples")
    assert before < done + len(toy.TRAIN) <= last


def test_a_run_says_where_its_weights_come_from(undisturbed, data, tmp_path, notices):
    toy.steady_model(tmp_path, data).train("toy", 5, init_checkpoint=undisturbed / "model.ckpt-4")
    assert f"The weights come from {undisturbed}/model.ckpt-4." in " ".join(notices)


@pytest.mark.parametrize("target", ["rot\nblau", "rot\tblau", "rot  blau", "\uff52ot"])
def test_targets_that_the_vocabulary_cannot_write_are_named(target, data, tmp_path, notices):
    toy.steady_model(tmp_path / "run", data).train(
        toy.task(tmp_path, [("red\nblue", "rot"), ("a", target)]), 0
    )
    (warning,) = (line for line in notices if "cannot write" in line)
    assert f"1 of the 2 targets in {tmp_path}/rows.csv exactly: {target!r} comes out as" in warning
