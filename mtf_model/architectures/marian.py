"""Marian, as in OPUS-MT: a BART with sinusoidal positions, and no norm on its embeddings."""

from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

from mtf_model.architectures.bart import WORDS, BartArchitecture
from mtf_model.architectures.protocol import Correspondence, ExportedModel, Tensors, register
from mtf_model.errors import UsageError
from mtf_model.tokenizers import byte_level, marian, tokenizer_settings
from mtf_model.tokenizers.tokenizer_settings import TOKENIZER_CONFIG, TokenizerSettings
from mtf_model.tokenizers.vocabularies import Vocabularies


@register
class MarianArchitecture(BartArchitecture):
    name = "Marian"
    model_types = ("marian",)
    vocabulary_files = (*marian.FILES, *byte_level.FILES, *tokenizer_settings.PATTERNS)
    class_name = "MarianMTModel"
    preset = "marian.base.gin"
    special_ids: ClassVar[Mapping[str, int]] = {
        "pad_token_id": 58100,
        "eos_token_id": 0,
        "decoder_start_token_id": 58100,
    }
    fixed: ClassVar[Mapping[str, tuple[Any, ...]]] = {
        **BartArchitecture.fixed,
        "share_encoder_decoder_embeddings": (True,),
    }
    # transformers computes these tables afresh too, unless a file has them.
    unused = r"(en|de)coder\.embed_positions\.weight"

    def positions_of(self, stack: str) -> Iterator[Correspondence]:
        return iter(())

    def read_vocabulary(self, folder: str, tensors: Tensors, source: str) -> Any:
        if not marian.is_in(folder):
            return super().read_vocabulary(folder, tensors, source)
        implied = {"is_encoder_decoder": True, **self.special_ids}
        settings = TokenizerSettings.in_folder(folder, implied)
        return Vocabularies(*marian.read_sides(folder, tensors[WORDS].get_shape()[0], settings))

    def export_files(self, model: ExportedModel) -> dict[str, Any]:
        files = super().export_files(model)
        inputs, targets = model.input_vocabulary or model.vocabulary, model.vocabulary
        own = marian.as_files(inputs, targets)
        if not own and inputs.definition != targets.definition:
            raise UsageError(
                "Marian's two tokenizers cannot be written with added tokens. Export the model as "
                "format='saved_model_ids'."
            )
        if own:
            del files[byte_level.TOKENIZER_FILE]
            files[TOKENIZER_CONFIG]["tokenizer_class"] = "MarianTokenizer"
        return {**files, **(own or {})}
