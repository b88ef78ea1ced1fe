"""That a command loads only the libraries that it needs, and that the rest still come when used."""

import json
import shutil
import subprocess
import sys

import toy

import mtf_model

FORMAT_1 = toy.FIXTURES / "format-1"
UNNEEDED = {
    *("t5", "seqio", "tensorflow_datasets", "tensorflow_estimator", "tensorflow_text", "keras"),
    *("pandas", "matplotlib", "sklearn", "h5py", "requests", "googleapiclient", "httpx"),
    "tensorflow._api.v2.feature_column",
}
COMMANDS = """
import json, sys
from mtf_model.cli import main
for sys.argv[1:] in json.loads(sys.argv[1]):
    assert main() == 0
print(json.dumps(list(sys.modules)))
"""


def run_in_one_process(*commands):
    """Returns the commands' lines of output, and the modules that they loaded."""
    program = [sys.executable, "-c", COMMANDS, json.dumps(commands, default=str)]
    result = subprocess.run(program, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    *lines, modules = result.stdout.splitlines()
    return lines, set(json.loads(modules))


def test_predicting_importing_and_training_on_a_file_load_no_t5_or_seqio(trained, data, tmp_path):
    theirs = mtf_model.MtfModel(trained()).export(tmp_path / "theirs", format="huggingface")
    # As a run on one of t5's objectives leaves it.
    pretrained = shutil.copytree(trained(), tmp_path / "pretrained")
    with open(pretrained / "operative_config.gin", "a") as config:
        config.write("import t5.data.preprocessors\nunsupervised.preprocessors = [@denoise]\n")
    (tmp_path / "in.txt").write_text("red cat\n")
    predict = ["predict", "--input_file", tmp_path / "in.txt", "--model_dir"]
    train = ["train", "--data", data / "train.csv", "--steps", "1", "--learning_rate", "0.03"]
    sizes = ["--batch_size", "16", "--sequence_length", "inputs=12,targets=10"]

    lines, loaded = run_in_one_process(
        [*predict, pretrained],
        [*predict, FORMAT_1 / "model"],
        ["import", theirs, "--model_dir", tmp_path / "imported"],
        [*predict, tmp_path / "imported", *sizes],
        [*train, *sizes, "--pretrained", theirs, "--model_dir", tmp_path / "tuned"],
    )
    assert (lines[0], lines[2]) == ("rot katze", "rot katze")
    assert toy.steps(tmp_path / "tuned") == [1]
    assert "mesh_tensorflow" in loaded
    assert loaded & UNNEEDED == set()


NAMESPACES = """
import importlib, sys
from mtf_model.cli import main
sys.argv[1:] = ["data", "missing.csv"]
main()
import tensorflow as tf
assert "tensorflow._api.v2.image" not in sys.modules
import tensorflow_estimator
for name in ("distribute", "lite", "image", "compat.v1.distribute", "__internal__.tracking"):
    real = sys.modules[f"tensorflow._api.v2.{name}"]
    assert dir(eval(f"tf.{name}")) == dir(real), name
"""


def test_a_commands_tensorflow_is_whole_once_another_library_needs_it():
    subprocess.run([sys.executable, "-c", NAMESPACES], check=True)


LATE_USES = """
import sys
import mtf_model
mtf_model.tune_process()
from mtf_model import MtfModel
import gin, tensorflow as tf
assert not {"t5", "keras", "tensorflow_estimator"} & set(sys.modules)

gin.bind_parameter("run.model_type", "lm")
gin.finalize()
import t5.data  # It registers configurables, which a locked gin would refuse.
with gin.unlock_config():
    gin.bind_parameter("select_random_chunk.max_length", 7)
assert gin.query_parameter("t5.data.preprocessors.select_random_chunk.max_length") == 7

from tensorflow.compat.v1.estimator import ModeKeys, RunConfig
import tensorflow_estimator.python.estimator.api._v1.estimator as real
assert RunConfig is real.RunConfig and ModeKeys.PREDICT == real.ModeKeys.PREDICT
assert tf.estimator.SessionRunHook is real.SessionRunHook
assert tf.estimator.CheckpointSaverListener is real.CheckpointSaverListener
assert tf.keras.layers.Dense(3)(tf.ones([1, 2])).shape == (1, 3)

import t5
assert t5.evaluation.metrics.accuracy(["a", "b"], ["a", "c"]) == {"accuracy": 50}
assert round(t5.evaluation.metrics.bleu(["a b c d"], ["a b c d"])["bleu"]) == 100
"""


def test_what_is_not_loaded_at_once_comes_when_a_script_uses_it():
    subprocess.run([sys.executable, "-c", LATE_USES], check=True)
