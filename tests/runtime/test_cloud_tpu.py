"""The real Cloud TPU client against a mock API on loopback, and the TPU graph built with no TPU."""

import http.server
import json
import shlex
import socket
import subprocess
import threading
import types

import pytest
import toy

from mtf_model import MtfModel, UsageError

import numpy as np  # isort: skip
import oauth2client.client  # isort: skip
import tensorflow.compat.v1 as tf  # isort: skip
from tensorflow.python.tpu import topology, tpu_system_metadata  # isort: skip


@pytest.fixture
def listener():
    with socket.create_server(("127.0.0.1", 0)) as server:
        yield server.getsockname()[1]


@pytest.fixture
def api(monkeypatch, listener):
    """A TPU API with the nodes in the returned dict. One that is an event hangs until set."""
    endpoints = [{"ipAddress": "127.0.0.1", "port": listener}]
    nodes = {"ready": {"state": "READY", "health": "HEALTHY", "networkEndpoints": endpoints}}

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            path = self.path.partition("?")[0]
            found = (
                discovery
                if path == "/discovery"
                else nodes.get(path.removeprefix("/v1/projects/p/locations/z/nodes/"))
            )
            if isinstance(found, threading.Event):
                found.wait(30)
                return
            self.send_response(200 if found else 404)
            self.end_headers()
            self.wfile.write(json.dumps(found or {}).encode())

        def log_message(self, *_):
            pass

    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    root = f"http://127.0.0.1:{server.server_port}/"
    name = {"name": {"location": "path", "required": True, "type": "string"}}
    get = {
        "id": "get",
        "path": "v1/{+name}",
        "httpMethod": "GET",
        "parameters": name,
        "response": {"$ref": "Node"},
    }
    discovery = {"methods": {"get": get}}
    for resource in ("nodes", "locations", "projects"):
        discovery = {"resources": {resource: discovery}}
    discovery.update(
        rootUrl=root, servicePath="", schemas={"Node": {"id": "Node", "type": "object"}}
    )

    monkeypatch.setenv("TPU_API_DISCOVERY_URL", root + "discovery")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    dummy = oauth2client.client.AccessTokenCredentials("dummy", "tests")
    monkeypatch.setattr(
        oauth2client.client.GoogleCredentials, "get_application_default", lambda: dummy
    )
    threading.Thread(target=server.serve_forever, daemon=True).start()
    yield nodes
    server.shutdown()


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


def test_the_launcher_shows_what_it_would_run():
    script = toy.ROOT / "scripts" / "launch-tpu"
    flags = ["--name", "pod", "--zone", "z", "--dry_run", "--", "train", "--gin_param", "d_ff = 8"]
    lines = subprocess.run(
        [script, *flags], capture_output=True, text=True, check=True
    ).stdout.splitlines()
    *connection, remote = shlex.split(lines[-1])
    assert (
        " ".join(connection) == "gcloud compute tpus tpu-vm ssh pod --zone z --worker all --command"
    )
    assert shlex.split(remote)[2:7] == ["train", "--gin_param", "d_ff = 8", "--tpu", "local"]
