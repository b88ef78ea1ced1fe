"""The named learning rate schedules."""

import numpy as np
import pytest
import toy

from mtf_model import MtfModel, UsageError

AFTER_WARMING_UP = {
    "cosine": 0.1 + 0.9 * (1 + np.cos(np.pi * np.arange(1, 5) / 4)) / 2,
    "linear": [0.8, 0.6, 0.4, 0.2],
    "constant": [1] * 4,
}


@pytest.mark.parametrize("schedule", ["cosine", toy.long("linear"), toy.long("constant")])
def test_a_schedule_rises_to_the_learning_rate_and_is_remembered(
    schedule, command, trained, data, tmp_path
):
    run = ["train", "--model_dir", tmp_path, "--data", data / "train.csv", "--log_every", 1]
    run += ["--pretrained", trained("lm"), "--batch_size", 4]
    flags = ["--optimizer", "adamw", "--schedule", schedule, "--warmup_steps", 2]
    assert command(*run, *flags, "--learning_rate", 0.01, "--steps", 0)[0] == 0
    assert command(*run, "--steps", 6)[0] == 0
    expected = 0.01 * np.array([0.5, 1, *AFTER_WARMING_UP[schedule]])
    np.testing.assert_allclose(toy.logged(tmp_path, "learning_rate"), expected, 1e-5)
    assert any(name.endswith("adam_v") for name in toy.tensors(tmp_path))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"schedule": "cosine"}, "schedule='cosine' rises to a peak.* as learning_rate"),
        ({"warmup_steps": 5, "learning_rate": 0.1}, "warmup_steps=5 needs a schedule"),
    ],
)
def test_half_a_schedule_is_refused(options, message, untrained, tmp_path):
    with pytest.raises(UsageError, match=message):
        MtfModel(tmp_path, **options).finetune("toy", 1, untrained)
