"""A SentencePiece vocabulary as the tokenizer files that transformers loads."""

from typing import Any

from sentencepiece import sentencepiece_model_pb2

from mtf_model.tokenizers import byte_level, conversion, t5_tokenizers
from mtf_model.tokenizers.vocabularies import EOS_ID, SENTENCEPIECE_FILE, without_extra_ids


def for_transformers(vocabulary: Any, longest: int) -> dict[str, Any]:
    """Returns a SentencePiece vocabulary's files by name, for inputs of up to `longest` tokens."""
    proto = sentencepiece_model_pb2.ModelProto.FromString(vocabulary.sp_model)
    special = {"pad_token": 0, "eos_token": EOS_ID, "unk_token": vocabulary.unk_id}
    # transformers' own class for T5 takes only the pieces from the file, and assumes the rest.
    spec = proto.trainer_spec
    is_t5s = spec.model_type == spec.UNIGRAM and not spec.byte_fallback
    is_t5s = is_t5s and not conversion.protected_pieces(proto)
    return {
        SENTENCEPIECE_FILE: without_extra_ids(vocabulary).SerializeToString(),
        byte_level.TOKENIZER_FILE: t5_tokenizers.as_definition(vocabulary, proto),
        "tokenizer_config.json": {
            "tokenizer_class": "T5Tokenizer" if is_t5s else "PreTrainedTokenizerFast",
            "extra_ids": vocabulary.extra_ids,
            **{name: proto.pieces[number].piece for name, number in special.items()},
            "model_max_length": longest,
            "model_input_names": ["input_ids", "attention_mask"],
        },
    }
