"""The server, through the official client, against `generate` and `score`."""

import asyncio
import concurrent.futures
import http.client
import json
import logging
import re
import shutil
import signal
import socket
import sys
import threading

import numpy as np
import openai
import pytest
import toy
from processes import PATIENCE, Process, wait_until
from serving import Client, answer_on, served

from mtf_model import MtfModel, UsageError, register_task
from mtf_model.generate.engine import Engine
from mtf_model.server import handler, responses
from mtf_model.server import options as server_options

COMPLETE, CHAT, SCORE = "/v1/completions", "/v1/chat/completions", "/v1/score"


@pytest.fixture(scope="module")
def model(trained):
    return MtfModel(trained())


@pytest.fixture(scope="module")
def client(model):
    with served(model, max_queue=40, max_request_bytes=20_000) as client:
        yield client


def complete(client, prompt, extra=None, **options):
    return client.api.completions.create(model="any", prompt=prompt, extra_body=extra, **options)


@pytest.mark.quick
def test_a_completion(client, trained):
    reply = complete(client, ["red cat", "blue dog fox"], max_tokens=3)
    assert [(c.index, c.text, c.finish_reason) for c in reply.choices] == [
        (0, "rot katze", "stop"),
        (1, "blau hund fuchs", "length"),
    ]
    usage = reply.usage
    assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (7, 6, 13)
    assert [each.id for each in client.api.models.list()] == [reply.model] == [trained().name]
    assert client.send("/health") == (200, {"status": "ok"})


def test_clients_at_once_get_what_generate_gives(client, model):
    ways = [
        {},
        {"beam_size": 2},
        {"temperature": 3.0, "top_p": 0.9, "seed": 7},
        {"choices": ["rot", "hund hund"]},
        {"repetition_penalty": 50.0, "min_new_tokens": 5},
    ]
    work = [(text, ways[number % len(ways)]) for number, text in enumerate(toy.INPUTS)]
    expected = [model.generate(text, **way) for text, way in work]
    with concurrent.futures.ThreadPoolExecutor(12) as pool:
        replies = pool.map(lambda pair: complete(client, *pair), work)
    assert [reply.choices[0].text for reply in replies] == expected


def test_several_samples_and_beams(client, model):
    texts = [c.text for c in complete(client, toy.INPUTS[:2], n=3, temperature=3, seed=1).choices]
    options = {"num_return_sequences": 3, "temperature": 3.0, "seed": 1}
    assert texts == [text for each in model.generate(toy.INPUTS[:2], **options) for text in each]
    beams = [c.text for c in complete(client, "red cat", {"beam_size": 2}, n=2).choices]
    assert beams == [each.text for each in model.generate("red cat", beam_size=2, n_best=2)]


@pytest.mark.parametrize(
    ("stop", "text"), [(None, "rot katze hund"), ("e hu", "rot katz"), ("e x", "rot katze hund")]
)
def test_a_stream_has_the_same_text_and_ends_before_a_stop(client, stop, text):
    assert complete(client, "red cat dog", stop=stop).choices[0].text == text
    usage = {"include_usage": True}
    *chunks, last = complete(client, "red cat dog", stop=stop, stream=True, stream_options=usage)
    assert "".join(chunk.choices[0].text for chunk in chunks) == text
    assert [chunk.choices[0].finish_reason for chunk in chunks][-1] == "stop"
    assert (last.choices, last.usage.completion_tokens) == ([], 3 if stop == "e hu" else 4)


def test_logprobs_and_scores(client, model):
    (choice,) = complete(client, "red cat", logprobs=2).choices
    assert choice.logprobs.tokens == [" rot", " katze", ""]
    assert choice.logprobs.top_logprobs[0][" rot"] == choice.logprobs.token_logprobs[0]
    targets = ["rot katze", "hund", "blau blau fuchs"]
    expected, _ = model.score(["red cat"], targets)
    assert sum(choice.logprobs.token_logprobs) == pytest.approx(expected[0], abs=1e-4)
    _, body = client.send(SCORE, {"inputs": "red cat", "targets": targets})
    np.testing.assert_allclose([each["score"] for each in body["data"]], expected, atol=1e-4)


def test_a_model_with_no_chat_template_takes_one_message(client):
    chat, question = client.api.chat.completions, {"role": "user", "content": "red cat"}
    in_parts = {"role": "user", "content": [{"type": "text", "text": "red cat"}]}
    for asked in (question, in_parts):
        message = chat.create(model="any", messages=[asked]).choices[0].message
        assert (message.role, message.content) == ("assistant", "rot katze")
    with pytest.raises(openai.BadRequestError, match="template='x' is not one of this model's"):
        chat.create(model="any", messages=[question], extra_body={"template": "x"})


def test_embeddings_are_what_encode_gives(client, model):
    texts, create = toy.INPUTS[:3], client.api.embeddings.create
    reply = create(model="any", input=texts)  # The client asks for base64.
    expected = model.encode(texts, pooling="mean", normalize=True)
    np.testing.assert_allclose([each.embedding for each in reply.data], expected, atol=1e-5)
    assert reply.usage.prompt_tokens == sum(len(text.split()) + 1 for text in texts)
    own = {"pooling": "first", "normalize": False}
    (first,) = create(model="any", input=texts[0], encoding_format="float", extra_body=own).data
    np.testing.assert_allclose(first.embedding, model.encode(texts[0])[0], atol=1e-4)
    with pytest.raises(openai.BadRequestError, match="dimensions=3 cannot apply") as refused:
        create(model="any", input="red", dimensions=3)
    assert refused.value.param == "dimensions"


def test_the_client_is_told_of_characters_that_the_vocabulary_lacks(client):
    assert "warnings" not in client.send(COMPLETE, {"prompt": "red"})[1]
    (warning,) = client.send(COMPLETE, {"prompt": "red 猫"})[1]["warnings"]
    assert "'猫' (1)" in warning
    assert next(complete(client, "red 猫", stream=True)).warnings == [warning]


def test_what_clients_send_by_default_is_accepted(client):
    neutral = {"frequency_penalty": 0, "presence_penalty": 0.0, "logit_bias": {}, "best_of": 1}
    reply = complete(client, "red", temperature=0, top_p=0.9, n=1, user="u", stop=[], **neutral)
    assert reply.choices[0].text == "rot"


@pytest.mark.parametrize(
    ("path", "body", "status", "message"),
    [
        (COMPLETE, b"{", 400, "must be a JSON object"),
        (COMPLETE, b"[" * 9000, 400, "must be a JSON object"),
        (COMPLETE, b'{"prompt": "\\ud800"}', 400, "must be a JSON object"),
        (COMPLETE, b'{"prompt": "red", "temperature": NaN}', 400, "temperature=nan"),
        (COMPLETE, {}, 400, "prompt: Field required"),
        (COMPLETE, {"prompt": [3, 200]}, 400, "prompt has the id 200"),
        (COMPLETE, {"prompt": []}, 400, "prompt is an empty list"),
        (COMPLETE, {"prompt": "red " * 12}, 400, "has 13 tokens, and the limit is 12"),
        (COMPLETE, {"prompt": "red", "max_tokens": 11}, 400, "higher --max_new_tokens"),
        (COMPLETE, {"prompt": "red", "min_new_tokens": 11}, 400, "higher --max_new_tokens"),
        (COMPLETE, {"prompt": "red", "max_tokens": -1}, 400, "max_tokens=-1: Input should be"),
        (COMPLETE, {"prompt": "red", "max_tokens": 2, "max_new_tokens": 3}, 400, "two names"),
        (COMPLETE, {"prompt": "red", "max_token": 2}, 400, "Did you mean 'max_tokens'"),
        (COMPLETE, {"prompt": "red", "presence_penalty": 3}, 400, "from -2 to 2"),
        (COMPLETE, {"prompt": "red", "beam_size": 17}, 400, "limit of 16 beams"),
        (COMPLETE, {"prompt": "red", "beam_size": "2"}, 400, "beam_size='2'"),
        (COMPLETE, {"prompt": ["red"] * 3, "n": 100}, 400, "limit of 256 sequences"),
        (COMPLETE, {"prompt": ["red"] * 41}, 400, "max_queue=40. Split it"),
        (COMPLETE, {"prompt": "red", "regex": "rot z"}, 400, "cannot be completed"),
        (COMPLETE, {"prompt": "red", "template": "{x}"}, 400, "not one of this model's"),
        (COMPLETE, {"prompt": "x" * 20_000}, 413, "max_request_bytes=20000"),
        (CHAT, {"messages": []}, 400, "messages=[]"),
        (SCORE, {"targets": "rot"}, 400, "inputs is missing"),
        (SCORE, {"inputs": ["a", "b"], "targets": ["a"] * 3}, 400, "2 inputs and 3 targets"),
        ("/v1/nothing", {}, 404, "Not Found"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_request_gets_its_reason_and_harms_no_other(client, path, body, status, message):
    neighbour = client.begin(COMPLETE, {"prompt": "blue dog"})
    found, reply = client.send(path, body)
    assert (found, message in reply["error"]["message"]) == (status, True), reply
    assert answer_on(neighbour)[1]["choices"][0]["text"] == "blau hund"


def test_a_full_queue_refuses_and_clients_that_leave_free_it(client, monkeypatch):
    def held():
        return client.metric("running_sequences") + client.metric("waiting_sequences")

    left = client.metric("abandoned_requests_total")
    moving, step = threading.Event(), Engine.step
    monkeypatch.setattr(Engine, "step", lambda self: step(self) if moving.wait(0.01) else [])
    try:
        bodies = [{"prompt": ["red"] * 20, "stream": streams} for streams in (False, True)]
        connections = [client.begin(COMPLETE, body) for body in bodies]
        wait_until(lambda: held() == 40)
        with pytest.raises(openai.RateLimitError, match="max_queue=40"):
            complete(client, "red")
        for connection in connections:
            connection.close()
        wait_until(lambda: held() == 0)
    finally:
        moving.set()
    assert complete(client, "red").choices[0].text == "rot"
    assert client.metric("abandoned_requests_total") == left + 2
    assert client.metric("requests_total", path=COMPLETE, status="429") == 1


def test_a_request_does_not_wait_for_a_graph_that_is_being_built(client, model):
    with model._workspace.loader.one(-1).spec.network.bindings.active():
        assert complete(client, "red", timeout=60).choices[0].text == "rot"


def test_a_stalled_client_costs_only_itself(client, monkeypatch):
    """It asks for the whole queue and reads nothing, and so the server's buffers fill."""
    monkeypatch.setattr(server_options, "STALL_SECONDS", 0.3)
    padded = responses.as_events
    monkeypatch.setattr(handler, "as_events", lambda chunks: padded(chunks) + ":" * 2**25 + "\n\n")
    served_before = client.metric("requests_total", path=COMPLETE, status="200")
    with monkeypatch.context() as patient:
        patient.setattr(server_options, "STALL_SECONDS", PATIENCE)
        stalled = client.begin(COMPLETE, {"prompt": ["red"] * 40, "stream": True})
        stalled.sock.recv(1, socket.MSG_PEEK)
        wait_until(lambda: client.send(COMPLETE, {"prompt": ["red"] * 40})[0] == 200)
    stalled.close()
    wait_until(
        lambda: client.metric("requests_total", path=COMPLETE, status="200") == served_before + 2
    )
    dropped = client.begin(COMPLETE, {"prompt": "red cat dog", "stream": True})
    wait_until(
        lambda: client.metric("requests_total", path=COMPLETE, status="200") == served_before + 3
    )
    with pytest.raises((ConnectionError, http.client.IncompleteRead)):
        answer_on(dropped)

    with socket.create_connection(("127.0.0.1", client.port)) as silent:
        silent.sendall(b"POST /v1/completions HTTP/1.1\r\nHost: a\r\nContent-Length: 9\r\n\r\n{")
        assert silent.recv(100).startswith(b"HTTP/1.1 408")


def test_requests_that_outlast_a_drain_get_errors_in_json(model, monkeypatch):
    step, is_stuck = Engine.step, threading.Event()

    def until_one_streams(engine):
        updates = [] if is_stuck.wait(0.01) else step(engine)
        if updates:
            is_stuck.set()
        return updates

    server = model.serve(port=0, background=True, drain_seconds=0.1)
    monkeypatch.setattr(Engine, "step", until_one_streams)
    client = Client(server.port)
    stream = client.begin(COMPLETE, {"prompt": "red cat dog", "stream": True}).getresponse()
    whole = client.begin(COMPLETE, {"prompt": "red"})
    wait_until(lambda: client.metric("waiting_sequences") == 1)
    server.stop()
    status, reply = answer_on(whole)
    assert (status, reply["error"]["code"]) == (503, "service_unavailable")
    first, last = (json.loads(event[6:]) for event in stream.read().decode().split("\n\n")[:-1])
    assert (first["choices"][0]["text"], last) == ("rot", reply)


def test_a_fault_in_the_engine_stops_the_server(model, monkeypatch):
    server = model.serve(port=0, background=True)
    monkeypatch.setattr(Engine, "step", lambda _: 1 / 0)
    status, reply = Client(server.port).send(COMPLETE, {"prompt": "red"})
    assert (status, reply["error"]["type"]) == (500, "server_error")
    with pytest.raises(ZeroDivisionError):
        server.wait()


def test_a_notebook_serves_in_the_background_and_keeps_its_logs(model, tmp_path):
    """A notebook's cell runs inside an event loop."""

    async def cell():
        return model.serve(port=0, background=True, api_key="secret", max_new_tokens=2)

    own = logging.FileHandler(tmp_path / "log.txt", "w")
    with asyncio.run(cell()) as server, concurrent.futures.ThreadPoolExecutor(1) as pool:
        assert server.url == f"http://127.0.0.1:{server.port}/v1"
        assert Client(server.port).send("/v1/models")[0] == 401
        reply = pool.submit(complete, Client(server.port, "secret"), toy.INPUTS)
        expected = model.generate(toy.INPUTS, max_new_tokens=2)
        assert [choice.text for choice in reply.result().choices] == expected
    with pytest.raises(ConnectionRefusedError):
        Client(server.port).send("/health")
    own.emit(logging.makeLogRecord({"msg": "Mine"}))
    own.close()
    assert (tmp_path / "log.txt").read_text() == "Mine\n"


def test_a_script_serves_until_ctrl_c_and_gets_its_signals_back(model, notices):
    def ask_and_interrupt():
        wait_until(lambda: "Serving" in "".join(notices))
        try:
            port = int(re.search(r":(\d+)/v1", "".join(notices))[1])
            return complete(Client(port), "red cat").choices[0].text
        finally:
            signal.raise_signal(signal.SIGINT)

    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        answer = pool.submit(ask_and_interrupt)
        model.serve(port=0)
    assert answer.result() == "rot katze"
    assert [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)] == handlers


def test_a_servers_seed_repeats_its_samples_and_each_request_has_its_own(model):
    def samples():
        with served(model, slots=1, temperature=9.0, seed=3) as client:
            return [complete(client, "red cat").choices[0].text for _ in range(4)]

    first = samples()
    assert samples() == first
    assert len(set(first)) > 1


def test_a_server_that_is_refused_frees_its_port(model):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with pytest.raises(UsageError, match="limit of 16 beams"):
        model.serve(port=port, beam_size=17)
    socket.create_server(("127.0.0.1", port)).close()
    with pytest.raises(UsageError, match="api_key must be a text"):
        model.serve(port=0, api_key=1234)


def test_templates_and_the_servers_defaults(copy_of_trained, data):
    model = MtfModel(copy_of_trained, learning_rate_schedule=1e-9)
    task = register_task("served", train=data / "train.csv", template="red {inputs}")
    model.train(task, toy.TRAINED_STEPS + 1)
    with served(model, max_new_tokens=2, bad_words=["hund"]) as client:
        reply = complete(client, ["cat fox", {"inputs": "blue"}])
        assert [choice.text for choice in reply.choices] == ["rot katze", "rot blau"]
        assert "hund" not in complete(client, "dog", {"template": False}).choices[0].text
        reply = complete(client, "dog", {"template": False, "bad_words": []})
        assert reply.choices[0].text == "hund"


@pytest.mark.parametrize("kind", ["qwen2", toy.long("llama")])
def test_a_chat_model(kind, tmp_path):
    folder = shutil.copytree(toy.FIXTURES / "decoders" / kind, tmp_path / kind)
    template = "{% for m in messages %}{{ m.role }} {{ m.content }} {% endfor %}you"
    (folder / "chat_template.jinja").write_text(template)
    model = MtfModel(tmp_path / "model", sequence_length=32)
    model.import_pretrained(folder)
    messages = [{"role": "system", "content": "be"}, {"role": "user", "content": "hi"}]
    options = {"model": "any", "messages": messages, "max_completion_tokens": 6}
    expected = model.generate("system be user hi you", max_new_tokens=6, logprobs=2)
    with served(model) as client:
        create = client.api.chat.completions.create
        (choice,) = create(logprobs=True, top_logprobs=2, **options).choices
        deltas = [chunk.choices[0].delta for chunk in create(stream=True, **options)]
        _, scored = client.send(SCORE, {"targets": ["the cat", "a fox ran"]})
    assert choice.message.content == "".join(delta.content for delta in deltas) == expected.text
    assert deltas[0].role == "assistant"
    for ours, token in zip(choice.logprobs.content, expected.tokens, strict=True):
        assert ours.logprob == pytest.approx(token.logprob, abs=1e-5)
        assert [each.token for each in ours.top_logprobs] == [each.text for each in token.top]
    scores, _ = model.score(targets=["the cat", "a fox ran"])
    np.testing.assert_allclose([each["score"] for each in scored["data"]], scores, atol=1e-4)


def test_the_command_checks_its_key_and_drains(trained, monkeypatch):
    monkeypatch.setenv("MTF_MODEL_API_KEY", "secret")
    flags = ["--port", 0, "--max_new_tokens", 200, "--served_model_name", "toy", "--slots", 1]
    command = [sys.executable, "-m", "mtf_model", "serve", "--model_dir", trained()]
    with Process(*command, *flags) as server:
        wait_until(lambda: "Serving" in server.output(), server)
        port = int(re.search(r"http://127\.0\.0\.1:(\d+)/v1", server.output())[1])
        stranger, client = Client(port, "wrong"), Client(port, "secret")
        assert stranger.send("/health")[0] == 200
        assert stranger.send(COMPLETE, {"prompt": "red"})[0] == 401
        assert stranger.send("/v1/models")[0] == 401
        with pytest.raises(openai.NotFoundError, match="Use 'toy'"):
            complete(client, "red")
        body = {"prompt": ["red"] * 8, "min_new_tokens": 200, "stream": True}
        connection = client.begin(COMPLETE, body)
        response = connection.getresponse()
        server.send_signal(signal.SIGTERM)
        *events, last = response.read().decode().split("\n\n")[:-1]
        assert server.finish()[0] == 0
    reasons = [json.loads(event[6:])["choices"][0]["finish_reason"] for event in events]
    assert (reasons.count("length"), last) == (8, "data: [DONE]")


def test_the_command_refuses_before_it_loads_a_model(trained, command):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        status, _, errors = command("serve", "--model_dir", "x", "--port", taken.getsockname()[1])
    assert (status, "cannot be listened on: Address already in use" in errors) == (2, True)
    assert "max_queue=0 must be" in command("serve", "--model_dir", "x", "--max_queue", 0)[2]
    flags = ("--model_dir", trained(), "--port", 0, "--runtime", "estimator")
    assert "cannot be served, since" in command("serve", *flags)[2]
