"""That the original libraries work after `import mtf_model`, in a fresh process."""

import importlib.metadata
import re
import subprocess
import sys
import tomllib

import numpy as np
import pytest
import toy

from mtf_model import MtfModel

OLD_SCRIPT = """
import sys
import tensorflow.compat.v1 as tf
tf.disable_v2_behavior()
import gin, mesh_tensorflow, t5, t5.models
assert "torch" not in sys.modules and "pkg_resources" not in sys.modules
assert t5.models.MtfModel is t5.models.mtf_model.MtfModel
assert t5.models.MtfModel.__module__ == "mtf_model.model"

start, data, out = sys.argv[1:]
gin.parse_config_file(start + "/operative_config.gin")
def dataset_fn(split, shuffle_files=False):
    lines = tf.data.TextLineDataset(data + "/train.csv").skip(1)
    fields = lines.map(lambda line: tf.io.decode_csv(line, ["", ""]))
    return fields.map(lambda inputs, targets: {"inputs": inputs, "targets": targets})

t5.data.TaskRegistry.add(
    "old", dataset_fn=dataset_fn, splits=["train", "validation"], text_preprocessor=[],
    sentencepiece_model_path=data + "/words.model",
    metric_fns=[t5.evaluation.metrics.accuracy],
)
for runtime in ("xla", "estimator"):
    model = t5.models.MtfModel(f"{out}/{runtime}", None, batch_size=8, runtime=runtime, log_every=1)
    model.finetune(mixture_or_task_name="old", pretrained_model_dir=start, finetune_steps=5)
    model.batch_size = model._sequence_length["inputs"] * 4
    model.eval("old", checkpoint_steps="all")
    model.predict(data + "/test.csv", f"{out}/{runtime}/predicted", temperature=0,
                  sentencepiece_model_path=data + "/words.model")
    model.score(["red"], ["rot"], scores_file=f"{out}/{runtime}/scored")
model.export(f"{out}/export")

# This schedule has a tf.cond, which here would be of TensorFlow 1's kind.
slanted = mesh_tensorflow.transformer.learning_rate_schedules.slanted_triangular
model = t5.models.MtfModel(f"{out}/slanted", None, learning_rate_schedule=slanted, log_every=1)
model.finetune("old", 20, start)
"""


def test_an_old_script_with_tensorflow_1_behaviour_runs_on_both_runtimes(trained, data, tmp_path):
    (tmp_path / "old.py").write_text(OLD_SCRIPT)
    script = [tmp_path / "old.py", trained("lm"), data, tmp_path]
    subprocess.run([sys.executable, "-m", "mtf_model", *script], check=True)
    xla, estimator = tmp_path / "xla", tmp_path / "estimator"
    toy.assert_close(toy.weights(estimator), toy.weights(xla), 1e-4)
    for name in ("validation_eval/old_405_predictions", "predicted-405"):
        assert (xla / name).read_text() == (estimator / name).read_text() != ""
    expected, _ = MtfModel(xla).score(["red"], ["rot"])
    np.testing.assert_allclose(np.loadtxt(estimator / "scored.scores"), expected[0], 0, 1e-4)
    assert len(list((tmp_path / "export").glob("*/saved_model.pb"))) == 1
    rates = np.interp(range(20), [0, 2, 20], [0.01 / 32, 0.01, 0.01 / 32])
    np.testing.assert_allclose(toy.logged(tmp_path / "slanted", "learning_rate"), rates, 1e-5)


@pytest.mark.quick
def test_a_nightly_has_the_lower_bound_without_which_pip_23_finds_no_version():
    project = tomllib.loads((toy.ROOT / "pyproject.toml").read_text())["project"]
    nightlies = [line for line in project["dependencies"] if "-nightly" in line]
    assert nightlies
    assert all(re.search(r">=[\d.]+dev", line) for line in nightlies)


@pytest.mark.quick
def test_no_two_locked_packages_ship_one_file():
    lock = (toy.ROOT / "requirements" / "lock.txt").read_text()
    owners = {}
    for distribution in importlib.metadata.distributions():
        name = distribution.name.lower().replace("_", "-")
        if f"\n{name}==" in lock:
            for file in distribution.files:
                if file.suffix == ".py":
                    assert owners.setdefault(str(file), name) == name, file
    assert owners["seqio/__init__.py"] == "seqio"
