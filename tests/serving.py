"""Runs a server in the background, and talks to it."""

import contextlib
import http.client
import json

import openai
from processes import PATIENCE
from prometheus_client.parser import text_string_to_metric_families

from mtf_model import MtfModel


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
    """Yields a `Client` of a server that runs until the block ends."""
    model = model if isinstance(model, MtfModel) else MtfModel(model)
    with model.serve(port=0, background=True, **options) as server:
        yield Client(server.port)
