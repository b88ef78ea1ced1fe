"""Turns a SentencePiece model into a `tokenizers.Tokenizer`, and a Unigram one back again."""

import base64
from collections.abc import Mapping, Sequence
from typing import Any

import tokenizers
from sentencepiece import sentencepiece_model_pb2
from tokenizers import decoders, models, normalizers, pre_tokenizers

from mtf_model.tokenizers.plain import SPACE

_Spec = sentencepiece_model_pb2.TrainerSpec
_Piece = sentencepiece_model_pb2.ModelProto.SentencePiece
_AT_SPACES = {"type": "Split", "pattern": {"String": " "}, "behavior": "Removed", "invert": False}


def as_tokenizer(proto: Any, scored: Sequence[tuple[str, float]], unk_id: int) -> Any:
    """Returns a tokenizer that works as a `ModelProto` does, with these pieces and scores."""
    spec = proto.normalizer_spec
    tokenizer = tokenizers.Tokenizer(_model(proto, list(scored), unk_id))
    # Only an added token is kept from the normalizer, as SentencePiece keeps a user's pieces.
    protected = protected_pieces(proto)
    tokenizer.add_tokens([tokenizers.AddedToken(text, normalized=False) for text in protected])
    steps: list[Any] = []
    if spec.precompiled_charsmap:
        steps.append(normalizers.Precompiled(spec.precompiled_charsmap))
    if spec.remove_extra_whitespaces:
        # The text between added tokens is normalized on its own, and must keep its spaces.
        steps += [] if protected else [normalizers.Strip()]
        steps.append(normalizers.Replace(tokenizers.Regex(" {2,}"), " "))
    tokenizer.normalizer = normalizers.Sequence(steps)
    scheme = "first" if protected else "always"
    by_words = proto.trainer_spec.split_by_whitespace
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(
        SPACE, prepend_scheme=scheme if spec.add_dummy_prefix else "never", split=by_words
    )
    if by_words and spec.remove_extra_whitespaces and spec.add_dummy_prefix and not protected:
        # As in transformers' T5, a space before a token that is added later is no token itself.
        words = pre_tokenizers.Split(" ", "removed")
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([words, tokenizer.pre_tokenizer])
    tokenizer.decoder = decoders.Sequence(
        [
            decoders.Replace(SPACE, " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", left=int(spec.add_dummy_prefix)),
        ]
    )
    return tokenizer


def protected_pieces(proto: Any) -> list[str]:
    """Returns the pieces that are matched before all others, sentinels aside."""
    own = (piece.piece for piece in proto.pieces if piece.type == _Piece.USER_DEFINED)
    return [text for text in own if SPACE not in text]


def _model(proto: Any, scored: list[tuple[str, float]], unk_id: int) -> Any:
    kind, byte_fallback = proto.trainer_spec.model_type, proto.trainer_spec.byte_fallback
    if kind == _Spec.UNIGRAM:
        return models.Unigram(scored, unk_id, byte_fallback)
    ids, unknown = {text: number for number, (text, _) in enumerate(scored)}, scored[unk_id][0]
    if kind == _Spec.WORD:
        return models.WordLevel(ids, unknown)
    # SentencePiece keeps no merges: it joins whichever two neighbours make the best piece.
    merges = [
        (text[:cut], text[cut:])
        for text, _ in sorted(scored, key=lambda piece: -piece[1])
        for cut in range(1, len(text))
        if text[:cut] in ids and text[cut:] in ids
    ]
    return models.BPE(ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=byte_fallback)


def as_proto(definition: Mapping[str, Any]) -> Any:
    """Returns a parsed `tokenizer.json` as a `ModelProto`, or None if it works in another way."""
    model, cleaning = definition["model"], _steps(definition["normalizer"], "normalizers")
    splitting = _steps(definition["pre_tokenizer"], "pretokenizers")
    spaces = splitting.pop("Metaspace", {"add_prefix_space": False})
    folding = cleaning.pop("Replace", {"pattern": {"Regex": " {2,}"}})
    words = splitting.pop("Split", _AT_SPACES)
    if (
        words != _AT_SPACES
        or model.get("unk_id") is None
        or model.get("byte_fallback")
        or cleaning.keys() - {"Precompiled", "Strip"}
        or folding["pattern"] != {"Regex": " {2,}"}
        or splitting.keys() - {"WhitespaceSplit"}
        or spaces.get("add_prefix_space") is False
        or spaces.get("prepend_scheme") == "never"
    ):
        return None
    proto = sentencepiece_model_pb2.ModelProto()
    controls = {token["id"] for token in definition["added_tokens"] if token["special"]}
    for number, (text, score) in enumerate(model["vocab"]):
        kind = _Piece.CONTROL if number in controls else _Piece.NORMAL
        kind = _Piece.UNKNOWN if number == model["unk_id"] else kind
        proto.pieces.add(piece=text, score=score, type=kind)
    charsmap = cleaning.get("Precompiled", {}).get("precompiled_charsmap") or ""
    proto.normalizer_spec.precompiled_charsmap = base64.b64decode(charsmap)
    return proto


def _steps(step: Mapping[str, Any] | None, within: str) -> dict[str, Any]:
    """Returns the steps of a normalizer or pre-tokenizer by type, whether it has one or several."""
    return {each["type"]: each for each in step.get(within, [step])} if step else {}
