"""Two processes in one run: that they train as one device does, and stop together."""

import contextlib
import re
import shutil
import signal
import sys

import bucket as buckets
import pytest
import toy
from conftest import require
from processes import Process, reserved_address, wait_until

from mtf_model import MtfModel
from mtf_model.backends import hosts as cluster

DROPOUT = ["dropout_rate = 0.1"]


@contextlib.contextmanager
def two_hosts(*arguments):
    """Starts Python twice, with the coordinator in place of ADDRESS and the host's index last."""
    with reserved_address() as address, contextlib.ExitStack() as stack:
        given = [address if argument == "ADDRESS" else argument for argument in arguments]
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


@pytest.mark.parametrize(
    ("model_type", "split"),
    [
        toy.long("bitransformer", ["--mesh_shape", "stage:2"]),
        toy.long("lm", ["--mesh_shape", "stage:2,batch:2,model:2"]),
        toy.long("bitransformer", ["--mesh_shape", "stage:2,sequence:2", "--virtual_stages", 2]),
        toy.long("lm", ["--mesh_shape", "stage:2"]),
    ],
    ids=str,
)
def test_two_stages_on_two_processes_train_and_validate_as_one_device_does(
    model_type, split, five_steps, data, tmp_path
):
    whole = five_steps(model_type, DROPOUT, microbatches=2)
    staged = from_step_0(whole, tmp_path / "staged")
    train = ["-m", "mtf_model", "train", "--model_dir", staged, "--data", data / "train.csv"]
    train += ["--steps", 5, "--log_every", 1, "--save_every", 1, "--microbatches", 2, *split]
    train += ["--validation", data / "test.csv", "--validate_every", 5]
    with two_hosts(*train, "--coordinator", "ADDRESS", "--hosts", 2, "--host_index") as hosts:
        for host in hosts:
            status, output = host.finish()
            assert status == 0, output
    toy.assert_same_training(staged, whole)
    expected = MtfModel(whole).eval("toy")["loss"]
    assert toy.logged(staged, "validation_loss")[-1] == pytest.approx(expected, abs=1e-5)


@pytest.mark.long
def test_two_processes_train_and_validate_adapters_as_one_does(command, trained, data, tmp_path):
    flags = ["--pretrained", trained(), "--teacher", trained(), "--lora_rank", 2, "--steps", 3]
    flags += ["--data", data / "train.csv", "--validation", data / "test.csv", "--batch_size", 4]
    assert command("train", "--model_dir", tmp_path / "whole", *flags)[0] == 0
    flags += ["--mesh_shape", "batch:2,model:2", "--fully_sharded", "--coordinator", "ADDRESS"]
    train = ("-m", "mtf_model", "train", "--model_dir", tmp_path / "split", *flags)
    with two_hosts(*train, "--hosts", 2, "--host_index") as hosts:
        for host in hosts:
            status, output = host.finish()
            assert status == 0, output
    split, whole = tmp_path / "split", tmp_path / "whole"
    assert toy.tensors(split).keys() == toy.tensors(whole).keys()
    for name in ("objective", "validation_loss"):
        assert toy.logged(split, name) == pytest.approx(toy.logged(whole, name), abs=1e-5)


@pytest.mark.long
def test_two_processes_learn_from_a_reward_as_one_does(command, trained, data, tmp_path):
    flags = ["--pretrained", trained(), "--objective", "grpo", "--reward", "chrf", "--steps", 2]
    flags += ["--data", data / "train.csv", "--temperature", 3, "--lora_rank", 2, "--log_every", 1]
    split, whole = tmp_path / "split", tmp_path / "whole"
    assert command("train", "--model_dir", whole, *flags)[0] == 0
    flags += ["--mesh_shape", "batch:2,model:2", "--coordinator", "ADDRESS", "--hosts", 2]
    train = ("-m", "mtf_model", "train", "--model_dir", split, *flags)
    with two_hosts(*train, "--host_index") as hosts:
        for host in hosts:
            status, output = host.finish()
            assert status == 0, output
    assert toy.logged(split, "samples") == toy.logged(whole, "samples")
    assert min(norms := toy.logged(whole, "gradient_norm")) > 0
    assert toy.logged(split, "gradient_norm") == pytest.approx(norms, rel=1e-3)


LIST_OF_LAYERS = """
import runpy, sys
from mtf_model.pipeline import PipelineModel
example, folder, address, index = sys.argv[1:]
alexnet = runpy.run_path(example)
parts = (alexnet[name] for name in ("LAYERS", "cross_entropy", "INPUT_DIMS"))
cluster = {"coordinator": address, "hosts": 2, "host_index": int(index), "pipeline_stages": 2}
model = PipelineModel(folder, *parts, microbatches=4, log_every=1, **cluster if address else {})
model.train(*alexnet["digits"](), 3)
print("loss:", model.eval(*alexnet["digits"]())["loss"])
"""


@pytest.mark.long
def test_two_processes_train_a_list_of_layers_as_one_does(tmp_path):
    program = ("-c", LIST_OF_LAYERS, toy.ROOT / "examples" / "alexnet.py")
    with Process(sys.executable, *program, tmp_path / "whole", "", 0) as alone:
        results = [alone.finish()]
    with two_hosts(*program, tmp_path / "split", "ADDRESS") as hosts:
        results += [host.finish() for host in hosts]
    assert [status for status, _ in results] == [0, 0, 0], results
    expected, *losses = (float(re.search("(?m)^loss: (.*)", output)[1]) for _, output in results)
    assert losses == pytest.approx([expected] * 2, abs=1e-5)
    split, whole = (toy.logged(tmp_path / name, "loss") for name in ("split", "whole"))
    assert split == pytest.approx(whole, abs=1e-5)


@pytest.mark.long
def test_when_one_host_dies_the_other_fails_and_a_rerun_resumes(five_steps, data, tmp_path):
    whole = five_steps("lm", DROPOUT)
    split = from_step_0(whole, tmp_path / "split")
    with two_trainers(split, data, 10**6, save_every=10) as hosts:
        wait_until(lambda: 20 in toy.steps(split), *hosts)
        hosts[1].kill()
        assert hosts[0].finish()[0] != 0
    last = toy.steps(split)[-1] + 2
    with two_trainers(split, data, last, save_every=10) as hosts:
        assert [host.finish()[0] for host in hosts] == [0, 0]
    assert toy.logged(split, "step") == list(range(1, last + 1))
    for name in ("loss", "objective"):
        assert toy.logged(split, name)[:5] == pytest.approx(toy.logged(whole, name), abs=1e-5)


STUCK_HOST = """
import sys, threading
from mtf_model.config.settings import check_settings
from mtf_model.backends import hosts
hosts.join(check_settings({"coordinator": sys.argv[1], "hosts": 2, "host_index": int(sys.argv[2])}))
print("joined", flush=True)
threading.Event().wait()
"""


@pytest.mark.long
def test_sigterm_ends_a_host_and_the_heartbeat_ends_one_that_is_stuck():
    with two_hosts("-c", STUCK_HOST, "ADDRESS") as (first, second):
        wait_until(lambda: all("joined\n" in h.output() for h in (first, second)), first, second)
        second.terminate()
        assert second.finish()[0] == -signal.SIGTERM
        status, output = first.finish()
        assert status != 0
        assert "stopped sending heartbeats" in output


SLURM_TASK = """
import os, socket, sys
folder, scratch, address, index = sys.argv[1:]
os.environ.update(
    SLURM_JOB_ID="1", SLURM_STEP_NODELIST="127.0.0.1", SLURM_NTASKS="2", SLURM_PROCID=index,
    SLURM_LOCALID="0", JAX_COORDINATOR_BIND_ADDRESS=address, JAX_COORDINATOR_PORT=address[10:],
    JAX_COMPILATION_CACHE_DIR=f"{scratch}/compiled", JAX_DISABLE_MOST_OPTIMIZATIONS="1",
)
import jax, pytest
from mtf_model import MtfModel, UsageError, register_task
from mtf_model.errors import HostLostError
from mtf_model.backends import hosts

assert MtfModel(folder).plan() and not jax.distributed.is_initialized()
model = MtfModel(folder, mesh_shape="batch:2")
socket.gethostname, real = lambda: f"node{index}", socket.gethostname
model._workspace.builder.join_hosts()
socket.gethostname = real
assert jax.config.read("jax_cuda_visible_devices") == "all"

print("samples:", model.generate(["red cat"] * 4, temperature=5.0))
model.predict(f"{scratch}/inputs.txt", f"{scratch}/host{index}", temperature=5.0)
assert jax.config.jax_compilation_cache_dir == f"{scratch}/compiled"
assert jax.config.values["jax_enable_preemption_service"]
with pytest.raises(UsageError, match="Host 1 has seed=1, and host 0 has 0"):
    MtfModel(folder, mesh_shape="batch:2", seed=int(index)).generate("red")
with pytest.raises(UsageError, match="must span all 2 devices"):
    MtfModel(folder).generate("red")
with pytest.raises(UsageError, match="Host 1 has other inputs than host 0"):
    model.generate([["red cat", "red dog"][int(index)]] * 4, temperature=5.0)
with pytest.raises(UsageError, match="Host 1 has come to '1', and host 0 to '0'"):
    hosts.barrier(index)
with pytest.raises(UsageError, match="Host 1 has other training data"):
    rows = register_task("rows", train=[("red", "rot"), ("cat", index)])
    MtfModel(f"{scratch}/new", mesh_shape="batch:2", batch_size=2).finetune(rows, 1, folder)
with pytest.raises(OSError, match="No such file.*absent"):
    hosts.broadcast("test", lambda: open("/absent"))
assert hosts.all_gather("test", lambda: index) == ["0", "1"]
if index == "0":
    with pytest.raises(HostLostError):
        hosts.barrier("test")
"""


def test_slurm_tasks_find_each_other_and_agree(trained, tmp_path):
    (tmp_path / "inputs.txt").write_text("red cat\n" * 4)
    with two_hosts("-c", SLURM_TASK, trained("lm"), tmp_path, "ADDRESS") as hosts:
        statuses, outputs = zip(*(host.finish() for host in hosts), strict=True)
    assert statuses == (0, 0), outputs
    first, second = (re.search("samples: .*", output)[0] for output in outputs)
    assert first == second
    assert [path.name for path in tmp_path.glob("host*")] == [f"host0-{toy.TRAINED_STEPS}"]


@pytest.mark.parametrize(
    ("coordinator", "bound"),
    [
        ("127.0.0.1:5", "127.0.0.1:5"),
        ("[::1]:5", "[::1]:5"),
        ("node1:5", None),
        ("10.0.0.1:5", None),
    ],
)
def test_a_coordinator_listens_on_its_own_name_only_if_that_is_loopback(coordinator, bound):
    assert cluster._bind_address(coordinator) == bound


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


def test_two_hosts_lose_nothing_when_one_is_killed():
    require(buckets.can_be_built(), "The mock bucket needs g++")
    script = toy.ROOT / "scripts/checks/kill_and_resume.py"
    with Process(sys.executable, script, "--hosts", 2, "--kills", 3, "--bucket") as process:
        status, output = process.finish()
    assert status == 0, output
