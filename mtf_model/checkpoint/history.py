"""Reads a checkpoint's `History`, such as its templates. Nothing here loads TensorFlow."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from mtf_model import limits
from mtf_model.checkpoint.layout import TEMPLATES
from mtf_model.checkpoint.steps import DEFAULT_STEP, DamagedCheckpointError, SavedSteps, list_of
from mtf_model.data.files.saved_templates import Saved, Templates
from mtf_model.data.files.templates import Template
from mtf_model.data.holdout import SavedHoldout
from mtf_model.errors import UsageError
from mtf_model.io import json_files, path_guards, storage
from mtf_model.io.json_files import OBJECT, TEXT, TRUTH, Kind, check_fields
from mtf_model.limits import MAX_SEED

_ANY_TEXT = Kind("text or null", lambda value: value is None or isinstance(value, str))
_HISTORY = {
    **dict.fromkeys(("is_trained", "is_chat_tuned", "is_verbatim"), TRUTH),
    **dict.fromkeys(("has_prompts", "has_untrained_tokens", "has_sentence_inputs"), TRUTH),
    "sources": OBJECT,
    "holdouts": list_of(OBJECT),
}
_SOURCE = dict.fromkeys(Templates._fields, _ANY_TEXT)
_HOLDOUT = {
    "name": TEXT,
    "share": Kind("a share", lambda v: json_files.FRACTION.accepts(v) and v < 1).or_null(),
    "seed": json_files.whole_number_up_to(MAX_SEED),
    **dict.fromkeys(("key", "paths", "contents"), _ANY_TEXT),
}


@dataclasses.dataclass(frozen=True)
class History:
    """What a checkpoint's weights were trained on. Importing or fine-tuning a model inherits it.

    Attributes:
        is_trained: Whether a run of this program has changed the weights.
        sources: How the last run read each of its sources, by the source's name.
        holdouts: Which rows the runs held out, oldest first.
        has_untrained_tokens: Whether tokens have been added that no run has trained yet.
        is_chat_tuned: Whether any run had conversations.
        has_prompts: Whether the last run's examples had inputs, as against plain text.
        is_verbatim: Whether a run since the last conversations had pairs with `template=False`.
        has_sentence_inputs: Whether the last run taught translation, mostly of single sentences.
    """

    is_trained: bool = False
    sources: Saved = dataclasses.field(default_factory=dict)
    holdouts: tuple[SavedHoldout, ...] = ()
    has_untrained_tokens: bool = False
    is_chat_tuned: bool = False
    has_prompts: bool = False
    is_verbatim: bool = False
    has_sentence_inputs: bool = False

    @property
    def templates(self) -> Saved:
        """The sources if any of them has a template or a language, and otherwise none."""
        has_one = any(any(own[:2]) or any(own.languages) for own in self.sources.values())
        return self.sources if has_one else {}

    def as_record(self) -> dict[str, Any]:
        sources = {name: own._asdict() for name, own in self.sources.items()}
        holdouts = list(map(dataclasses.asdict, self.holdouts))
        return {**vars(self), "sources": sources, "holdouts": holdouts}


def read_history(directory: storage.PathLike, step: int | str = DEFAULT_STEP) -> History:
    """Returns the history at a step. A path that has no checkpoint has an empty one."""
    steps = SavedSteps(directory)
    return history_at(steps, steps.nearest(step)) if steps.steps() else History()


def history_at(steps: SavedSteps, step: int) -> History:
    record = steps.record(step)
    if "history" not in record:
        return _before_format_3(steps.path, record.get("data"))
    try:
        return _parsed(record["history"])
    except ValueError as error:
        raise DamagedCheckpointError(
            f"{steps.prefix(step)}.json is damaged: {str(error).rstrip('.')}. Restore it from a "
            "copy."
        ) from None


def _parsed(fields: Mapping[str, Any]) -> History:
    fields = {**History().as_record(), **fields}
    check_fields(fields, _HISTORY, "history.")
    holdouts = []
    for entry in fields["holdouts"]:
        check_fields(entry, _HOLDOUT, "history.holdouts.", required=True)
        holdouts.append(SavedHoldout(**{name: entry[name] for name in _HOLDOUT}))
        if entry["key"]:
            Template.parse(entry["key"])
    known = {name: fields[name] for name in _HISTORY}
    known.update(sources=_sources(fields["sources"]), holdouts=tuple(holdouts))
    return History(**known)


def _sources(sources: Mapping[str, Any]) -> Saved:
    limits.SOURCES.check_total("Its number of sources", len(sources))
    check_fields(sources, dict.fromkeys(sources, OBJECT))
    saved = {}
    for name, fields in sources.items():
        check_fields(fields, _SOURCE, f"{name}.")
        saved[name] = Templates(*(fields.get(field) or None for field in _SOURCE))
        for template in filter(None, saved[name][:2]):
            Template.parse(template)
    return saved


def _before_format_3(directory: str, position: Mapping[str, Any] | None) -> History:
    """Earlier formats kept one file of templates for all steps, and hashed the templated text."""
    path = path_guards.to_read(directory, TEMPLATES)
    try:
        sources = _sources(json_files.read_object(path)) if storage.exists(path) else {}
    except ValueError as error:
        raise UsageError(
            f"{path} is damaged: {str(error).rstrip('.')}. Restore it from a copy, or remove it "
            "and give --template."
        ) from None
    holdouts = [
        SavedHoldout(name, key=own.template or (None if own.column else own.target_template))
        for name, own in sources.items()
    ]
    if position is None:
        return History(sources=sources)
    # Only an objective's stream is known to be plain text, by the digest after its "|".
    has_prompts = "|" not in str(position.get("stream"))
    return History(True, sources, tuple(holdouts or [SavedHoldout("")]), has_prompts=has_prompts)
