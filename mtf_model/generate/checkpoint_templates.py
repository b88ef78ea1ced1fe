"""Reads a checkpoint's templates and languages, for `data/templating.py` to apply to a call."""

import os
from typing import Any

from mtf_model.checkpoint.history import read_history
from mtf_model.checkpoint.steps import DEFAULT_STEP
from mtf_model.data import splits, templating
from mtf_model.data.files.read_options import ReadOptions
from mtf_model.data.files.saved_templates import Saved
from mtf_model.io.text import read_lines
from mtf_model.tokenizers.vocabularies import Vocabularies

Step = int | str
_NOTHING_SAID = ReadOptions()


def prompts(
    directory: str,
    inputs: templating.Inputs,
    reading: ReadOptions,
    step: Step = DEFAULT_STEP,
    vocabularies: Vocabularies | None = None,
) -> list[Any]:
    """Returns the prompt for each input of `generate`, under the templates saved with a step."""
    saved = _saved(directory, reading, step)
    return templating.for_generation(
        saved, inputs, reading.template, vocabularies, reading.languages
    )


def for_scoring(
    directory: str, inputs: Any, targets: Any, reading: ReadOptions, step: Step = DEFAULT_STEP
) -> tuple[Any, Any]:
    """Returns the inputs and the targets of `score`, each a list or a file's path, as lists."""
    inputs, targets = (
        read_lines(side) if isinstance(side, str | os.PathLike) else side
        for side in (inputs, targets)
    )
    return templating.pairs_with(_saved(directory, reading, step), inputs, targets, reading)


def for_task(
    directory: str,
    provider: Any,
    split: str,
    asked: ReadOptions = _NOTHING_SAID,
    step: Step = DEFAULT_STEP,
    is_verbatim: bool = False,
) -> Any:
    """Returns a task or mixture with the templates and the held-out rows of a step's run."""
    history = read_history(directory, step)
    provider = splits.for_evaluation(provider, split, history.holdouts)
    return templating.for_evaluation(history.templates, provider, split, asked, is_verbatim)


def _saved(directory: str, reading: ReadOptions, step: Step) -> Saved:
    """With templates turned off, even a damaged file of them does not stand in the way."""
    return {} if reading.template == "" else read_history(directory, step).templates
