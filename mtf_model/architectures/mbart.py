"""mBART and mBART-50: a pre-norm BART. The two differ in where their tokenizers put a language."""

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar, Self

from mtf_model.architectures.bart import BartArchitecture
from mtf_model.architectures.protocol import register
from mtf_model.tokenizers import fairseq


@register
class MBartArchitecture(BartArchitecture):
    name = "mBART"
    model_types = ("mbart",)
    vocabulary_files = (fairseq.MODEL_FILE, *BartArchitecture.vocabulary_files)
    class_name = "MBartForConditionalGeneration"
    preset = "mbart.large.gin"
    special_ids: ClassVar[Mapping[str, int]] = {
        "bos_token_id": 0,
        "pad_token_id": 1,
        "eos_token_id": 2,
    }
    is_pre_norm = True

    def with_vocabulary(self, vocabulary: Any) -> Self:
        """Where the configs name no start for the decoder, it is the one that training reads.

        transformers takes the last of the labels for that, which is the end token or, in the first
        mBART, the target's language. If that is unknown, its decoding starts with `bos_token_id`.
        """
        found, settings = super().with_vocabulary(vocabulary), vocabulary.settings
        marks, size = fairseq.marks_of(settings), len(vocabulary.our_ids)
        if settings.ids("decoder_start_token_id", size) or not (marks and marks.follows_text):
            return found
        starts = vocabulary.our_ids[settings.ids("bos_token_id", size)].tolist()
        if marks.target:
            starts = vocabulary.encode_verbatim(marks.token(marks.target))
        special = dataclasses.replace(found.special, start_token=[*starts, vocabulary.eos_id][0])
        return dataclasses.replace(found, special=special)
