"""Inference beside a trainer, which adds checkpoints and removes them."""

import shutil
import threading

import numpy as np
import pytest
import seqio
import toy

from mtf_model import MtfModel, UsageError
from mtf_model.checkpoint.directory import ModelDirectory


def test_eval_keeps_watching_and_can_score(copy_of_trained, untrained, data):
    seen = []

    def mean_score(targets, predictions):
        seen.append(np.mean(predictions))
        if len(seen) == 2:
            raise KeyboardInterrupt
        for path in untrained.glob("model.ckpt-0.*"):
            shutil.copy(path, copy_of_trained)
        pointer = 'model_checkpoint_path: "model.ckpt-0"'
        threading.Timer(0.1, (copy_of_trained / "checkpoint").write_text, [pointer]).start()
        return {}

    task = toy.mtf_model.register_task(
        "watched", validation=data / "test.csv", vocabulary=data / "words.model"
    )
    plain = seqio.Task(
        "watched", task.source, task.output_features, task.preprocessors, metric_fns=[mean_score]
    )
    with pytest.raises(KeyboardInterrupt):
        MtfModel(copy_of_trained, batch_size=24).eval(plain, None, eval_with_score=True)
    assert seen[1] < seen[0] - 5 < 0


@pytest.fixture
def three_steps(five_steps, tmp_path):
    later = shutil.ignore_patterns("model.ckpt-[3-5].*", "checkpoint")
    return shutil.copytree(five_steps("bitransformer", ()), tmp_path / "run", ignore=later)


def remove_step_1_during_step_0(directory, monkeypatch):
    """Stands for a trainer with `keep_checkpoint_max`, which removes it after the listing."""
    opened = ModelDirectory.open

    def open_and_remove(self, step, *others):
        for path in directory.glob("model.ckpt-1.*"):
            path.unlink()
        return opened(self, step, *others)

    monkeypatch.setattr(ModelDirectory, "open", open_and_remove)


@pytest.mark.parametrize("job", ["eval", "score", "predict"])
def test_all_passes_over_a_step_that_a_trainer_removes(
    job, three_steps, tmp_path, notices, monkeypatch
):
    remove_step_1_during_step_0(three_steps, monkeypatch)
    model, stem = MtfModel(three_steps), tmp_path / "out"
    if job == "eval":
        assert [each["step"] for each in model.eval("toy", "all", limit=2)] == [0, 2]
    elif job == "score":
        results = model.score(["red"], ["rot"], checkpoint_steps="all")
        assert results == [model.score(["red"], ["rot"], checkpoint_steps=n) for n in (0, 2)]
    else:
        (tmp_path / "in.txt").write_text("red\n")
        model.predict(tmp_path / "in.txt", stem, "all")
        assert sorted(path.name for path in tmp_path.glob("out*")) == ["out-0", "out-2"]
    assert sum("Step 1 was removed" in line for line in notices) == 1


def test_a_named_step_that_is_removed_is_not_replaced_by_another(
    three_steps, tmp_path, monkeypatch
):
    remove_step_1_during_step_0(three_steps, monkeypatch)
    (tmp_path / "in.txt").write_text("red\n")
    with pytest.raises(UsageError, match=r"Step 1 was removed.*keep_checkpoint_max"):
        MtfModel(three_steps).predict(tmp_path / "in.txt", tmp_path / "out", [0, 1])
    assert not (tmp_path / "out-1").exists()


def test_all_still_reports_a_damaged_step(three_steps):
    next(three_steps.glob("model.ckpt-1.data*")).unlink()
    with pytest.raises(UsageError, match=r"model.ckpt-1 cannot be read"):
        MtfModel(three_steps).score(["red"], ["rot"], checkpoint_steps="all")
