"""Reads `metrics.jsonl`."""

import json
from typing import Any

from mtf_model.system import confinement, storage
from mtf_model.system.notices import counted, log

FILE = "metrics.jsonl"


def read_metrics(directory: str) -> list[dict[str, Any]]:
    """Returns the logged records, and warns of lines that are damaged or that a crash cut short."""
    path = confinement.to_read(directory, FILE)
    text = storage.read_bytes(path).decode(errors="replace") if storage.exists(path) else ""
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
