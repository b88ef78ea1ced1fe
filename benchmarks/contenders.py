"""Starts contenders, each in its own environment, and has them take turns."""

import contextlib
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

WARM_UP_TURNS = 3


class Contender:
    """A running process, with the replies that it has given.

    Attributes:
        start_up: The seconds from its start to the end of its first turn.
    """

    def __init__(self, process: subprocess.Popen, started: float) -> None:
        self._process = process
        self.replies: list[dict[str, Any]] = []
        self.take_turn()
        self.start_up = time.perf_counter() - started

    def take_turn(self) -> None:
        print(file=self._process.stdin, flush=True)
        line = self._process.stdout.readline()
        if not line:
            raise SystemExit(f"{self._process.args} ended with status {self._process.wait()}.")
        self.replies.append(json.loads(line))

    def values(self, name: str) -> list[Any]:
        return [reply[name] for reply in self.replies[WARM_UP_TURNS:]]

    @property
    def seconds(self) -> list[float]:
        return self.values("seconds")


@contextlib.contextmanager
def started(command: Sequence[Any]) -> Iterator[Contender]:
    with tempfile.TemporaryFile("w+") as errors:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": errors}
        start = time.perf_counter()
        with subprocess.Popen(list(map(str, command)), text=True, **pipes) as process:
            try:
                yield Contender(process, start)
            finally:
                if process.poll():
                    errors.seek(0)
                    print(errors.read()[-4000:], file=sys.stderr)


def in_turns(commands: Mapping[str, Sequence[Any]], turns: int) -> dict[str, Contender]:
    """Starts the contenders one after another, and then has them alternate."""
    with contextlib.ExitStack() as stack:
        running = {name: stack.enter_context(started(each)) for name, each in commands.items()}
        for _ in range(WARM_UP_TURNS + turns - 1):
            for contender in running.values():
                contender.take_turn()
                time.sleep(0.2)  # Idle threads spin for a while before they sleep.
    return running


def show(work: str, ours: Sequence[float], theirs: Sequence[float], unit: str = "s") -> None:
    """Prints a row of the table. The ratio is theirs over ours, so above 1 is in our favour."""
    ratios = [their / our for our, their in zip(ours, theirs, strict=True)]
    spread = f" ({min(ratios):.2f} to {max(ratios):.2f})" if len(ratios) > 1 else ""
    our, their, ratio = map(statistics.median, (ours, theirs, ratios))
    print(f"| {work} | {our:.3g} {unit} | {their:.3g} {unit} | {ratio:.2f}{spread} |", flush=True)
