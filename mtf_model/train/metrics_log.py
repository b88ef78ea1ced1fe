"""Writes `metrics.jsonl`, one line to a logged step, and the same figures for TensorBoard."""

import collections
import contextlib
import os
import threading
from collections.abc import Mapping
from typing import Any

from mtf_model.checkpoint.metrics_file import FILE, read_metrics, sequels_in
from mtf_model.io import json_files, storage
from mtf_model.io.appending import RollingFile
from mtf_model.io.tensorboard import Summaries
from mtf_model.train.failures import RunStoppedError

_SECONDS_BETWEEN_LOCAL_WRITES, _SECONDS_BETWEEN_REMOTE_WRITES = 0.5, 10.0


class MetricsLog:
    """Appends after `first_step`, and drops later lines, since those steps will be repeated.

    The files are written in the background, so a slow store never holds up a step.
    """

    def __init__(self, directory: str, first_step: int) -> None:
        self._directory, self._first_step = directory, first_step
        self._path = os.path.join(directory, FILE)
        self._pending: collections.deque[Mapping[str, Any]] = collections.deque()
        self._summaries: Summaries | None = None
        self._sequels = None if storage.is_local(self._path) else self._new_sequels()
        self._failure: Exception | None = None
        self._lock, self._closed = threading.Lock(), threading.Event()
        self._thread = threading.Thread(target=self._keep_flushing, name="log", daemon=True)

    def write(self, record: Mapping[str, Any]) -> None:
        """Takes a line, and raises if earlier ones cannot be written for a reason that lasts."""
        self._pending.append(dict(record))
        if self._thread.ident is None:
            self._thread.start()
        if (failure := self._failure) and not storage.may_pass(failure):
            raise failure

    def flush(self) -> None:
        """Writes the lines so far. A failure is for `write` or `close` to raise."""
        with self._lock:
            try:
                self._write_pending()
                self._failure = None
            except Exception as error:
                self._failure = error

    def close(self) -> None:
        self._closed.set()
        if self._thread.ident is None:
            return
        self._thread.join()
        try:
            with self._lock:
                self._finish()
        except OSError as error:
            raise RunStoppedError(
                f"The metrics could not be written to {self._path}: {error}.",
                "Check the connection, or free some space.",
            ) from None

    def _finish(self) -> None:
        try:
            self._write_pending()
            if self._sequels:
                self._rewrite(read_metrics(self._directory))
        finally:
            if self._summaries:
                self._summaries.close()

    def _keep_flushing(self) -> None:
        is_local = storage.is_local(self._path)
        seconds = _SECONDS_BETWEEN_LOCAL_WRITES if is_local else _SECONDS_BETWEEN_REMOTE_WRITES
        self.flush()
        while not self._closed.wait(seconds):
            self.flush()

    def _write_pending(self) -> None:
        if self._pending and self._summaries is None:
            earlier = read_metrics(self._directory)
            self._rewrite([record for record in earlier if record["step"] <= self._first_step])
            self._summaries = Summaries(self._directory)
            self._summaries.restart_at(self._first_step + 1)
        if self._summaries is None:
            return
        records = [self._pending.popleft() for _ in range(len(self._pending))]
        self._append(_lines(records))
        for record in records:
            self._summaries.write(record["step"], {k: v for k, v in record.items() if k != "step"})
        if self._sequels:
            self._sequels.flush()
        self._summaries.flush()

    def _append(self, lines: bytes) -> None:
        """Appends where that works. Object stores and some mounted drives only replace files."""
        if lines and self._sequels is None:
            try:
                with open(self._path, "ab") as file:
                    file.write(lines)
            except OSError:
                self._sequels = self._new_sequels()
        if self._sequels:
            self._sequels.append(lines)

    def _new_sequels(self) -> RollingFile:
        return RollingFile(lambda number: f"{self._path}.{number}")

    def _rewrite(self, records: list[Any]) -> None:
        """Leaves just these records, all in the first file."""
        there = b""
        with contextlib.suppress(FileNotFoundError):
            there = storage.read_bytes(self._path)
        if (content := _lines(records)) != there:
            storage.write(self._path, content)
        for path in sequels_in(self._directory):
            storage.remove(path)


def _lines(records: list[Any]) -> bytes:
    return "".join(json_files.dumps(record) + "\n" for record in records).encode()
