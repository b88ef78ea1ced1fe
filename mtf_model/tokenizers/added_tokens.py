"""Grows a vocabulary by the tokens of `add_tokens`."""

import dataclasses
import json
import reprlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from mtf_model.errors import UsageError
from mtf_model.tokenizers import byte_level, tokenizer_json
from mtf_model.tokenizers.byte_level import ByteLevelVocabulary
from mtf_model.tokenizers.languages import is_language_token
from mtf_model.tokenizers.plain import SENTINEL, SPACE
from mtf_model.tokenizers.tokenizer_settings import TOKENIZER_CONFIG, TokenizerSettings, settings_of
from mtf_model.tokenizers.vocabularies import (
    Vocabularies,
    is_sentencepiece,
    with_pieces,
    without_extra_ids,
)


def with_tokens(both: Vocabularies, tokens: Sequence[str] | None) -> Vocabularies:
    """Returns vocabularies with the tokens added, or the same ones if they had every token."""
    if not tokens:
        return both
    inputs, targets = (_grown(each, tokens) for each in (both.inputs, both.targets))
    if inputs is both.inputs and targets is both.targets:
        return both
    return dataclasses.replace(both, inputs=inputs, targets=targets)


def former_ids(old: Any, new: Any) -> np.ndarray:
    """Returns the id that each of a grown vocabulary's ids had before, or -1 if it is new."""
    if isinstance(new, ByteLevelVocabulary):
        before, after = (each.vocab_size - 1 - each.extra_ids for each in (old, new))
        former = np.zeros(new.vocab_size, np.int64)
        former[new.our_ids[: len(old.our_ids)]] = old.our_ids
        former[new.our_ids[before:after]] = -1
        return former
    was, now = (each.tokenizer.id_to_piece(list(range(each.vocab_size))) for each in (old, new))
    ids = {piece: number for number, piece in enumerate(was)}
    return np.array([ids.get(piece, -1) for piece in now])


def _grown(vocabulary: Any, tokens: Sequence[str]) -> Any:
    if is_sentencepiece(vocabulary):
        return _with_pieces(vocabulary, tokens)
    if isinstance(vocabulary, ByteLevelVocabulary):
        return _with_added_tokens(vocabulary, tokens)
    raise UsageError(
        f"add_tokens={reprlib.repr(list(tokens))} needs a SentencePiece vocabulary or a "
        "tokenizer.json, and this model has neither. Give one as vocabulary, or leave it out."
    )


def _with_pieces(vocabulary: Any, tokens: Sequence[str]) -> Any:
    """Adds pieces that SentencePiece never splits or normalizes, so that text keeps its spaces."""
    model = without_extra_ids(vocabulary)
    present = {piece.piece for piece in model.pieces}
    present |= {f"<extra_id_{n}>" for n in range(vocabulary.extra_ids)}
    if not (lacking := [token for token in tokens if token not in present]):
        return vocabulary
    for token in lacking:
        if " " in token or SPACE in token:
            raise UsageError(
                f"add_tokens has {token!r}, and a SentencePiece vocabulary cuts text at spaces. "
                "Give a token without one."
            )
    # Span corruption takes the last ids for its sentinels, so the new pieces go before those.
    place, kind = len(model.pieces), model.SentencePiece
    while SENTINEL.fullmatch(model.pieces[place - 1].piece.lstrip(SPACE)):
        place -= 1
    for token in reversed(lacking):
        model.pieces.insert(place, kind(piece=token, score=0.0, type=kind.USER_DEFINED))
    return with_pieces(vocabulary, model).with_settings(settings_of(vocabulary))


def _with_added_tokens(vocabulary: ByteLevelVocabulary, tokens: Sequence[str]) -> Any:
    """Adds tokens as transformers does. They first take the rows that had no token."""
    tokenizer, size = tokenizer_json.parsed(vocabulary.definition)
    lacking = [token for token in tokens if tokenizer.token_to_id(token) is None]
    if not lacking:
        return vocabulary
    added = {n: {"content": token, "normalized": False} for n, token in enumerate(lacking, size)}
    for token in added.values():
        if is_language_token(vocabulary.settings, str(token["content"])):
            token["special"] = True  # It is no part of an output's text.
    definition = tokenizer_json.with_added_tokens(vocabulary.definition, added)
    files, config = dict(vocabulary.settings.files), vocabulary.settings.fields_of(TOKENIZER_CONFIG)
    if "added_tokens_decoder" in config:
        config["added_tokens_decoder"] |= {str(n): token for n, token in added.items()}
        files[TOKENIZER_CONFIG] = json.dumps(config, indent=2)
    spare, settings = (
        max(0, vocabulary.extra_ids - len(lacking)),
        TokenizerSettings(tuple(files.items())),
    )
    return byte_level.byte_level(definition, spare, vocabulary.end, settings)
