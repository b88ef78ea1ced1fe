"""M2M100 and NLLB: a pre-norm BART with fairseq's sinusoids, and no bias on its logits."""

import json
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, Self

from mtf_model.architectures.bart import BartArchitecture
from mtf_model.architectures.protocol import (
    Correspondence,
    ExportedModel,
    NotThisFamilyError,
    register,
)
from mtf_model.tokenizers import byte_level, fairseq
from mtf_model.tokenizers.tokenizer_settings import CONFIG, TOKENIZER_CONFIG, TokenizerSettings

# transformers counts positions from the id after the padding's, and `Layers` counts them from 2.
_PADDING = 1


@register
class M2M100Architecture(BartArchitecture):
    name = "M2M100"
    model_types = ("m2m_100",)
    vocabulary_files = (fairseq.MODEL_FILE, *BartArchitecture.vocabulary_files)
    class_name = "M2M100ForConditionalGeneration"
    preset = "m2m100.418M.gin"
    defaults: ClassVar[Mapping[str, Any]] = {
        "vocab_size": 128112,
        "activation_function": "relu",
        "scale_embedding": True,
        "attention_dropout": 0.1,
        "encoder_layerdrop": 0.05,
        "decoder_layerdrop": 0.05,
    }
    fixed: ClassVar[Mapping[str, tuple[Any, ...]]] = {
        **BartArchitecture.fixed,
        "pad_token_id": (_PADDING,),
    }
    unused = r"(en|de)coder\.embed_positions\.weights"
    has_logits_bias = False
    is_pre_norm = True

    def positions_of(self, stack: str) -> Iterator[Correspondence]:
        return iter(())

    @classmethod
    def from_model(cls, model: ExportedModel) -> Self:
        found, vocabulary = super().from_model(model), model.vocabulary
        if vocabulary.settings.ids("pad_token_id", vocabulary.vocab_size) != [_PADDING]:
            raise NotThisFamilyError(f"its tokenizer's padding is not id {_PADDING}")
        return found

    def export_files(self, model: ExportedModel) -> dict[str, Any]:
        """M2M100's tokenizer class reads no `tokenizer.json`, so it gets its own files back."""
        files = super().export_files(model)
        vocabulary, config = model.vocabulary, files[TOKENIZER_CONFIG]
        if config.get("tokenizer_class", fairseq.M2M100) != fairseq.M2M100:
            return files
        written = TokenizerSettings(
            tuple((n, json.dumps(files[n])) for n in (CONFIG, TOKENIZER_CONFIG))
        )
        if not (own := fairseq.as_m2m100_files(vocabulary.definition, written)):
            config["tokenizer_class"] = "PreTrainedTokenizerFast"
            return files
        added = json.loads(files.pop(byte_level.TOKENIZER_FILE))["added_tokens"]
        config["added_tokens_decoder"] = {str(token.pop("id")): token for token in added}
        return {**files, **own}
