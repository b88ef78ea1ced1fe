"""Times the server under many clients, beside `generate` on the same texts all at once."""

import concurrent.futures
import contextlib
import http.client
import json
import pathlib
import re
import statistics
import subprocess
import threading
import time
from collections.abc import Iterator
from typing import Any

import workloads
from contenders import show
from entrants import Entrants, mtf_model

_CLIENTS, _LINES, _TURNS, _LEAST_SHARE = 32, 500, 3, 0.8


@contextlib.contextmanager
def server(*flags: object) -> Iterator[tuple[subprocess.Popen, int]]:
    """Yields a process of `mtf-model serve` that is ready, and its port."""
    command = mtf_model("serve", "--port", 0, *flags)
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            said = []
            for line in process.stderr:
                said.append(line)
                if found := re.search(r"^Serving .*:(\d+)/v1", line):
                    threading.Thread(target=_pass_on, args=[process.stderr], daemon=True).start()
                    yield process, int(found[1])
                    return
            raise SystemExit(f"The server did not start:\n{''.join(said)}")
        finally:
            process.terminate()
            process.wait()


def _pass_on(lines: Any) -> None:
    with contextlib.suppress(ValueError):  # The pipe is closed with the process.
        for line in lines:
            print(line, end="", flush=True)


def post(port: int, body: bytes) -> http.client.HTTPConnection:
    connection = http.client.HTTPConnection("127.0.0.1", port)
    connection.request("POST", "/v1/completions", body)
    return connection


def serving(entrants: Entrants, data: pathlib.Path) -> None:
    """Translates lines of NTREX greedily in int8. Neither side's time has a start or a compile."""
    from mtf_model import MtfModel, tune_process

    lines = (data / "ntrex/newstest2019.en.txt").read_text("utf-8").splitlines()[:_LINES]
    texts = [workloads.TRANSLATION_PREFIX + line for line in lines]
    options = {"quantize": "int8", "sequence_length": workloads.TRANSLATION_LIMIT}
    tune_process()
    model = MtfModel(entrants.model, **options)
    flags = [f"--{name}={value}" for name, value in options.items()]
    with (
        server("--model_dir", entrants.model, *flags) as (_, port),
        concurrent.futures.ThreadPoolExecutor(_CLIENTS) as clients,
    ):

        def ask(text: str) -> tuple[str, float]:
            start = time.perf_counter()
            with contextlib.closing(
                post(port, json.dumps({"prompt": text}).encode())
            ) as connection:
                reply = json.load(connection.getresponse())
            return reply["choices"][0]["text"], time.perf_counter() - start

        served, at_once, latencies = [], [], []
        expected = model.generate(texts)
        for _ in range(_TURNS):
            start = time.perf_counter()
            answers, seconds = zip(*clients.map(ask, texts), strict=True)
            served.append(time.perf_counter() - start)
            latencies += seconds
            start = time.perf_counter()
            model.generate(texts)
            at_once.append(time.perf_counter() - start)
    show(f"Serving {_LINES} lines to {_CLIENTS} clients, int8: our own `predict`", served, at_once)
    median, *_, slow = statistics.quantiles(latencies, n=100)[49:]
    print(f"| Their latency: median, 99th percentile | {median:.2f} s | {slow:.2f} s | |")
    same = sum(map(str.__eq__, answers, expected))
    print(f"| Answers that equal `predict`'s | {same} | {_LINES} | |")
    share = statistics.median(a / b for a, b in zip(at_once, served, strict=True))
    if share < _LEAST_SHARE:
        raise SystemExit(
            f"The server has {share:.2f} of predict's throughput, below {_LEAST_SHARE}."
        )
