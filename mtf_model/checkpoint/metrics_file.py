"""Reads `metrics.jsonl`.

Where a file cannot be appended to, a run writes its lines to `metrics.jsonl.1`, `.2` and so on, and
joins these segments to the first file when it ends.
"""

import json
import os
import re
from typing import Any

from mtf_model.io import path_guards, storage
from mtf_model.io.messages import counted, log

FILE = "metrics.jsonl"
_SEGMENT = re.compile(r"metrics\.jsonl\.(\d+)")
_FIRST_LINE = re.compile(rb'\{"step": \d+, "loss": [^,]+, "objective": .*"flops_per_second": ')


def read_metrics(directory: str) -> list[dict[str, Any]]:
    """Returns the logged records, and warns of lines that are damaged or that a crash cut short."""
    # The segments are read first. A run that ends joins them to the first file, then removes them.
    later = [_read(directory, os.path.basename(path)) for path in segments_in(directory)]
    records = _read(directory, FILE)
    for segment in later:
        last = records[-1]["step"] if records else -1
        records += [record for record in segment if record["step"] > last]
    return records


def is_a_training_log(content: bytes) -> bool:
    """Whether a file is empty or begins as a run's log does, and so is no other tool's."""
    return not content or _FIRST_LINE.match(content) is not None


def segments_in(directory: str) -> list[str]:
    """Returns the paths of the segments, in order."""
    matches = filter(None, map(_SEGMENT.fullmatch, storage.names_in(directory)))
    return [os.path.join(directory, m[0]) for m in sorted(matches, key=lambda m: int(m[1]))]


def _read(directory: str, name: str) -> list[dict[str, Any]]:
    path = path_guards.to_read(directory, name)
    try:
        text = storage.read_bytes(path).decode(errors="replace")
    except (FileNotFoundError, NotADirectoryError):
        return []
    records = {number: _record(line) for number, line in enumerate(text.splitlines(), 1) if line}
    if damaged := [number for number, record in records.items() if record is None]:
        log.warning(
            f"{path} has {counted(len(damaged), 'line')} cut short or damaged, from line "
            f"{damaged[0]}. Only the whole ones are used."
        )
    return [record for record in records.values() if record is not None]


def _record(line: str) -> dict[str, Any] | None:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError):
        return None
    return record if isinstance(record, dict) and isinstance(record.get("step"), int) else None
