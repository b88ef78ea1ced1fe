"""The real Cloud TPU client against a mock API on loopback, and the TPU graph built with no TPU."""

import socket
import threading
import types

import numpy as np
import oauth2client.client
import pytest
import tensorflow.compat.v1 as tf
import toy
from google_cloud import GoogleCloud
from tensorflow.python.tpu import topology, tpu_system_metadata

from mtf_model import MtfModel, UsageError


@pytest.fixture
def listener():
    with socket.create_server(("127.0.0.1", 0)) as server:
        yield server.getsockname()[1]


@pytest.fixture
def api(monkeypatch, listener, tmp_path):
    """A TPU API with the nodes in the returned dict. It serves only version 2."""
    dummy = oauth2client.client.AccessTokenCredentials("dummy", "tests")
    monkeypatch.setattr(
        oauth2client.client.GoogleCredentials, "get_application_default", lambda: dummy
    )
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with GoogleCloud(tmp_path) as cloud:
        monkeypatch.setenv("TPU_API_DISCOVERY_URL", cloud.discovery_url)
        cloud.create("ready", {"acceleratorType": "v2-8"})
        cloud.nodes["ready"]["networkEndpoints"][0]["port"] = listener
        yield cloud.nodes


def named(directory, tpu):
    return MtfModel(
        directory, tpu, tpu_zone="z", gcp_project="p", model_parallelism=2, batch_size=8
    )


@pytest.mark.quick
def test_a_named_tpu_is_resolved_to_its_address(api, listener, untrained):
    estimator = named(untrained, "ready").estimator()
    assert estimator.config.master == f"grpc://127.0.0.1:{listener}"


@pytest.mark.parametrize(
    ("node", "message"),
    [
        (None, "no TPU named 'mine' in tpu_zone='z' and gcp_project='p'"),
        ({"state": "PREEMPTED"}, "is PREEMPTED, and not READY. Delete it"),
        ({"state": "READY", "health": "UNHEALTHY_MAINTENANCE"}, "is UNHEALTHY_MAINTENANCE"),
    ],
)
def test_a_tpu_that_cannot_be_used_gets_a_plain_message(node, message, api, copy_of_trained):
    api["mine"] = node
    before = toy.snapshot(copy_of_trained)
    with pytest.raises(UsageError, match=message):
        named(copy_of_trained, "mine").train("toy", 1000)
    assert toy.snapshot(copy_of_trained) == before


def test_silence_missing_credentials_and_a_dead_address(api, untrained, monkeypatch):
    api["slow"] = threading.Event()
    monkeypatch.setenv("MTF_MODEL_TPU_TIMEOUT", "2")
    with pytest.raises(UsageError, match="no answer in 2 seconds"):
        named(untrained, "slow").estimator()
    api["slow"].set()
    monkeypatch.delenv("MTF_MODEL_TPU_TIMEOUT")

    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with pytest.raises(UsageError, match=r"does not answer at 127\.0\.0\.1"):
            named(untrained, f"grpc://127.0.0.1:{closed.getsockname()[1]}").estimator()

    def no_credentials():
        raise oauth2client.client.ApplicationDefaultCredentialsError("none found")

    monkeypatch.setattr(
        oauth2client.client.GoogleCredentials, "get_application_default", no_credentials
    )
    with pytest.raises(UsageError, match="gcloud auth application-default login"):
        named(untrained, "ready").estimator()


class GraphIsBuiltError(Exception):
    pass


@pytest.mark.parametrize("method", ["train", "generate", "evaluate"])
def test_the_tpu_estimator_graph_builds(method, listener, copy_of_trained, monkeypatch):
    cores = np.array(
        [[[x, y, 0, core] for y in (0, 1) for x in (0, 1) for core in (0, 1)]], np.int32
    )
    metadata = tpu_system_metadata.TPUSystemMetadata(
        num_cores=8,
        num_hosts=1,
        num_of_cores_per_host=8,
        topology=topology.Topology(mesh_shape=[2, 2, 1, 2], device_coordinates=cores).serialized(),
        devices=[
            types.SimpleNamespace(name=f"/job:worker/replica:0/task:0/device:TPU:{n}")
            for n in range(8)
        ],
    )
    monkeypatch.setattr(
        tpu_system_metadata, "_query_tpu_system_metadata", lambda *_, **__: metadata
    )
    types_seen = set()

    def stop_before_a_session(*_, **__):
        types_seen.update(operation.type for operation in tf.get_default_graph().get_operations())
        raise GraphIsBuiltError

    from tensorflow.python.training import monitored_session

    monkeypatch.setattr(monitored_session._MonitoredSession, "__init__", stop_before_a_session)
    model = MtfModel(
        copy_of_trained, f"grpc://127.0.0.1:{listener}", model_parallelism=2, batch_size=8
    )
    batch = {side: np.ones((8, length), np.int32) for side, length in toy.LENGTHS.items()}
    calls = {
        "train": lambda: model.train("toy", 1000),
        "generate": lambda: model.generate(["red"]),
        "evaluate": lambda: model.estimator().evaluate(
            lambda params: tf.data.Dataset.from_tensors(batch).repeat(), steps=1
        ),
    }
    with pytest.raises(GraphIsBuiltError):
        calls[method]()
    assert {"TPUReplicateMetadata", "CrossReplicaSum", "InfeedEnqueueTuple"} <= types_seen


def test_the_estimator_runtime_refuses_a_tpu_that_tensorflow_cannot_load(untrained):
    model = MtfModel(untrained, "local", runtime="estimator", model_parallelism=2, batch_size=8)
    with pytest.raises(UsageError, match=r"cannot load libtpu\. Use runtime='xla'"):
        model.estimator()
