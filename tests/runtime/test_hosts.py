"""Two processes in one run: that they train as one device does, and stop together."""

import contextlib
import shutil
import sys

import pytest
import toy
from processes import Process, reserved_address, wait_until

DROPOUT = ["dropout_rate = 0.1"]


@contextlib.contextmanager
def two_hosts(*arguments):
    """Starts Python twice, with the coordinator in place of ADDRESS and the host's index last."""
    with reserved_address() as address, contextlib.ExitStack() as stack:
        given = [str(argument).replace("ADDRESS", address) for argument in arguments]
        yield [stack.enter_context(Process(sys.executable, *given, index)) for index in (0, 1)]


def two_trainers(directory, data, steps, save_every):
    return two_hosts(
        *("-m", "mtf_model", "train", "--model_dir", directory, "--data", data / "train.csv"),
        *("--steps", steps, "--log_every", 1, "--save_every", save_every),
        *("--mesh_shape", "batch:2,model:2", "--coordinator", "ADDRESS", "--hosts", 2),
        "--host_index",
    )


def from_step_0(whole, directory):
    later = shutil.ignore_patterns("model.ckpt-[1-5]*", "checkpoint", "metrics*")
    return shutil.copytree(whole, directory, ignore=later)


@pytest.mark.parametrize("model_type", ["bitransformer", toy.long("lm")])
def test_two_processes_train_as_one_device_does(model_type, five_steps, data, tmp_path):
    whole = five_steps(model_type, DROPOUT)
    split = from_step_0(whole, tmp_path / "split")
    with two_trainers(split, data, 5, save_every=1) as hosts:
        for host in hosts:
            status, output = host.finish()
            assert status == 0, output
    toy.assert_same_training(split, whole)


def assert_the_first_reports_the_seconds_death(first, second):
    second.kill()
    status, output = first.finish()
    assert status == 1, output
    assert "Another host of this run has stopped" in output.splitlines()[-1]


def test_when_one_host_dies_the_other_says_so_and_exits(five_steps, data, tmp_path):
    whole = five_steps("lm", DROPOUT)
    split = from_step_0(whole, tmp_path / "split")
    with two_trainers(split, data, 10**6, save_every=10) as hosts:
        wait_until(lambda: 20 in toy.steps(split), *hosts)
        assert_the_first_reports_the_seconds_death(*hosts)
    for name in ("loss", "objective"):
        assert toy.logged(split, name)[:5] == pytest.approx(toy.logged(whole, name), abs=1e-5)


STUCK_HOST = """
import sys, threading, mtf_model
mtf_model.MtfModel(
    "unused", mesh_shape="batch:2", coordinator=sys.argv[1], hosts=2, host_index=int(sys.argv[2])
)
print("joined", flush=True)
threading.Event().wait()
"""


def test_a_host_that_is_stuck_waiting_for_a_dead_one_exits_too():
    with two_hosts("-c", STUCK_HOST, "ADDRESS") as hosts:
        wait_until(lambda: all("joined\n" in host.output() for host in hosts), *hosts)
        assert_the_first_reports_the_seconds_death(*hosts)


FAILING_HOST = """
import sys, mtf_model, tensorflow as tf
folder, data, address, fault, index = sys.argv[1:]
options = {
    "callback": {"callbacks": [lambda record: 1 / (record["step"] - 3)]},
    "spike": {"learning_rate_schedule": lambda step: tf.where(tf.equal(step, 6), 1e30, 0.01)},
}
model = mtf_model.MtfModel(
    folder, mesh_shape="batch:2", fully_sharded=True, coordinator=address, hosts=2,
    host_index=int(index), log_every=1, **options[fault],
)
model.train(mtf_model.register_task("toy", train=data), 1000)
"""


def errors_of_two_hosts(folder, data, fault):
    toy.steady_model(folder, data).train("toy", 0)
    with two_hosts("-c", FAILING_HOST, folder, data / "train.csv", "ADDRESS", fault) as hosts:
        return [host.finish()[1] for host in hosts]


@pytest.mark.long
def test_an_error_on_one_host_has_all_save_together(data, tmp_path):
    first, second = errors_of_two_hosts(tmp_path, data, "callback")
    assert "ZeroDivisionError" in first
    assert f"another host has stopped the run. The last good checkpoint is {tmp_path}" in second
    assert toy.steps(tmp_path)[-1] == toy.logged(tmp_path, "step")[-1] >= 3


@pytest.mark.long
def test_hosts_that_diverge_recover_the_last_finite_step_together(data, tmp_path):
    for errors in errors_of_two_hosts(tmp_path, data, "spike"):
        assert f"The last good checkpoint is {tmp_path}/model.ckpt-6." in errors
    assert toy.steps(tmp_path) == [0, 6]
