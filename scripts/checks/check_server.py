"""Sends a server 10,000 requests, of which some are malformed, oversized, abandoned or stalled.

It fails unless every good request gets what `generate` gives, every slot is freed, and the server's
memory stays flat. Then it sends SIGTERM under load, and each request must end whole or in an error.
"""

import argparse
import collections
import concurrent.futures
import contextlib
import http.client
import json
import pathlib
import random
import re
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from typing import Any

import psutil

from mtf_model import MtfModel, register_task
from mtf_model.server.options import STALL_SECONDS

sys.path.append(str(pathlib.Path(__file__).parents[2] / "benchmarks"))
from serving import post, server

# Growth after the first fifth of the requests, in which every shape is compiled.
MAX_MEBIBYTES = 30
CLIENTS, MAX_BYTES, DRAIN_SECONDS = 16, 2**16, 0.5
# Its chunks are far more than the 4 MiB that Linux buffers for a socket.
LARGE = {"prompt": "abc", "n": 256, "logprobs": 20, "temperature": 1}
LARGE |= {"min_new_tokens": 128, "max_new_tokens": 128}
STALLED_READERS = 4
WAYS: list[dict[str, Any]] = [
    {},
    {"max_new_tokens": 3},
    {"temperature": 1.5, "top_p": 0.9, "seed": 3},
    {"beam_size": 2},
    {"choices": ["abc", "fed", "a"]},
    {"regex": "[a-c]{2,5}f"},
    {"no_repeat_ngram_size": 2, "repetition_penalty": 1.5},
]
FIELDS = [
    *{name for way in WAYS for name in way},
    *("prompt", "n", "stop", "stream", "logprobs", "alpha", "top_k", "prefix", "json_schema", "x"),
]
ODD_VALUES = [-1, 0, 1e-300, 1e300, 10**30, "", "(", "\0", [], [[]], [None], {}, {"a": 1}, True]


def trained_model(folder: pathlib.Path, texts: list[str]) -> MtfModel:
    """Returns a model that has begun to learn to reverse a text, so that its answers differ."""
    options = {"gin_file": "t5.1.0.tiny", "extra_gin_bindings": ["num_layers = 1"]}
    options |= {"vocabulary": "bytes", "batch_size": 16, "sequence_length": 32}
    model = MtfModel(folder, learning_rate_schedule=0.03, **options)
    model.train(register_task("reverse", train=[(text, text[::-1]) for text in texts]), 300)
    return model


def exchange(port: int, body: bytes) -> tuple[int, str]:
    with contextlib.closing(post(port, body)) as connection:
        response = connection.getresponse()
        return response.status, response.read().decode()


def try_one(port: int, number: int, cases: list[tuple[dict[str, Any], str]]) -> str:
    """Sends the request with this number, checks the reply, and returns the request's kind."""
    generator = random.Random(number)
    body, expected = generator.choice(cases)
    streams = "beam_size" not in body and generator.random() < 0.5
    encoded = json.dumps({**body, "stream": streams}).encode()
    kinds = ["good", "odd value", "malformed", "oversized", "abandoned"]
    (kind,) = generator.choices(kinds, [70, 12, 6, 4, 8])
    if kind == "abandoned":
        slow = {"prompt": [body["prompt"]] * 4, "min_new_tokens": 32, "stream": streams}
        with contextlib.closing(post(port, json.dumps(slow).encode())):
            time.sleep(generator.random() / 50)
        return kind
    if kind == "odd value":
        encoded = json.dumps(
            {**body, generator.choice(sorted(FIELDS)): generator.choice(ODD_VALUES)}
        )
    elif kind == "malformed":
        encoded = encoded[: generator.randrange(len(encoded))] + generator.randbytes(2) + b'"'
    elif kind == "oversized":
        encoded = json.dumps({"prompt": "a" * MAX_BYTES}).encode()
    status, text = exchange(port, encoded)
    statuses = {"good": [200], "odd value": [200, 400], "malformed": [400], "oversized": [413]}
    is_right = status in statuses[kind]
    if is_right and kind == "good":
        replies = re.findall(r"^data: (\{.*)$", text, re.MULTILINE) if streams else [text]
        is_right = "".join(json.loads(each)["choices"][0]["text"] for each in replies) == expected
    if not is_right:
        raise SystemExit(f"Request {number}, {encoded[:200]!r}, got {status}: {text[:500]}")
    return kind


def stall(port: int) -> http.client.HTTPConnection:
    """Asks for a large stream, and reads none of it. Returns once the sequences are written."""
    connection = post(port, json.dumps({**LARGE, "stream": True}))
    if b" 200 " not in (status := connection.sock.recv(64, socket.MSG_PEEK)):
        raise SystemExit(f"A large stream was refused: {status!r}")
    while held_sequences(port):
        time.sleep(0.05)
    return connection


def was_dropped(connection: http.client.HTTPConnection) -> bool:
    with contextlib.closing(connection):
        try:
            connection.getresponse().read()
        except (ConnectionError, http.client.IncompleteRead):
            return True
    return False


def endings_after_sigterm(process: subprocess.Popen, port: int) -> collections.Counter[str]:
    """Stops a server that has more work than it can finish, and counts how its requests end."""
    bodies = [{**LARGE, "n": 120, "logprobs": 0, "stream": n % 2 == 0} for n in range(8)]
    bodies = [{**body, "no_repeat_ngram_size": 3} for body in bodies]
    connections = [post(port, json.dumps(body)) for body in bodies]
    connections[0].sock.recv(1, socket.MSG_PEEK)
    process.terminate()

    def ending(connection: http.client.HTTPConnection) -> str:
        with contextlib.closing(connection):
            response = connection.getresponse()
            last = response.read().decode().strip().rpartition("\n\n")[2].removeprefix("data: ")
        if last == "[DONE]" or "choices" in (reply := json.loads(last)):
            return "whole"
        if reply["error"]["code"] != "service_unavailable":
            raise SystemExit(f"After SIGTERM, a request got {response.status}: {last[:500]}")
        return "503" if response.status == 503 else "error event"

    with concurrent.futures.ThreadPoolExecutor(len(connections)) as readers:
        endings = collections.Counter(readers.map(ending, connections))
    process.wait()
    return endings


def held_sequences(port: int) -> float:
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    page = opener.open(f"http://127.0.0.1:{port}/metrics").read().decode()
    counts = re.findall(r"^mtf_model_(?:running|waiting)_sequences (\S+)", page, re.MULTILINE)
    running, waiting = map(float, counts)
    return running + waiting


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=10_000)
    count, generator = parser.parse_args().requests, random.Random(0)
    texts = ["".join(generator.choices("abcdef", k=generator.randint(1, 9))) for _ in range(2000)]
    with tempfile.TemporaryDirectory() as folder:
        model = trained_model(pathlib.Path(folder), texts)
        cases = [
            ({"prompt": text, **way}, model.generate(text, **way))
            for text in texts[:30]
            for way in ({"max_new_tokens": 32, **each} for each in WAYS)
        ]
        flags = ("--max_request_bytes", MAX_BYTES, "--drain_seconds", DRAIN_SECONDS)
        flags += ("--max_new_tokens", LARGE["max_new_tokens"])
        with (
            server("--model_dir", folder, *flags) as (process, port),
            concurrent.futures.ThreadPoolExecutor(CLIENTS) as clients,
        ):
            kinds, sizes = collections.Counter(), []
            for numbers in (range(count // 5), range(count // 5, count)):
                stalled = [stall(port) for _ in range(STALLED_READERS)]
                # A connection is looked at once in each period, and dropped if it has not moved.
                dropped_by = time.monotonic() + 2.5 * STALL_SECONDS
                kinds.update(clients.map(lambda n: try_one(port, n, cases), numbers))
                time.sleep(max(1, dropped_by - time.monotonic()))
                kinds["stalled and dropped"] += sum(map(was_dropped, stalled))
                sizes.append(psutil.Process(process.pid).memory_info().rss / 2**20)
            held = held_sequences(port)
            endings = endings_after_sigterm(process, port)
    print(f"{dict(kinds)}, with {len({text for _, text in cases})} different right answers.")
    print(f"Memory went from {sizes[0]:.1f} to {sizes[1]:.1f} MiB, and {held:.0f} slots are held.")
    print(f"After SIGTERM, requests ended thus: {dict(endings)}.")
    kept = 2 * STALLED_READERS - kinds["stalled and dropped"]
    if held or kept or process.returncode or sizes[1] - sizes[0] > MAX_MEBIBYTES:
        raise SystemExit(f"The check failed. The server's exit status was {process.returncode}.")


if __name__ == "__main__":
    main()
