"""Runs a server on a thread, with a way to hold its engine still."""

import contextlib
import http.client
import json
import socket
import threading

import openai
from processes import PATIENCE
from prometheus_client.parser import text_string_to_metric_families

from mtf_model import MtfModel
from mtf_model.server import running
from mtf_model.server.options import ServerOptions


class Client:
    """The official client as `api`, and plain HTTP for what that would not send."""

    def __init__(self, port, key="unused"):
        self.port, self.key = port, key
        self.api = openai.OpenAI(
            base_url=f"http://127.0.0.1:{port}/v1",
            api_key=key,
            max_retries=0,
            http_client=openai.DefaultHttpxClient(trust_env=False),
        )

    def begin(self, path, body=None):
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE)
        if body is not None and not isinstance(body, bytes):
            body = json.dumps(body)
        method = "GET" if body is None else "POST"
        connection.request(method, path, body, {"Authorization": f"Bearer {self.key}"})
        return connection

    def send(self, path, body=None):
        return answer_on(self.begin(path, body))

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.send("/metrics")[1])
        samples = (sample for family in families for sample in family.samples)
        wanted = (f"mtf_model_{name}", labels)
        return sum(sample.value for sample in samples if (sample.name, sample.labels) == wanted)


def answer_on(connection):
    with contextlib.closing(connection):
        response = connection.getresponse()
        text = response.read().decode()
    is_json = response.getheader("Content-Type") == "application/json"
    return response.status, json.loads(text) if is_json else text


@contextlib.contextmanager
def served(model, **options):
    """Yields a `Client`. Its `server` steps only while `moving` is set."""
    model = model if isinstance(model, MtfModel) else MtfModel(model)
    server = running.Server(model._workspace, -1, ServerOptions(**options))
    moving, step, failures = threading.Event(), server.engine.step, []
    moving.set()
    server.engine.step = lambda: step() if moving.wait(0.01) else []

    def run():
        try:
            server.run(listener)
        except Exception as error:
            failures.append(error)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        client = Client(listener.getsockname()[1])
        thread = threading.Thread(target=run)
        client.server, client.moving, client.failures = server, moving, failures
        thread.start()
        try:
            yield client
        finally:
            moving.set()
            server.stop()
            thread.join()
