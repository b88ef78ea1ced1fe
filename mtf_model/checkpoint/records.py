"""What the manifest and a checkpoint's record may hold. Each check raises a ValueError."""

from collections.abc import Mapping
from typing import Any

from mtf_model.plan import limits
from mtf_model.plan.checks import MAX_SEED
from mtf_model.system.json_files import OBJECT, TEXT, TRUTH, Kind, check_fields, whole_number_up_to
from mtf_model.vocabulary import tokenizer_settings


def list_of(kind: Kind) -> Kind:
    return Kind(
        f"a list in which each is {kind.description}",
        lambda value: isinstance(value, list) and all(map(kind.accepts, value)),
    )


_COUNT = whole_number_up_to(2**63 - 1)
_STEP = whole_number_up_to(limits.STEPS.most)
_TOKENS = whole_number_up_to(limits.VOCABULARY.most)
_SIZE = whole_number_up_to(limits.VOCABULARY.most, least=1)
_FILE = Kind("a file's name", lambda name: TEXT.accepts(name) and name != "")
_NUMBER = Kind("a number", lambda value: isinstance(value, int | float))

_VOCABULARIES = {
    "sentencepiece": {"file": _FILE, "extra_ids": _TOKENS, "reverse": TRUTH},
    "byte_level": {"file": _FILE, "size": _SIZE},
    "tokenizers": {"file": _FILE, "size": _SIZE, "end": _TOKENS},
    "bytes": {"extra_ids": _TOKENS},
    "ids": {"size": _SIZE, "eos_id": _TOKENS.or_null()},
    "custom": {},
}
_KIND = Kind(f"one of {list(_VOCABULARIES)}", lambda kind: kind in list(_VOCABULARIES))

_RECORD = {
    "run_start": _STEP,
    **dict.fromkeys(("origin", "base", "teacher"), TEXT.or_null()),
    "seed": whole_number_up_to(MAX_SEED),
    "examples_before": _COUNT,
    "data": OBJECT,
    "best": OBJECT.or_null(),
    "history": OBJECT,
    **dict.fromkeys(("stopped_early", "extends_itself", "lengths_given"), TRUTH),
    "loss": _NUMBER.or_null(),
    **dict.fromkeys(("dataset", "summary"), OBJECT),
    "seen": list_of(TEXT),
    "other_bests": list_of(OBJECT),
    "temporary_steps": list_of(_STEP),
    "teacher_sample": list_of(_NUMBER),
}
_POSITION = {
    "stream": TEXT.or_null(),
    **dict.fromkeys(("epoch", "index", "rows", "examples"), _COUNT),
    "landmarks": Kind(
        "an object of lists of counts",
        lambda value: (
            OBJECT.accepts(value)
            and all(isinstance(v, list) and all(map(_COUNT.accepts, v)) for v in value.values())
        ),
    ),
}
_BEST = {"step": _STEP, "metric": TEXT, "value": _NUMBER.or_null()}
# Records from before format 3 lack these.
_MORE_OF_A_BEST = {"greater_is_better": TRUTH.or_null(), "data": TEXT.or_null(), "misses": _STEP}
_DATASET = {"names": TEXT, "sample": TEXT, "size": _COUNT.or_null()}


def check_format(manifest: Mapping[str, Any]) -> None:
    check_fields(manifest, {"format": whole_number_up_to(2**16, least=1)}, required=True)


def check_vocabularies(manifest: Mapping[str, Any]) -> None:
    if "vocabulary" not in manifest:
        return
    check_fields(manifest, {"vocabulary": OBJECT})
    sides = dict.fromkeys(("inputs", "targets"), OBJECT)
    check_fields(manifest["vocabulary"], sides, "vocabulary.", required=True)
    for side in sides:
        record, within = manifest["vocabulary"][side], f"vocabulary.{side}."
        check_fields(record, {"kind": _KIND}, within, required=True)
        check_fields(record, _VOCABULARIES[record["kind"]], within, required=True)
        check_fields(record, {"settings": OBJECT, "sha256": TEXT}, within)
        tokenizer_settings.check_files(record.get("settings", {}))


def check_record(record: Mapping[str, Any]) -> None:
    check_fields(record, _RECORD)
    position = record.get("data", {})
    check_fields(position, _POSITION, "data.")
    if strays := position.keys() - _POSITION.keys():
        raise ValueError(f"data.{min(strays)} is no part of a place in the data")
    check_fields(record.get("dataset", {}), _DATASET, "dataset.")
    for best in filter(None, [record.get("best"), *record.get("other_bests", ())]):
        check_fields(best, _BEST, "best.", required=True)
        check_fields(best, _MORE_OF_A_BEST, "best.")
        if strays := best.keys() - _BEST.keys() - _MORE_OF_A_BEST.keys():
            raise ValueError(f"best.{min(strays)} is no part of a best step")
