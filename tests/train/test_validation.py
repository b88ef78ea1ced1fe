"""Validation during a run: its split, the best step, and stopping early."""

import json
import math

import pytest
import toy
from processes import wait_until

from mtf_model import MtfModel, UsageError, register_task


@toy.estimator_if_long
def test_validation_keeps_the_best_checkpoint_and_stops_early(
    trained, runtime, data, tmp_path, command
):
    """Training on wrong answers makes the first validation the best."""
    wrong = toy.write_csv(tmp_path / "wrong.csv", [(text, "rot") for text, _ in toy.TRAIN])
    run = tmp_path / "run"
    flags = [
        *("train", "--model_dir", run, "--pretrained", trained(), "--data", wrong, "--steps", 100),
        *("--validation", data / "test.csv", "--validate_every", 3, "--patience", 2, "--profile"),
        *(
            "--keep_checkpoint_max",
            1,
            "--learning_rate",
            0.03,
            "--runtime",
            runtime,
            "--batch_size",
            16,
        ),
    ]
    assert command(*flags)[0] == 0
    validated = [
        s
        for s, loss in zip(toy.logged(run, "step"), toy.logged(run, "validation_loss"), strict=True)
        if loss
    ]
    assert validated == [402, 405, 408]
    best = validated[0]
    assert toy.steps(run) == [best, 408]
    metrics = MtfModel(run, runtime=runtime).eval("toy", "best")
    first = json.loads((run / "metrics.jsonl").read_text().splitlines()[1])
    assert (first["validation_loss"], first["validation_accuracy"]) == pytest.approx(
        (metrics["loss"], metrics["accuracy"])
    )
    assert list(run.glob("plugins/profile/*/*.xplane.pb"))
    assert toy.logged(run, "step")[0] == 401
    assert "the run is finished" in command(*flags)[2]
    model = MtfModel(run, runtime=runtime)
    assert [model.eval("toy", limit=1)["step"], model.eval("toy", -1, limit=1)["step"]] == [
        402,
        408,
    ]
    assert command("report", "--model_dir", run)[1] == f"{run}/report.png\n"
    assert (run / "report.png").read_bytes().startswith(b"\x89PNG")


def strict(text):
    return json.loads(text, parse_constant=lambda word: pytest.fail(f"{word} is not JSON"))


def test_a_metric_that_is_not_a_number_is_never_the_best(data, tmp_path):
    values, records = {1: math.nan, 2: 10, 3: 20, 4: math.inf, 5: 5}, []

    def rising(targets, scores):
        return {"quality": values[len(records) + 1]}

    options = {"validate_every": 1, "best_metric": "quality", "patience": 2}
    options["greater_is_better"] = True
    run = toy.steady_model(
        tmp_path, data, callbacks=[records.append], keep_checkpoint_max=1, **options
    )
    run.train(toy.with_metrics(data, [rising]), 20)
    assert toy.steps(tmp_path) == [3, 5]
    lines = (tmp_path / "metrics.jsonl").read_text().splitlines()
    assert [strict(line)["validation_quality"] for line in lines] == [None, 10, 20, None, 5]
    assert strict((tmp_path / "model.ckpt-5.json").read_text())["best"]["step"] == 3
    records.clear()
    assert math.isnan(run.eval("steps", -1)["quality"])
    assert (
        strict((tmp_path / "validation_eval/steps_5_metrics.json").read_text())["quality"] is None
    )


def test_a_step_is_on_disk_while_it_is_validated(data, tmp_path):
    """So a process that is killed there loses nothing."""
    calls = []

    def waiting(targets, scores):
        calls.append(None)
        if len(calls) > 1:  # The first call is the trial before training.
            wait_until(lambda: toy.steps(tmp_path))
        return {"saved": len(toy.steps(tmp_path))}

    toy.steady_model(tmp_path, data, validate_every=2).train(toy.with_metrics(data, [waiting]), 2)
    assert toy.logged(tmp_path, "validation_saved")[-1] == 1
    assert json.loads((tmp_path / "model.ckpt-2.json").read_text())["best"]["step"] == 2


def scripted(name, values):
    """Returns a metric that takes these values at steps 1, 2, ..., and the callback it needs."""
    logged = []

    def metric(targets, scores):
        return {name: values[len(logged)]}

    return metric, logged.append


@pytest.mark.parametrize(
    ("name", "best"), [("quality", 2), ("mean_edit", 3), ("hinge_loss", 3), ("loss", 6)]
)
def test_best_metric_picks_the_first_step_with_the_best_value(name, best, data, tmp_path):
    """The real loss falls at every step, and the scripted metric does not follow it."""
    metric, note = scripted("other" if name == "loss" else name, [20, 30, 10, 30, 10, 25])
    task = toy.with_metrics(data, [metric])
    options = {"validate_every": 1, "best_metric": name, "keep_checkpoint_max": 1}
    if name == "quality":
        options["greater_is_better"] = True
    for steps in (4, 6):  # The second run must remember the first one's best.
        toy.steady_model(tmp_path, data, callbacks=[note], **options).train(task, steps)
    losses = toy.logged(tmp_path, "validation_loss")
    assert losses == sorted(losses, reverse=True)
    assert toy.steps(tmp_path) == sorted({best, 6})
    chosen = MtfModel(tmp_path).eval(toy.with_metrics(data), "best")
    assert (chosen["step"], chosen["loss"]) == (best, pytest.approx(losses[best - 1], abs=1e-6))


@pytest.mark.quick
def test_validation_split_chooses_the_examples(data, tmp_path):
    wrong = [(text, "rot rot") for text in toy.INPUTS]
    files = {"validation": data / "test.csv", "test": toy.write_csv(tmp_path / "wrong.csv", wrong)}
    task = register_task("splits", train=data / "train.csv", **files, metrics=())
    run = toy.steady_model(tmp_path / "run", data, validate_every=2, validation_split="test")
    run.train(task, 2)
    logged = toy.logged(run.model_dir, "validation_loss")[-1]
    assert logged == pytest.approx(run.eval(task, split="test")["loss"], abs=1e-6)
    assert logged != pytest.approx(run.eval(task)["loss"], abs=0.01)

    with pytest.raises(UsageError, match="'dev'"):
        toy.steady_model(tmp_path, data, validate_every=2, validation_split="dev").train(task, 2)
