"""Reads `metrics.jsonl`."""

import json
import os
from typing import Any

from mtf_model import storage

FILE = "metrics.jsonl"


def read_metrics(directory: str) -> list[dict[str, Any]]:
    """Returns the logged records, less a last one that a crash cut short."""
    path = os.path.join(directory, FILE)
    text = storage.read_bytes(path).decode(errors="replace") if storage.exists(path) else ""
    records = []
    for line in text.splitlines():
        try:
            record = json.loads(line)
        except ValueError:
            continue
        if isinstance(record, dict) and isinstance(record.get("step"), int):
            records.append(record)
    return records
