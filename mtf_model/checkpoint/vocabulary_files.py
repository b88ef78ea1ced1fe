"""How a model directory keeps its vocabularies: a record in the manifest, and perhaps a file."""

import codecs
import hashlib
import os
from collections.abc import Iterator, Mapping
from typing import Any

from google.protobuf.message import DecodeError
from sentencepiece import sentencepiece_model_pb2

from mtf_model.compat.seqio_classes import seqio_class
from mtf_model.errors import UsageError
from mtf_model.io import path_guards, storage
from mtf_model.tokenizers import byte_level, vocabularies
from mtf_model.tokenizers.plain import ByteVocabulary, SentencePieceVocabulary
from mtf_model.tokenizers.tokenizer_settings import TokenizerSettings, settings_of
from mtf_model.tokenizers.vocabularies import SENTENCEPIECE_FILE, Vocabularies


def save_vocabularies(directory: str, both: Vocabularies) -> dict[str, Any]:
    """Writes any files that the vocabularies need, and returns their records."""
    records, files = _as_saved(both)
    for name, content in files.items():
        path = os.path.join(directory, name)
        if not storage.exists(path) or storage.read_bytes(path) != content:
            storage.write(path, content)
    return records


def files_lost_by_saving(directory: str, both: Vocabularies) -> Iterator[str]:
    """Yields the files that saving would replace with something else."""
    for name, content in _as_saved(both)[1].items():
        if storage.exists(path := os.path.join(directory, name)):
            present = storage.read_bytes(path)
            if content not in (present, present.removeprefix(codecs.BOM_UTF8), _rewritten(present)):
                yield path


def load_vocabularies(directory: str, records: Mapping[str, Any]) -> Vocabularies | None:
    """Returns the vocabularies, or None if they are of a class that the user must supply."""
    inputs, targets = (_load(directory, records[side]) for side in ("inputs", "targets"))
    for record in (records["inputs"], records["targets"]):
        _check_unchanged(directory, record)
    return None if inputs is None or targets is None else Vocabularies(inputs, targets)


def _check_unchanged(directory: str, record: Mapping[str, Any]) -> None:
    """Refuses a file that has been swapped. Manifests from before format 3 have no hash."""
    if "sha256" not in record or "file" not in record:
        return
    content = storage.read_bytes(path := path_guards.to_read(directory, record["file"]))
    if hashlib.sha256(content.removeprefix(codecs.BOM_UTF8)).hexdigest() != record["sha256"]:
        raise UsageError(
            f"{path} is not the vocabulary that the model was saved with, so its ids would mean "
            "other tokens. Put the original back. If you have changed it on purpose and kept its "
            'ids, remove its "sha256" from mtf_model.json.'
        )


def _as_saved(both: Vocabularies) -> tuple[dict[str, Any], dict[str, bytes]]:
    """Returns the vocabularies' records, and the content of their files by name."""
    files: dict[str, bytes] = {}
    records = {}
    for side, prefix in (("inputs", "" if both.is_shared else "inputs."), ("targets", "")):
        records[side] = _record(getattr(both, side), prefix, files)
        if settings := settings_of(getattr(both, side)).files:
            records[side]["settings"] = dict(settings)
        if name := records[side].get("file"):
            records[side]["sha256"] = hashlib.sha256(files[name]).hexdigest()
    return records, files


def _record(vocabulary: Any, prefix: str, files: dict[str, bytes]) -> dict[str, Any]:
    """Returns a vocabulary's record, and adds any file that it needs to `files`."""
    kind = type(vocabulary)  # A subclass may tokenize differently, so it is not saved as its base.
    if kind in (SentencePieceVocabulary, seqio_class("SentencePieceVocabulary")):
        name = prefix + SENTENCEPIECE_FILE
        files[name] = vocabularies.without_extra_ids(vocabulary).SerializeToString()
        extra_ids = vocabulary.extra_ids
        last_piece = vocabulary.tokenizer.id_to_piece(vocabulary.vocab_size - 1)
        reverse = extra_ids < 2 or last_piece.endswith("<extra_id_0>")
        return {"kind": "sentencepiece", "file": name, "extra_ids": extra_ids, "reverse": reverse}
    if kind is byte_level.ByteLevelVocabulary:
        name = prefix + byte_level.TOKENIZER_FILE
        files[name] = vocabulary.definition.encode()
        record = {"kind": "byte_level", "file": name, "size": vocabulary.vocab_size}
        # A release that would ignore `end` does not know this kind, and so refuses it.
        if not vocabulary.has_the_usual_end:
            record.update(kind="tokenizers", end=vocabulary.end)
        return record
    if kind in (ByteVocabulary, seqio_class("ByteVocabulary")):
        return {"kind": "bytes", "extra_ids": vocabulary.extra_ids}
    if kind is seqio_class("PassThroughVocabulary"):
        return {"kind": "ids", "size": vocabulary.vocab_size, "eos_id": vocabulary.eos_id}
    return {"kind": "custom", "class": kind.__qualname__}


def _rewritten(model: bytes) -> bytes | None:
    """Returns a SentencePiece model as it is saved here, with its fields in protobuf's order."""
    try:
        return bytes(sentencepiece_model_pb2.ModelProto.FromString(model).SerializeToString())
    except DecodeError:
        return None


def _load(directory: str, record: Mapping[str, Any]) -> Any:
    settings = TokenizerSettings(tuple(record.get("settings", {}).items()))
    if record["kind"] == "sentencepiece":
        path = path_guards.to_read(directory, record["file"])
        try:
            model = storage.read_bytes(path)
            vocabulary = vocabularies.sentencepiece(model, record["extra_ids"], record["reverse"])
        except Exception as error:  # Protobuf and SentencePiece each raise their own errors.
            raise UsageError(
                f"The model's vocabulary, {path}, cannot be read: {error}. Put back the "
                "SentencePiece file that the model was trained with."
            ) from None
        return vocabulary.with_settings(settings)
    if record["kind"] in ("byte_level", "tokenizers"):
        path = path_guards.to_read(directory, record["file"])
        end = record["end"] if record["kind"] == "tokenizers" else None
        return byte_level.reopen(path, record["size"] - 1, end, settings)
    if record["kind"] == "bytes":
        return ByteVocabulary(record["extra_ids"]).with_settings(settings)
    if record["kind"] == "ids":
        import seqio

        return seqio.PassThroughVocabulary(record["size"], record["eos_id"])
    return None
