"""Every way of splitting a model computes what one device does."""

import contextlib
import shutil
import socket
import subprocess
import sys
import time

import numpy as np
import pytest
import toy
from toy import assert_same_training, long

from mtf_model import MtfModel

DROPOUT = ["dropout_rate = 0.1"]
EXPERTS = [
    "import mesh_tensorflow.transformer.moe",
    "make_layer_stack.layers = [@SelfAttention, @MoE1D]",
    "decoder/make_layer_stack.layers = [@SelfAttention, @EncDecAttention, @MoE1D]",
    "MoE1D.num_experts = 4",
    "MoE1D.hidden_size = 16",
    "MoE1D.group_size = 10",
    "MoE1D.second_policy_train = 'all'",
]
MESHES = {
    "batch": {"mesh_shape": "batch:4"},
    "model": {"mesh_shape": "model:4", "autostack": False},
    "both": {"mesh_shape": "batch:2,model:2"},
    "fully sharded": {"mesh_shape": "batch:2,model:2", "fully_sharded": True},
}


@pytest.mark.parametrize(
    ("model_type", "mesh"),
    [
        ("bitransformer", "both"),
        *(("lm", mesh) for mesh in ("batch", "model", "fully sharded")),
        long("lm", "both"),
        *(long("bitransformer", mesh) for mesh in ("batch", "model", "fully sharded")),
    ],
)
def test_meshes_train_as_one_device_does_with_dropout(model_type, mesh, five_steps):
    assert_same_training(
        five_steps(model_type, DROPOUT, **MESHES[mesh]), five_steps(model_type, DROPOUT)
    )


@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        ("bitransformer", {"mesh_shape": "batch:2,model:2", "runtime": "estimator"}),
        ("lm", {"mesh_shape": "model:4", "mesh_devices": [f"cpu:{n}" for n in range(4)]}),
        long("lm", {"mesh_shape": "batch:4", "runtime": "estimator", "autostack": False}),
    ],
    ids=["both", "model on named devices", "batch"],
)
def test_the_estimator_splits_alike(model_type, options, five_steps):
    assert_same_training(
        five_steps(model_type, DROPOUT, **options), five_steps(model_type, DROPOUT)
    )


@pytest.mark.parametrize(
    ("model_type", "runtime"), [long("bitransformer", "xla"), ("lm", "xla"), ("lm", "estimator")]
)
def test_microbatches(model_type, runtime, five_steps):
    split = five_steps(model_type, [], microbatches=2, mesh_shape="batch:2", runtime=runtime)
    assert_same_training(split, five_steps(model_type, []))


@pytest.mark.parametrize(
    ("model_type", "runtime"), [long("bitransformer", "xla"), ("lm", "xla"), ("lm", "estimator")]
)
def test_experts(model_type, runtime, five_steps):
    split = five_steps(
        model_type, EXPERTS, mesh_shape="batch:2", runtime=runtime, sequence_length=10
    )
    assert_same_training(split, five_steps(model_type, EXPERTS, sequence_length=10))


def test_ensembles(five_steps, runtime):
    bindings, members = ["Unitransformer.ensemble = 2"], {"ensemble_inputs": 2}
    whole = five_steps("lm", bindings, **members)
    assert_same_training(
        five_steps("lm", bindings, mesh_shape="ensemble:2", runtime=runtime, **members), whole
    )
    alone = toy.logged(five_steps("lm", []), "examples")
    assert toy.logged(whole, "examples")[1] == alone[3]  # Each member has batches of its own.


@pytest.mark.parametrize("runtime", ["xla", long("estimator")])
def test_decoding_and_scoring_on_a_mesh(trained, runtime):
    split = MtfModel(trained(), mesh_shape="batch:2,model:2", runtime=runtime, batch_size=24)
    whole = MtfModel(trained(), batch_size=24)
    for options in ({}, {"beam_size": 4}, {"temperature": 2.0, "top_k": 5, "seed": 3}):
        assert split.generate(toy.INPUTS, **options) == whole.generate(toy.INPUTS, **options)
    np.testing.assert_allclose(
        *(m.score(toy.INPUTS, toy.TARGETS)[0] for m in (split, whole)), 0, 1e-5
    )


def test_adafactors_state_moves_between_meshes_with_the_data_position(data, tmp_path):
    # These sizes are large enough for Adafactor to factor its state.
    bindings = [*DROPOUT, "AdafactorOptimizer.min_dim_size_to_factor = 16"]
    options = {"model_type": "lm", "learning_rate_schedule": 0.01}
    toy.model(tmp_path / "whole", data, bindings, **options).train("toy", 6)
    for last, mesh in (
        (3, {"mesh_shape": "batch:2", "fully_sharded": True}),
        (6, {"mesh_shape": "model:2"}),
    ):
        toy.model(tmp_path / "moved", data, bindings, **options, **mesh).train("toy", last)
    np.testing.assert_allclose(
        *(toy.logged(tmp_path / run, "loss") for run in ("moved", "whole")), 0, 1e-5
    )
    toy.assert_close(toy.weights(tmp_path / "moved"), toy.weights(tmp_path / "whole"), 1e-4)


def free_address():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{probe.getsockname()[1]}"


def start_two_hosts(directory, data, steps):
    flags = [
        *("train", "--model_dir", directory, "--data", data / "train.csv", "--steps", steps),
        *(
            "--log_every",
            1,
            "--save_every",
            1 if steps == 5 else 10,
            "--mesh_shape",
            "batch:2,model:2",
        ),
        *("--coordinator", free_address(), "--hosts", 2, "--host_index"),
    ]
    command = [sys.executable, "-m", "mtf_model", *map(str, flags)]
    return [
        subprocess.Popen([*command, index], stderr=subprocess.PIPE, text=True) for index in "01"
    ]


def from_step_0(whole, directory):
    return shutil.copytree(
        whole,
        directory,
        ignore=shutil.ignore_patterns("model.ckpt-[1-5]*", "checkpoint", "metrics*"),
    )


@pytest.mark.parametrize("model_type", [long("bitransformer"), "lm"])
def test_two_processes_train_as_one_device_does(model_type, five_steps, data, tmp_path):
    whole = five_steps(model_type, DROPOUT)
    split = from_step_0(whole, tmp_path / "split")
    for host in start_two_hosts(split, data, 5):
        _, errors = host.communicate(timeout=600)
        assert host.returncode == 0, errors
    assert_same_training(split, whole)


@contextlib.contextmanager
def then_the_second_dies(first, second):
    """Kills the second host after the block, and checks that the first says so and exits."""
    try:
        yield
        second.kill()
        _, errors = first.communicate(timeout=120)
    finally:
        first.kill()
        second.kill()
    assert first.returncode == 1, errors
    assert "Another host of this run has stopped" in errors.splitlines()[-1]


def test_when_one_host_dies_the_other_says_so_and_exits(five_steps, data, tmp_path):
    split = from_step_0(five_steps("lm", DROPOUT), tmp_path / "split")
    first, second = start_two_hosts(split, data, 10**6)
    with then_the_second_dies(first, second):
        deadline = time.monotonic() + 300
        while not (split / "model.ckpt-20.index").exists():
            assert first.poll() is None
            assert time.monotonic() < deadline
            time.sleep(0.1)


STUCK_HOST = """
import sys, threading, mtf_model
mtf_model.MtfModel(
    "unused", mesh_shape="batch:2", coordinator=sys.argv[1], hosts=2, host_index=int(sys.argv[2])
)
print("joined", flush=True)
threading.Event().wait()
"""


def test_a_host_that_is_stuck_waiting_for_a_dead_one_exits_too():
    command = [sys.executable, "-c", STUCK_HOST, free_address()]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    first, second = (subprocess.Popen([*command, index], **pipes) for index in "01")
    with then_the_second_dies(first, second):
        for host in (first, second):
            assert "joined\n" in iter(host.stdout.readline, "")
