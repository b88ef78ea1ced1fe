"""A model's vocabularies as the files that go with an export."""

import json
from typing import Any

import tokenizers
from sentencepiece import sentencepiece_model_pb2
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors

from mtf_model.compat.seqio_classes import is_seqios
from mtf_model.system.notices import log
from mtf_model.vocabulary import byte_level
from mtf_model.vocabulary.plain import ByteVocabulary
from mtf_model.vocabulary.vocabularies import (
    EOS_ID,
    SENTENCEPIECE_FILE,
    Vocabularies,
    is_sentencepiece,
    tokens_of,
    without_extra_ids,
)

_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
_Spec = sentencepiece_model_pb2.TrainerSpec
# seqio's ByteVocabulary has padding, the end of a sequence and the unknown token before the bytes.
_FIRST_BYTE_ID = 3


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


def in_the_models_ids(vocabularies: Vocabularies) -> dict[str, str | bytes]:
    """Returns files that give the very ids that a model reads, and `vocabulary.json` about them."""
    is_shared = tokens_of(vocabularies.inputs) == tokens_of(vocabularies.targets)
    files: dict[str, str | bytes] = {}
    about: dict[str, Any] = {"padding_id": 0, "end_of_sequence_id": EOS_ID}
    for side, prefix in (("inputs", "" if is_shared else "inputs."), ("targets", "")):
        vocabulary = getattr(vocabularies, side)
        if is_sentencepiece(vocabulary):
            about[side] = {"kind": "sentencepiece", "file": prefix + SENTENCEPIECE_FILE}
            files[about[side]["file"]] = vocabulary.sp_model
        elif isinstance(vocabulary, byte_level.ByteLevelVocabulary):
            about[side] = {"kind": "tokenizers", "file": prefix + byte_level.TOKENIZER_FILE}
            files[about[side]["file"]] = _renumbered(vocabulary)
        elif isinstance(vocabulary, ByteVocabulary) or is_seqios(vocabulary, "ByteVocabulary"):
            about[side] = {"kind": "bytes", "first_byte_id": _FIRST_BYTE_ID}
        elif is_seqios(vocabulary, "PassThroughVocabulary"):
            about[side] = {"kind": "ids"}
        else:
            about[side] = {"kind": "custom", "class": type(vocabulary).__qualname__}
            log.warning(f"The export names the {side}' vocabulary, which is code, but lacks it.")
        about[side]["size"] = vocabulary.vocab_size
    return {**files, "vocabulary.json": json.dumps(about, indent=2)}


def _renumbered(vocabulary: byte_level.ByteLevelVocabulary) -> str:
    """Returns GPT-2's tokenizer with our ids, which are not its own."""
    definition = json.loads(vocabulary.definition)
    ours = {theirs: n for n, theirs in enumerate(vocabulary.original_ids.tolist(), 1)}
    added = {token["content"]: token["id"] for token in definition["added_tokens"]}
    tokens = {text: ours[n] for text, n in {**definition["model"]["vocab"], **added}.items()}
    definition["model"]["vocab"] = {"<|padding|>": 0, **tokens}
    for token in definition["added_tokens"]:
        token["id"] = ours[token["id"]]
    return json.dumps({**definition, "post_processor": None, "truncation": None, "padding": None})
