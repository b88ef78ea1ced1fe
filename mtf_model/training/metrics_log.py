"""Writes `metrics.jsonl`, one line to a logged step, and the same figures for TensorBoard."""

import os
from collections.abc import Mapping
from typing import Any

from mtf_model.checkpoint.metrics_file import FILE, read_metrics
from mtf_model.system import storage, strict_json
from mtf_model.system.summaries import Summaries


class MetricsLog:
    """Appends after `first_step`, and drops later lines, since those steps will be repeated."""

    def __init__(self, directory: str, first_step: int) -> None:
        self._directory = directory
        self._first_step = first_step
        self._path = os.path.join(directory, FILE)
        self._summaries: Summaries | None = None

    def write(self, record: Mapping[str, Any]) -> None:
        if self._summaries is None:
            kept = [r for r in read_metrics(self._directory) if r["step"] <= self._first_step]
            storage.write(self._path, "".join(map(_line, kept)))
            self._summaries = Summaries(self._directory)
            self._summaries.restart_at(self._first_step + 1)
        self._append(_line(record).encode())
        self._summaries.write(record["step"], {k: v for k, v in record.items() if k != "step"})

    def close(self) -> None:
        if self._summaries:
            self._summaries.close()

    def _append(self, line: bytes) -> None:
        """Appends where that works. Object stores and some mounted drives only replace files."""
        if storage.is_local(self._path):
            try:
                with open(self._path, "ab") as file:
                    file.write(line)
            except OSError:
                pass
            else:
                return
        whole_lines = storage.read_bytes(self._path).rpartition(b"\n")
        storage.write(self._path, whole_lines[0] + whole_lines[1] + line)


def _line(record: Mapping[str, Any]) -> str:
    return strict_json.dumps(record) + "\n"
