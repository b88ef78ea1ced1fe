"""Marian's tokenizer: a SentencePiece model for each language, and one table of ids for both.

Each side becomes a Unigram tokenizer over the whole table, in which the pieces that its own model
lacks are too unlikely ever to be chosen.
"""

import json
from typing import Any

from sentencepiece import sentencepiece_model_pb2

from mtf_model.errors import UsageError
from mtf_model.io import json_files, path_guards, storage
from mtf_model.tokenizers import byte_level, tokenizer_json
from mtf_model.tokenizers.tokenizer_settings import TOKENIZER_CONFIG, TokenizerSettings

_MODELS, _IDS = ("source.spm", "target.spm"), "vocab.json"
FILES = (*_MODELS, _IDS)
_END, _UNKNOWN, _PADDING = "</s>", "<unk>", "<pad>"
_NEVER = -1e4


def is_in(folder: str) -> bool:
    return storage.exists(path_guards.to_read(folder, _MODELS[0]))


def read_sides(folder: str, rows: int | None, settings: TokenizerSettings) -> list[Any]:
    """Returns the vocabularies of the inputs and of the targets."""
    if settings.fields_of(TOKENIZER_CONFIG).get("separate_vocabs"):
        raise UsageError(
            f"{folder}'s {TOKENIZER_CONFIG} has separate_vocabs=True, which is not implemented. "
            "Choose a model with one vocab.json."
        )
    return [
        byte_level.from_definition(
            lambda name=name: _definition(folder, name),  # type: ignore[misc]
            path_guards.to_read(folder, name),
            rows,
            settings,
        )
        for name in _MODELS
    ]


def _definition(folder: str, name: str) -> str:
    from mtf_model.tokenizers import conversion

    ids = json_files.read_object(path_guards.to_read(folder, _IDS))
    if sorted(ids.values()) != list(range(len(ids))):
        raise ValueError(f"the ids in {_IDS} do not run from 0 without a gap")
    model = storage.read_bytes(path_guards.to_read(folder, name))
    proto = sentencepiece_model_pb2.ModelProto.FromString(model)
    if proto.trainer_spec.model_type != proto.trainer_spec.UNIGRAM:
        raise ValueError("only Unigram models are implemented for Marian")
    scores = {piece.piece: piece.score for piece in proto.pieces if piece.type == piece.NORMAL}
    scored = [(text, scores.get(text, _NEVER)) for text in sorted(ids, key=ids.__getitem__)]
    tokenizer = conversion.as_tokenizer(proto, scored, ids[_UNKNOWN])
    tokenizer.add_special_tokens([text for text in (_END, _UNKNOWN, _PADDING) if text in ids])
    # A model for several languages is told the target's by a token such as >>fra<<.
    tokenizer.add_tokens([text for text in ids if text.startswith(">>") and text.endswith("<<")])
    return tokenizer_json.with_tokens_around_texts(tokenizer.to_str(), [], [ids[_END]])


def as_files(inputs: Any, targets: Any) -> dict[str, Any] | None:
    """Returns Marian's files by name, or None if they cannot hold these vocabularies."""
    from mtf_model.tokenizers import conversion

    files: dict[str, Any] = {}
    for name, vocabulary in zip(_MODELS, (inputs, targets), strict=True):
        proto = conversion.as_proto(json.loads(vocabulary.definition))
        if proto is None or len(proto.pieces) != len(vocabulary.our_ids) - vocabulary.extra_ids:
            return None
        files[_IDS] = {piece.piece: number for number, piece in enumerate(proto.pieces)}
        own = [p for p in proto.pieces if p.score != _NEVER or p.type != p.NORMAL]
        kept = sentencepiece_model_pb2.ModelProto(pieces=own, normalizer_spec=proto.normalizer_spec)
        files[name] = kept.SerializeToString()
    return files
