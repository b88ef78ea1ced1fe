"""Tells whether the tokenizer in a T5's folder is a plain SentencePiece model, with T5's ids.

If it is, the model keeps its ids, and t5 0.9.4 and a SavedModel can use it. If it has other special
ids, or tokens that transformers added, it is read as a `tokenizer.json`.
"""

import contextlib
from collections.abc import Iterable, Mapping
from typing import Any

from mtf_model.io import json_files, storage
from mtf_model.tokenizers import tokenizer_json
from mtf_model.tokenizers.plain import SENTINEL, SPACE, SentencePieceVocabulary
from mtf_model.tokenizers.tokenizer_settings import TokenizerSettings

_MAX_IDS = 2**31


def has_t5s_ids(settings: TokenizerSettings) -> bool:
    """Whether the configs leave a decoder to start at id 0, and to end only at id 1."""
    starts, ends = (settings.ids(f"{n}_token_id", _MAX_IDS) for n in ("decoder_start", "eos"))
    return starts in ([], [0]) and ends in ([], [1])


def read_if_there(path: str) -> dict[str, Any]:
    """Returns a parsed `tokenizer.json`, or nothing. Whoever needs a damaged one will report it."""
    with contextlib.suppress(ValueError):
        return json_files.read_object(path) if storage.exists(path) else {}
    return {}


def added_texts(definition: Mapping[str, Any], settings: TokenizerSettings) -> set[str]:
    """Returns the tokens that transformers matches whole, before it looks for pieces."""
    listed = definition.get("added_tokens")
    tokens = [*settings.added_tokens.values(), *(listed if isinstance(listed, list) else [])]
    return {str(token.get("content")) for token in tokens if isinstance(token, dict)}


def lacks_any(proto: Any, added: Iterable[str]) -> bool:
    """Whether a `ModelProto` would cut up any of the added tokens, sentinels aside."""
    own = {piece.piece for piece in proto.pieces if piece.type != piece.NORMAL}
    return any(map(_is_another, set(added) - own))


def as_sentencepiece(definition: Mapping[str, Any], added: set[str]) -> tuple[bytes, int] | None:
    """Returns a T5's `tokenizer.json` as a SentencePiece model and its number of extra ids."""
    if not isinstance(definition.get("model"), dict) or "unk_id" not in definition["model"]:
        return None
    from mtf_model.tokenizers import conversion

    try:
        proto = conversion.as_proto(definition)
    except (AttributeError, KeyError, TypeError, ValueError):
        return None
    usual = ["<pad>", "</s>", "<unk>"]
    if proto is None or [piece.piece for piece in proto.pieces[:3]] != usual:
        return None
    extra_ids = 0
    while proto.pieces[-1].piece.lstrip(SPACE) == f"<extra_id_{extra_ids}>":
        del proto.pieces[-1]
        extra_ids += 1
    if len(added - set(usual)) > extra_ids or any(map(_is_another, added - set(usual))):
        return None
    for piece in proto.pieces[:2]:
        piece.type = piece.CONTROL
    proto.trainer_spec.MergeFrom(type(proto.trainer_spec)(pad_id=0, eos_id=1, unk_id=2, bos_id=-1))
    return proto.SerializeToString(), extra_ids


def _is_another(text: str) -> bool:
    """Whether a token is no sentinel."""
    return not SENTINEL.fullmatch(text.lstrip(SPACE))


def as_definition(vocabulary: SentencePieceVocabulary, proto: Any) -> str:
    """Returns the `tokenizer.json` for a vocabulary, given its `ModelProto` with the extra ids."""
    import tokenizers

    from mtf_model.tokenizers import conversion

    scored = [(piece.piece, piece.score) for piece in proto.pieces]
    first_extra = len(scored) - vocabulary.extra_ids
    # transformers writes an extra id without the space that seqio puts before it.
    scored[first_extra:] = [(text.removeprefix(SPACE), n) for text, n in scored[first_extra:]]
    tokenizer = conversion.as_tokenizer(proto, scored, vocabulary.unk_id)
    controls = [p.piece for p in proto.pieces if p.type in (p.CONTROL, p.UNKNOWN)]
    takes_the_space = bool(conversion.protected_pieces(proto))
    extra = [tokenizers.AddedToken(t, lstrip=takes_the_space) for t, _ in scored[first_extra:]]
    tokenizer.add_special_tokens([*controls, *extra])
    return tokenizer_json.with_tokens_around_texts(tokenizer.to_str(), [], [vocabulary.eos_id])
