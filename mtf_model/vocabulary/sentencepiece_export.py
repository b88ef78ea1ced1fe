"""A SentencePiece vocabulary as the tokenizer files that transformers loads."""

from typing import Any

import tokenizers
from sentencepiece import sentencepiece_model_pb2
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors

from mtf_model.vocabulary import byte_level
from mtf_model.vocabulary.vocabularies import EOS_ID, SENTENCEPIECE_FILE, without_extra_ids

_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
_Spec = sentencepiece_model_pb2.TrainerSpec


def for_transformers(vocabulary: Any, longest: int) -> dict[str, Any]:
    """Returns a SentencePiece vocabulary's files by name, for inputs of up to `longest` tokens."""
    proto = sentencepiece_model_pb2.ModelProto.FromString(vocabulary.sp_model)
    pieces = [piece.piece for piece in proto.pieces]
    first_extra = len(pieces) - vocabulary.extra_ids
    # transformers writes an extra id without the space that seqio puts before it.
    pieces[first_extra:] = extra = [piece.removeprefix(_SPACE) for piece in pieces[first_extra:]]
    special = {
        "pad_token": pieces[0],
        "eos_token": pieces[EOS_ID],
        "unk_token": pieces[vocabulary.unk_id],
    }
    tokenizer = _tokenizer(proto, pieces, vocabulary.unk_id)
    tokenizer.add_special_tokens([*special.values(), *extra])
    # transformers' own class for T5 takes only the pieces from the file, and assumes the rest.
    is_t5s = proto.trainer_spec.model_type == _Spec.UNIGRAM and not proto.trainer_spec.byte_fallback
    return {
        SENTENCEPIECE_FILE: without_extra_ids(vocabulary).SerializeToString(),
        byte_level.TOKENIZER_FILE: tokenizer.to_str(),
        "tokenizer_config.json": {
            "tokenizer_class": "T5Tokenizer" if is_t5s else "PreTrainedTokenizerFast",
            "extra_ids": vocabulary.extra_ids,
            **special,
            "model_max_length": longest,
            "model_input_names": ["input_ids", "attention_mask"],
        },
    }


def _tokenizer(proto: Any, pieces: list[str], unk_id: int) -> Any:
    """Returns a SentencePiece model as a `tokenizers.Tokenizer` that also ends each text."""
    spec, end = proto.normalizer_spec, pieces[EOS_ID]
    tokenizer = tokenizers.Tokenizer(_model(proto, pieces, unk_id))
    steps: list[Any] = []
    if spec.precompiled_charsmap:
        steps.append(normalizers.Precompiled(spec.precompiled_charsmap))
    if spec.remove_extra_whitespaces:
        steps += [normalizers.Strip(), normalizers.Replace(tokenizers.Regex(" {2,}"), " ")]
    tokenizer.normalizer = normalizers.Sequence(steps)
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(
        _SPACE,
        prepend_scheme="always" if spec.add_dummy_prefix else "never",
        split=proto.trainer_spec.split_by_whitespace,
    )
    tokenizer.post_processor = processors.TemplateProcessing(
        single=["$A", end], pair=["$A", end, "$B", end], special_tokens=[(end, EOS_ID)]
    )
    tokenizer.decoder = decoders.Sequence(
        [
            decoders.Replace(_SPACE, " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", left=int(spec.add_dummy_prefix)),
        ]
    )
    return tokenizer


def _model(proto: Any, pieces: list[str], unk_id: int) -> Any:
    kind, byte_fallback = proto.trainer_spec.model_type, proto.trainer_spec.byte_fallback
    scored = [(text, piece.score) for text, piece in zip(pieces, proto.pieces, strict=True)]
    if kind == _Spec.UNIGRAM:
        return models.Unigram(scored, unk_id, byte_fallback)
    ids = {text: number for number, text in enumerate(pieces)}
    if kind == _Spec.WORD:
        return models.WordLevel(ids, pieces[unk_id])
    # SentencePiece keeps no merges: it joins whichever two neighbours make the best piece.
    merges = [
        (text[:cut], text[cut:])
        for text, _ in sorted(scored, key=lambda piece: -piece[1])
        for cut in range(1, len(text))
        if text[:cut] in ids and text[cut:] in ids
    ]
    return models.BPE(
        ids, merges, unk_token=pieces[unk_id], fuse_unk=True, byte_fallback=byte_fallback
    )
