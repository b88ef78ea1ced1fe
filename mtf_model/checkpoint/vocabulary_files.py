"""How a model directory keeps its vocabularies: a record in the manifest, and perhaps a file."""

import os
from collections.abc import Mapping
from typing import Any

from mtf_model import storage
from mtf_model.data import byte_level
from mtf_model.data import vocabulary as vocabularies
from mtf_model.data.plain_vocabularies import ByteVocabulary, SentencePieceVocabulary
from mtf_model.data.seqio_classes import seqio_class
from mtf_model.data.vocabulary import SENTENCEPIECE_FILE, Vocabularies
from mtf_model.errors import UsageError


def save_vocabularies(directory: str, both: Vocabularies) -> dict[str, Any]:
    """Writes any files that the vocabularies need, and returns their records."""
    shared = vocabularies.tokens_of(both.inputs) == vocabularies.tokens_of(both.targets)
    return {
        "inputs": _save(directory, "" if shared else "inputs.", both.inputs),
        "targets": _save(directory, "", both.targets),
    }


def load_vocabularies(directory: str, records: Mapping[str, Any]) -> Vocabularies | None:
    """Returns the vocabularies, or None if they are of a class that the user must supply."""
    inputs, targets = (_load(directory, records[side]) for side in ("inputs", "targets"))
    return None if inputs is None or targets is None else Vocabularies(inputs, targets)


def _save(directory: str, prefix: str, vocabulary: Any) -> dict[str, Any]:
    kind = type(vocabulary)  # A subclass may tokenize otherwise, so it is not saved as its base.
    if kind in (SentencePieceVocabulary, seqio_class("SentencePieceVocabulary")):
        name = prefix + SENTENCEPIECE_FILE
        _write(directory, name, vocabularies.without_extra_ids(vocabulary).SerializeToString())
        extra_ids = vocabulary.extra_ids
        last_piece = vocabulary.tokenizer.id_to_piece(vocabulary.vocab_size - 1)
        reverse = extra_ids < 2 or last_piece.endswith("<extra_id_0>")
        return {"kind": "sentencepiece", "file": name, "extra_ids": extra_ids, "reverse": reverse}
    if kind is byte_level.ByteLevelVocabulary:
        name = prefix + byte_level.TOKENIZER_FILE
        _write(directory, name, vocabulary.definition.encode())
        return {"kind": "byte_level", "file": name, "size": vocabulary.vocab_size}
    if kind in (ByteVocabulary, seqio_class("ByteVocabulary")):
        return {"kind": "bytes", "extra_ids": vocabulary.extra_ids}
    if kind is seqio_class("PassThroughVocabulary"):
        return {"kind": "ids", "size": vocabulary.vocab_size, "eos_id": vocabulary.eos_id}
    return {"kind": "custom", "class": kind.__qualname__}


def _write(directory: str, name: str, content: bytes) -> None:
    path = os.path.join(directory, name)
    if not storage.exists(path) or storage.read_bytes(path) != content:
        storage.write(path, content)


def _load(directory: str, record: Mapping[str, Any]) -> Any:
    if record["kind"] == "sentencepiece":
        path = os.path.join(directory, os.path.basename(record["file"]))
        try:
            model = storage.read_bytes(path)
            vocabulary = vocabularies.sentencepiece(model, record["extra_ids"], record["reverse"])
        except Exception as error:  # Protobuf and SentencePiece each raise their own errors.
            raise UsageError(
                f"The model's vocabulary, {path}, cannot be read: {error}. Put back the "
                "SentencePiece file that the model was trained with."
            ) from None
        return vocabulary
    if record["kind"] == "byte_level":
        path = os.path.join(directory, os.path.basename(record["file"]))
        return byte_level.read_byte_level(path, record["size"] - 1)
    if record["kind"] == "bytes":
        return ByteVocabulary(record["extra_ids"])
    if record["kind"] == "ids":
        import seqio

        return seqio.PassThroughVocabulary(record["size"], record["eos_id"])
    return None
