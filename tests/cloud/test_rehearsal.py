"""The launcher's own commands on a stand-in for a TPU pod, in which each host is a process."""

import json
import shutil
import signal

import pytest
import toy
from google_cloud import GoogleCloud
from processes import wait_until

from mtf_model import MtfModel


@pytest.fixture
def cloud(tmp_path):
    with GoogleCloud(tmp_path / "cloud") as running:
        yield running


def succeed(process):
    status, output = process.finish()
    assert status == 0, output
    return output


def test_a_pod_trains_is_preempted_resumes_on_fewer_hosts_evaluates_and_predicts(
    cloud, data, tmp_path
):
    alone, run = tmp_path / "alone", tmp_path / "run"
    options = {**toy.SGD, "learning_rate_schedule": 0.1}
    toy.model(alone, data, ["dropout_rate = 0.1"], **options).train("toy", 0)
    shutil.copytree(alone, run)
    model = ("--model_dir", run, "--precision", "float32", "--model_parallelism", 2)
    train = ("train", *model, "--data", data / "train.csv", "--log_every", 1, "--steps")

    launcher = cloud.launch("--create", "v4-32", "--spot", "--wait", "--", *train, 10**6)
    wait_until(lambda: (run / "metrics.jsonl").exists() and toy.logged(run, "step"), launcher)
    indices = [int((cloud.home(worker) / "process_index").read_text()) for worker in range(4)]
    assert indices == [1, 2, 3, 0]
    cloud.signal(2, signal.SIGTERM)
    status, output = launcher.finish()
    assert [cloud.status(worker) for worker in range(4)] == [128 + signal.SIGTERM] * 4, output
    assert status != 0
    assert "pod still exists" in output
    stopped_at = toy.steps(run)[-1]
    assert stopped_at == toy.logged(run, "step")[-1]
    assert all(f"Saving step {stopped_at}:" in cloud.log(worker) for worker in range(4))

    succeed(cloud.launch("--delete"))
    last = stopped_at + 4
    succeed(cloud.launch("--create", "v4-16", "--wait", "--", *train, last))
    one_process = MtfModel(alone, log_every=1)
    one_process.train("toy", last)
    assert toy.logged(run, "loss") == pytest.approx(toy.logged(alone, "loss"), abs=1e-5)

    test = ("--data", data / "test.csv", "--json", "--limit", 8)
    succeed(cloud.launch("--wait", "--", "eval", *model, *test))
    printed = [[line for line in cloud.log(n).splitlines() if line[0] == "{"] for n in (0, 1)]
    assert list(map(len, printed)) == [1, 0]
    assert json.loads(printed[0][0]) == pytest.approx(one_process.eval("toy", limit=8), abs=1e-5)

    inputs = tmp_path / "inputs.txt"
    inputs.write_text("\n".join(toy.INPUTS[:8]))
    files = ("--input_file", inputs, "--output_file", "answers.txt")
    succeed(cloud.launch("--delete", "--", "predict", *model, *files))
    answers = (cloud.home(0) / "answers.txt").read_text().splitlines()
    assert answers == one_process.generate(toy.INPUTS[:8])
    assert not (cloud.home(1) / "answers.txt").exists()
    assert not cloud.nodes


BESIDE_A_TRAINER = """
import fcntl, pathlib, sys, pytest
from mtf_model import MtfModel, UsageError
from jax._src import xla_bridge

folder, exports, prompt = sys.argv[1:]
with open(pathlib.Path.home() / "chip.lock", "w") as trainers_hold:
    fcntl.flock(trainers_hold, fcntl.LOCK_EX)
    on_the_tpu = MtfModel(folder, tpu="local", precision="float32")
    assert on_the_tpu.plan()["devices"] == 1
    on_the_tpu.export(exports, format="stablehlo", program="score")
    assert not xla_bridge.backends_are_initialized()
    print("CPU:", MtfModel(folder).generate(prompt))
    with pytest.raises(UsageError, match="already in use.*leave tpu out"):
        on_the_tpu.generate(prompt)
print("TPU:", on_the_tpu.generate(prompt))
"""


def test_only_a_run_that_asks_for_the_tpu_claims_it(cloud, trained, tmp_path):
    cloud.create("pod", {"acceleratorType": "v4-8"})
    output = succeed(
        cloud.run_on(0, "-c", BESIDE_A_TRAINER, trained(), tmp_path / "out", "red cat")
    )
    assert "Give tpu='local' to use this machine's TPU" in output
    assert "CPU: rot katze" in output
    assert "TPU: rot katze" in output
    assert (cloud.home(0) / "process_index").exists()
