"""Times the server under load: beside `generate`, beside itself at rest, and beside llama.cpp."""

import concurrent.futures
import contextlib
import functools
import http.client
import json
import os
import pathlib
import re
import shutil
import socket
import statistics
import subprocess
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import workloads
from contenders import show
from entrants import Entrants, mtf_model

CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_COMPLETIONS, _CHAT = "/v1/completions", "/v1/chat/completions"
_CLIENTS, _LINES, _TURNS, _LEAST_SHARE = 32, 500, 3, 0.9
_LARGE_REQUEST, _MOST_SLOWDOWN = 128, 5
_CHAT_TURNS, _TOKENS_OF_A_TURN, _LEAST_GAIN_OF_THE_CACHE = 10, 200, 5
_CHAT_CLIENTS, _CHAT_REQUESTS, _NEW_TOKENS, _LEAST_GAIN_ON_LLAMA = 16, 32, 64, 2
# For one stream: the words before it, and the least gain on llama.cpp.
_ONE_STREAM = ((10, 1.7), (3080, 1.0))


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


@contextlib.contextmanager
def _llama_server(model: pathlib.Path, slots: int, context: int) -> Iterator[int]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    flags = {"--model": model, "--host": "127.0.0.1", "--port": port, "--parallel": slots}
    flags |= {"--ctx-size": context * slots, "--threads": len(os.sched_getaffinity(0))}
    command = ["llama-server", *(str(word) for pair in flags.items() for word in pair)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            while process.poll() is None:
                with contextlib.suppress(ConnectionError, _RefusedError):
                    _ask(port, {"prompt": "Hello", "max_tokens": 1})
                    break
                time.sleep(0.2)
            yield port
        finally:
            process.terminate()


def post(port: int, body: bytes | str, path: str = _COMPLETIONS) -> http.client.HTTPConnection:
    connection = http.client.HTTPConnection("127.0.0.1", port)
    connection.request("POST", path, body, {"Content-Type": "application/json"})
    return connection


class _RefusedError(Exception):
    pass


def _ask(port: int, body: Mapping[str, Any], path: str = _COMPLETIONS) -> tuple[Any, float]:
    """Returns a reply, and the seconds that it took."""
    start = time.perf_counter()
    with contextlib.closing(post(port, json.dumps(body), path)) as connection:
        response = connection.getresponse()
        reply = json.load(response)
    if response.status != 200:
        raise _RefusedError(reply)
    return reply, time.perf_counter() - start


def _timed(work: Callable[[], Any]) -> tuple[Any, float]:
    start = time.perf_counter()
    return work(), time.perf_counter() - start


def _until_compiled(process: subprocess.Popen, work: Callable[[], Any]) -> None:
    """Repeats some work until it leaves the server no tighter shape to compile."""
    import psutil

    watched, has_compiled = psutil.Process(process.pid), True
    while has_compiled:
        work()
        has_compiled = False
        while watched.cpu_percent(0.3) > 10:
            has_compiled = True


def _lines(data: pathlib.Path) -> list[str]:
    return (data / "ntrex/newstest2019.en.txt").read_text("utf-8").splitlines()


def _require(misses: Mapping[str, bool]) -> None:
    if any(misses.values()):
        raise SystemExit(" ".join(sentence for sentence, missed in misses.items() if missed))


def _median_ratio(first: list[float], second: list[float]) -> float:
    return statistics.median(a / b for a, b in zip(first, second, strict=True))


def serving(entrants: Entrants, data: pathlib.Path) -> None:
    """Translates lines of NTREX greedily in int8. Neither side's time has a start or a compile."""
    from mtf_model import MtfModel, tune_process

    texts = [workloads.TRANSLATION_PREFIX + line for line in _lines(data)[:_LINES]]
    options = {"quantize": "int8", "sequence_length": workloads.TRANSLATION_LIMIT}
    tune_process()
    generate = functools.partial(MtfModel(entrants.model, **options).generate, texts)
    flags = [f"--{name}={value}" for name, value in options.items()]
    expected = generate()
    with (
        server("--model_dir", entrants.model, *flags) as (process, port),
        concurrent.futures.ThreadPoolExecutor(_CLIENTS) as clients,
    ):

        def ask_all() -> list[tuple[Any, float]]:
            return list(clients.map(lambda text: _ask(port, {"prompt": text}), texts))

        served, at_once, latencies = [], [], []
        _until_compiled(process, ask_all)
        for _ in range(_TURNS):
            replies, seconds = _timed(ask_all)
            served.append(seconds)
            latencies += [each for _, each in replies]
            at_once.append(_timed(generate)[1])
        beside, alone = _small_requests(process, port, texts[:_LARGE_REQUEST])
    show(f"Serving {_LINES} lines to {_CLIENTS} clients, int8: our own `predict`", served, at_once)
    median, *_, slow = statistics.quantiles(latencies, n=100)[49:]
    print(f"| Their latency: median, 99th percentile | {median:.2f} s | {slow:.2f} s | |")
    answers = (reply["choices"][0]["text"] for reply, _ in replies)
    same = sum(map(str.__eq__, answers, expected))
    print(f"| Answers that equal `predict`'s | {same} | {_LINES} | |")
    show(f"A small request alone: beside one of {_LARGE_REQUEST} prompts", alone, beside)
    share, slowdown = _median_ratio(at_once, served), _median_ratio(beside, alone)
    _require(
        {
            f"The server has {share:.2f} of predict's throughput.": share < _LEAST_SHARE,
            f"A large request slows a small one {slowdown:.1f} times.": slowdown > _MOST_SLOWDOWN,
        }
    )


def _small_requests(
    process: subprocess.Popen, port: int, texts: list[str]
) -> tuple[list[float], list[float]]:
    """Returns a small request's mean time while a large one runs, and alone, for each turn."""

    def small() -> float:
        return _ask(port, {"prompt": workloads.SHORT_TEXT})[1]

    def beside() -> float:
        with concurrent.futures.ThreadPoolExecutor(1) as client:
            large, seconds = client.submit(_ask, port, {"prompt": texts}), []
            time.sleep(0.05)
            while not large.done():
                seconds.append(small())
            large.result()
        return statistics.mean(seconds)

    def alone() -> float:
        return statistics.mean(small() for _ in range(20))

    _until_compiled(process, lambda: (beside(), alone()))
    turns = [(beside(), alone()) for _ in range(_TURNS)]
    return [each for each, _ in turns], [each for _, each in turns]


def chat_serving(entrants: Entrants, data: pathlib.Path) -> None:
    """Times SmolLM2 in int8 on a long conversation, and beside `llama-server` in Q8_0."""
    lines = _lines(data)
    with server("--pretrained", CHAT_MODEL, "--quantize", "int8") as (process, port):
        gain = _tenth_turns(process, port, lines)
        misses = {f"The prefix cache gains {gain:.1f} times.": gain < _LEAST_GAIN_OF_THE_CACHE}
        if shutil.which("llama-server"):
            import to_gguf

            model = to_gguf.write(CHAT_MODEL, entrants.folder / "chat.gguf")
            misses |= _one_stream(process, port, lines, model)
            misses |= _json_schema(process, port, lines, model)
            lead = _beside_llama(process, port, lines, model)
            misses[f"The server has {lead:.2f} of llama.cpp's speed."] = lead < _LEAST_GAIN_ON_LLAMA
        else:
            _require(misses | {"The last rows need llama-server on the PATH.": True})
    _starts(model)
    _require(misses)


def _starts(model: pathlib.Path) -> None:
    """Times each server from its command to its first answer. Our programs are cached by now."""
    start = time.perf_counter()
    with server("--pretrained", CHAT_MODEL, "--quantize", "int8") as (_, port):
        _ask(port, {"prompt": "Hello", "max_tokens": 1})
        ours = time.perf_counter() - start
    start = time.perf_counter()
    with _llama_server(model, 1, 4608):
        show("A server's start: `llama-server`", [ours], [time.perf_counter() - start])


def _json_schema(
    process: subprocess.Popen, port: int, lines: list[str], model: pathlib.Path
) -> dict[str, bool]:
    """Has one client ask for JSON about new lines. The time is for each token of the answers."""
    fields = {"topic": {"enum": ["politics", "sport", "other"]}, "people": {"type": "integer"}}
    fields |= {"summary": {"type": "string", "maxLength": 120}}
    schema = {"type": "object", "properties": fields, "required": list(fields)}
    schema |= {"additionalProperties": False}
    wanted = {"type": "json_schema", "json_schema": {"name": "news", "schema": schema}}

    def milliseconds(port: int, turn: int) -> float:
        asked = ([{"role": "user", "content": f"Describe: {t}"}] for t in lines[turn::400])
        body = {"response_format": wanted, "temperature": 0, "max_tokens": 2 * _NEW_TOKENS}
        replies = [_ask(port, {"messages": messages, **body}, _CHAT) for messages in asked]
        tokens = sum(reply["usage"]["completion_tokens"] for reply, _ in replies)
        return 1000 * sum(seconds for _, seconds in replies) / tokens

    with _llama_server(model, 1, 4608) as their_port:
        _until_compiled(process, functools.partial(milliseconds, port, _TURNS))
        milliseconds(their_port, _TURNS)
        turns = [
            [milliseconds(each, turn) for each in (port, their_port)] for turn in range(_TURNS)
        ]
    ours, theirs = map(list, zip(*turns, strict=True))
    show("A token of JSON that fits a schema: `llama-server`", ours, theirs, unit="ms")
    return {"JSON is slower than llama.cpp's.": _median_ratio(theirs, ours) < 1}


def _tenth_turns(process: subprocess.Popen, port: int, lines: list[str]) -> float:
    """Times a tenth turn's first token, before and after the ninth turn has been asked.

    Each conversation has a system prompt of its own, so that none is found in another's cache.
    """
    words, size = " ".join(lines).split(), _TOKENS_OF_A_TURN * 3 // 8
    messages = [
        {"role": ("user", "assistant")[n % 2], "content": " ".join(words[n * size :][:size])}
        for n in range(2 * _CHAT_TURNS - 1)
    ]
    numbers = iter(range(10**6))

    def ask(number: int, turns: list[dict[str, str]]) -> tuple[Any, float]:
        system = {"role": "system", "content": f"{number}. Discuss the news."}
        return _ask(port, {"messages": [system, *turns], "max_tokens": 1}, _CHAT)

    _until_compiled(process, lambda: (ask(-1, messages[:-2]), ask(-1, messages)))
    cached, uncached = [], []
    for _ in range(_TURNS):
        reply, seconds = ask(next(numbers), messages)
        uncached.append(seconds)
        ask(number := next(numbers), messages[:-2])
        cached.append(ask(number, messages)[1])
    tokens = reply["usage"]["prompt_tokens"]
    show(f"A tenth turn's first token, at {tokens:,} tokens: with nothing cached", cached, uncached)
    return _median_ratio(uncached, cached)


def _one_stream(
    process: subprocess.Popen, port: int, lines: list[str], model: pathlib.Path
) -> dict[str, bool]:
    """Times one client's tokens, after a prompt that each server has in its cache."""
    misses, words = {}, " ".join(lines).split()
    with _llama_server(model, 1, 4608) as their_port:
        for count, least in _ONE_STREAM:
            body = {"prompt": " ".join(words[:count]), "max_tokens": 2 * _NEW_TOKENS}
            body |= {"temperature": 0, "ignore_eos": True}
            _until_compiled(process, functools.partial(_ask, port, body))
            tokens = _ask(their_port, body)[0]["usage"]["prompt_tokens"]
            turns = [[_ask(each, body)[1] for each in (port, their_port)] for _ in range(_TURNS)]
            ours, theirs = map(list, zip(*turns, strict=True))
            work = f"One stream of {body['max_tokens']} tokens after {tokens:,}"
            show(f"{work}: `llama-server`", ours, theirs)
            lead = _median_ratio(theirs, ours)
            misses[f"{work} has {lead:.2f} of llama.cpp's speed."] = lead < least
    return misses


def _beside_llama(
    process: subprocess.Popen, port: int, lines: list[str], model: pathlib.Path
) -> float:
    """Has each server continue lines greedily, for a fixed number of tokens."""
    with (
        _llama_server(model, _CHAT_CLIENTS, 512) as their_port,
        concurrent.futures.ThreadPoolExecutor(_CHAT_CLIENTS) as clients,
    ):

        def ask_all(port: int, turn: int) -> list[str]:
            fixed = {"max_tokens": _NEW_TOKENS, "temperature": 0, "ignore_eos": True}
            prompts = lines[turn * _CHAT_REQUESTS :][:_CHAT_REQUESTS]
            replies = [
                r for r, _ in clients.map(lambda p: _ask(port, {"prompt": p, **fixed}), prompts)
            ]
            assert {reply["usage"]["completion_tokens"] for reply in replies} == {_NEW_TOKENS}
            return [reply["choices"][0]["text"].split()[0] for reply in replies]

        _until_compiled(process, lambda: ask_all(port, _TURNS))
        ask_all(their_port, _TURNS)
        ours, theirs, same = [], [], 0
        for turn in range(_TURNS):
            words = []
            for each, times in ((port, ours), (their_port, theirs)):
                first_words, seconds = _timed(functools.partial(ask_all, each, turn))
                words.append(first_words)
                times.append(seconds)
            same += sum(map(str.__eq__, *words))
    work = f"{_CHAT_REQUESTS} requests for {_NEW_TOKENS} tokens, from {_CHAT_CLIENTS} clients"
    show(f"{work}: `llama-server`", ours, theirs)
    print(f"| Answers whose first word is the same | {same} | {_TURNS * _CHAT_REQUESTS} | |")
    return _median_ratio(theirs, ours)
