"""Says what a directory's run was: the model that it began from, its data and its settings."""

import contextlib
import re
from collections.abc import Mapping, Sequence
from typing import Any

from mtf_model.checkpoint import layout
from mtf_model.checkpoint.steps import SavedSteps
from mtf_model.errors import UsageError, is_number
from mtf_model.system import confinement, storage
from mtf_model.system.text import read_text

# A setting of the run in the directory's config. Gin puts a long value on lines of its own.
_SETTING = re.compile(r"^(?:[\w.]+\.)?(?:run|MtfModel)\.(\w+) = (\\\n(?: +.*\n)+|.*)", re.MULTILINE)


def summarize_run(model_dir: str, metrics: Sequence[Mapping[str, Any]]) -> dict[str, str]:
    """Returns labelled facts about the run. What the directory lacks or has damaged is left out."""
    facts: dict[str, str] = {}
    with contextlib.suppress(UsageError):
        steps = SavedSteps(model_dir)
        if record := steps.record(last := steps.nearest(-1)):
            facts["Model"] = str(record.get("origin") or "Trained from scratch")
            facts |= {label: str(text) for label, text in record.get("summary", {}).items()}
            facts["Steps"] = f"{record.get('run_start', 0)} to {last}"
        if best := record.get("best"):
            facts["Best step"] = f"{best['step']}, by {best['metric']}"
        facts |= {name: str(record[name]) for name in ("teacher", "seed") if name in record}
    if rates := [line["learning_rate"] for line in metrics if is_number(line.get("learning_rate"))]:
        facts["Highest learning rate logged"] = f"{max(rates):.3g}"
    with contextlib.suppress(UsageError):
        if storage.exists(config := confinement.to_read(model_dir, layout.CONFIG)):
            found = _SETTING.findall(read_text(config))
            facts |= {name: " ".join(value.lstrip("\\").split()) for name, value in found}
    return facts
