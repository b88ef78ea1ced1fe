"""Training on both runtimes: that they agree, and that each argument takes effect."""

import functools
import shutil

import mesh_tensorflow as mtf
import numpy as np
import pytest
import toy
from mesh_tensorflow.transformer import learning_rate_schedules as schedules

from mtf_model import MtfModel, UsageError


def test_the_runtimes_train_alike_and_continue_each_others_checkpoints(untrained, tmp_path):
    for runtime in ("xla", "estimator"):
        shutil.copytree(untrained, tmp_path / runtime)
        options = {"runtime": runtime, "log_every": 1, "learning_rate_schedule": 0.01}
        MtfModel(tmp_path / runtime, save_checkpoints_steps=10, **options).train("toy", 20)
    losses = toy.logged(tmp_path / "xla", "loss")
    assert len(losses) == 20
    assert losses[-1] < losses[0] - 0.5
    np.testing.assert_allclose(toy.logged(tmp_path / "estimator", "loss"), losses, 0, 1e-4)
    toy.assert_close(toy.weights(tmp_path / "estimator"), toy.weights(tmp_path / "xla"), 1e-4)

    for first, second in (("xla", "estimator"), ("estimator", "xla")):
        mixed = shutil.copytree(tmp_path / first, tmp_path / f"{first} then {second}")
        for path in [*mixed.glob("model.ckpt-20.*"), mixed / "checkpoint"]:
            path.unlink()
        MtfModel(mixed, runtime=second, log_every=1).train("toy", 20)
        np.testing.assert_allclose(toy.logged(mixed, "loss"), losses, 0, 1e-4)
        toy.assert_close(toy.weights(mixed), toy.weights(tmp_path / "xla"), 1e-4)


@pytest.mark.parametrize(
    "model_type",
    [pytest.param("lm", marks=pytest.mark.quick), toy.long("delimited_lm"), toy.long("aligned")],
)
def test_the_runtimes_agree_on_single_stack_models_from_one_seed(model_type, data, tmp_path):
    for runtime in ("xla", "estimator"):
        options = {"model_type": model_type, "runtime": runtime, "seed": 7}
        toy.model(tmp_path / runtime, data, ["dropout_rate = 0.1"], **options).train("toy", 4)
    losses = [toy.logged(tmp_path / runtime, "loss") for runtime in ("xla", "estimator")]
    np.testing.assert_allclose(*losses, rtol=0, atol=1e-4)
    toy.assert_close(toy.weights(tmp_path / "estimator"), toy.weights(tmp_path / "xla"), 1e-4)


@pytest.mark.quick
def test_the_logged_loss_is_nats_per_real_token_however_rows_are_packed(untrained, tmp_path):
    rows = [row for row in toy.TRAIN if row[0].count(" ") == 1][:7]
    task = toy.task(tmp_path, rows)
    scores, _ = MtfModel(untrained).score(*zip(*rows, strict=True))
    tokens = sum(len(targets.split()) + 1 for _, targets in rows)
    # Three rows hold the seven examples, so the first batch is exactly one epoch.
    model = MtfModel(tmp_path / "run", batch_size=3, sequence_length=toy.LENGTHS)
    model.finetune(task, 1, untrained)
    assert toy.logged(tmp_path / "run", "examples") == [7]
    assert toy.logged(tmp_path / "run", "loss") == pytest.approx([-sum(scores) / tokens], abs=1e-5)


@toy.estimator_if_long
def test_noam_is_the_default_and_spans_the_fine_tuning_run(trained, runtime, tmp_path):
    bindings = ["learning_rate_schedule_noam.warmup_steps = 4"]
    model = MtfModel(tmp_path, runtime=runtime, log_every=1, extra_gin_bindings=bindings)
    model.finetune("toy", 20, trained())
    expected = [min(1, (20 - n) / 2) / np.sqrt(max(n, 4)) for n in range(20)]
    assert toy.logged(tmp_path, "learning_rate") == pytest.approx(expected, rel=1e-5)
    assert toy.logged(tmp_path, "step") == [toy.TRAINED_STEPS + n for n in range(1, 21)]
    assert any("_slot_v" in name for name in toy.tensors(tmp_path))  # Adafactor's state.

    before = toy.snapshot(tmp_path)
    model.finetune("toy", 20, trained())
    assert toy.snapshot(tmp_path) == before


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        (lambda step: 0.5 ** (1.0 + toy.tf.cast(step, "float32")), [0.5, 0.25, 0.125, 0.0625]),
        (
            [0.1, functools.partial(schedules.linear_decay, steps_or_fraction=1.0)],
            [0.1, 0.075, 0.05, 0.025],
        ),
        (
            functools.partial(schedules.linear_decay_learning_rate, total_train_steps=2),
            [0.1, 0.05, 0, 0],
        ),
    ],
    ids=["function", "factors", "never negative"],
)
def test_schedules(schedule, expected, data, tmp_path):
    options = {"optimizer": mtf.optimize.SgdOptimizer, "variable_filter": "transformer/rms_norm"}
    toy.model(tmp_path, data, model_type="lm", learning_rate_schedule=schedule, **options).train(
        "toy", 4
    )
    assert toy.logged(tmp_path, "learning_rate") == pytest.approx(expected)


def test_optimizer_rate_and_clipping_set_the_size_of_a_step(untrained, runtime, tmp_path):
    options = {"optimizer": mtf.optimize.SgdOptimizer, "learning_rate_schedule": 2.0}
    MtfModel(tmp_path, runtime=runtime, clip_gradient_norm=0.25, **options).finetune(
        "toy", 1, untrained
    )
    before, after = toy.weights(untrained), toy.weights(tmp_path)
    moved = np.sqrt(sum(np.sum((after[name] - before[name]) ** 2) for name in before))
    assert toy.logged(tmp_path, "gradient_norm")[0] > 0.25
    assert moved == pytest.approx(2.0 * 0.25, rel=1e-4)


@pytest.mark.parametrize(
    ("runtime", "rule"),
    [("xla", "DenseReluDense"), ("estimator", lambda variable: "DenseReluDense" in variable.name)],
)
def test_variable_filter_and_checkpoint_options(runtime, rule, untrained, tmp_path):
    model = MtfModel(
        tmp_path,
        runtime=runtime,
        variable_filter=rule,
        init_checkpoint=untrained / "model.ckpt-0",
        save_checkpoints_steps=2,
        keep_checkpoint_max=3,
        iterations_per_loop=4,
        log_every=3,
        validate_every=0,
    )
    model.train("toy", 7)
    before, after = toy.weights(untrained), toy.weights(tmp_path)
    changed = {name for name in before if not np.array_equal(before[name], after[name])}
    assert changed == {name for name in before if "DenseReluDense" in name} != set()
    assert toy.steps(tmp_path) == [4, 6, 7]
    assert toy.logged(tmp_path, "step") == [1, 3, 6, 7]


def test_a_seed_decides_the_initial_weights(untrained, data, tmp_path):
    for seed in (0, 1):
        toy.model(tmp_path / str(seed), data, seed=seed).train("toy", 0)
    toy.assert_close(toy.weights(tmp_path / "0"), toy.weights(untrained), 0)
    table, other = (toy.weights(tmp_path / seed)["shared/embedding"] for seed in "01")
    assert abs(np.corrcoef(table.ravel(), other.ravel())[0, 1]) < 0.1
    assert table.std() == pytest.approx(1, abs=0.05)


def test_epochs_are_counted_through_packing(untrained, tmp_path):
    MtfModel(tmp_path, batch_size=8, log_every=1).finetune("toy", None, untrained, epochs=2)
    *_, before_last, last = toy.logged(tmp_path, "examples")
    assert before_last < 2 * len(toy.TRAIN) <= last
    assert toy.logged(tmp_path, "epoch")[-1] == pytest.approx(last / len(toy.TRAIN), abs=1e-3)


def test_a_second_pretrained_model_is_not_silently_ignored(untrained, copy_of_trained):
    with pytest.raises(UsageError, match="holds a run that began from scratch"):
        MtfModel(copy_of_trained).finetune("toy", 5, untrained)
