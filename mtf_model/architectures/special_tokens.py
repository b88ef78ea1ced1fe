"""Converts a model's special tokens between its Hugging Face files and its `Layers`."""

import dataclasses
from collections.abc import Iterable
from typing import Any, Self

from mtf_model.architectures.protocol import ExportedModel, NotThisFamilyError
from mtf_model.errors import UsageError
from mtf_model.io import path_guards
from mtf_model.layers.options import Layers
from mtf_model.tokenizers import byte_level, tokenizer_json, vocabularies
from mtf_model.tokenizers.byte_level import TOKENIZER_FILE, ByteLevelVocabulary
from mtf_model.tokenizers.chat_encoding import omits_start_token
from mtf_model.tokenizers.tokenizer_settings import (
    CONFIG,
    GENERATION,
    TOKENIZER_CONFIG,
    TokenizerSettings,
)
from mtf_model.tokenizers.vocabularies import EOS_ID


@dataclasses.dataclass(frozen=True)
class SpecialTokens:
    """The `Layers` options that say how a text starts and ends, with ids in our numbering."""

    start_token: int = EOS_ID
    attend_to_start: bool = True
    end_tokens: tuple[int, ...] = ()
    forced_first_token: int | None = None
    suppressed_tokens: tuple[int, ...] = ()

    @classmethod
    def of_vocabulary(cls, vocabulary: ByteLevelVocabulary) -> Self:
        """Reads the special ids in the configs that came with a tokenizer."""
        settings, size = vocabulary.settings, len(vocabulary.our_ids)

        def ours(ids: Iterable[int]) -> tuple[int, ...]:
            return tuple(int(vocabulary.our_ids[n]) for n in dict.fromkeys(ids) if n < size)

        has_encoder = settings.has_encoder
        starts, ends, forced = (
            ours(settings.ids(f"{name}_token_id", size))
            for name in ("decoder_start" if has_encoder else "bos", "eos", "forced_bos")
        )
        return cls(
            start_token=starts[0] if starts else EOS_ID,
            end_tokens=tuple(token for token in ends if token != EOS_ID),
            forced_first_token=forced[0] if forced and has_encoder else None,
            suppressed_tokens=tuple(n for n in ours(settings.suppressed_ids) if n != EOS_ID),
        )

    @classmethod
    def of_rotary_decoder(cls, vocabulary: ByteLevelVocabulary) -> Self:
        """Such a model has a start token if its tokenizer puts one before each text.

        It reads that token unasked, unless its chat template writes none. Then only plain texts
        get the token, when they are tokenized.
        """
        (starts, _), named = vocabulary.tokens_around_a_text(), cls.of_vocabulary(vocabulary)
        start = starts[0] if starts else named.start_token
        is_always_read = bool(starts) and not omits_start_token(vocabulary)
        return dataclasses.replace(named, start_token=start, attend_to_start=is_always_read)

    @classmethod
    def of_model(cls, model: ExportedModel) -> Self:
        if not isinstance(model.vocabulary, ByteLevelVocabulary):
            raise NotThisFamilyError(f"its vocabulary is not a {TOKENIZER_FILE}")
        options: Layers = model.network.options[-1]
        found = cls(
            **{field.name: getattr(options, field.name) for field in dataclasses.fields(cls)}
        )
        # Id 0 has no row in an export. With 1 in its place, the model is seen to differ.
        return dataclasses.replace(found, start_token=found.start_token or EOS_ID)

    def bindings(self, scope: str = "") -> dict[str, Any]:
        """Returns the bindings that differ from the presets'."""
        values = dataclasses.asdict(self).items()
        return {f"{scope}Layers.{n}": v for n, v in values if v != getattr(SpecialTokens, n)}

    def export_files(
        self, model: ExportedModel, config: dict[str, Any], positions: int
    ) -> dict[str, Any]:
        """Returns the tokenizer's files and the configs, with the model's own special ids.

        Args:
            model: The model, whose vocabulary has the files that came with it.
            config: config.json, without special ids.
            positions: The longest sequence that the model is meant for.
        """
        vocabulary, has_encoder = model.vocabulary, model.network.model_type == "bitransformer"
        settings = vocabulary.settings
        start, end, *others = _theirs(vocabulary, (self.start_token, EOS_ID, *self.end_tokens))
        ids: dict[str, Any] = {"eos_token_id": [end, *others] if others else end}
        if self.attend_to_start:
            ids["decoder_start_token_id" if has_encoder else "bos_token_id"] = start
        given = {k: v for k, v in settings.fields_of(CONFIG).items() if k.endswith("_token_id")}
        generation = {"pad_token_id": end} | given | settings.fields_of(GENERATION) | ids
        for fields in (given, generation):
            fields.pop("forced_bos_token_id", None)
        if self.forced_first_token:
            generation["forced_bos_token_id"] = _theirs(vocabulary, [self.forced_first_token])[0]
        if (suppressed := _theirs(vocabulary, self.suppressed_tokens)) != settings.suppressed_ids:
            generation["suppress_tokens"] = suppressed

        tokenizer_config = {"model_max_length": positions, **settings.fields_of(TOKENIZER_CONFIG)}
        if not (vocabulary.has_the_usual_end or settings.eos_token):
            tokenizer_config["eos_token"] = vocabulary.token(EOS_ID)
        # transformers has defaults for these ids, which may be no tokens of this model's.
        unset = {"bos_token_id": None}
        if has_encoder:
            unset |= {"pad_token_id": generation["pad_token_id"], "forced_eos_token_id": None}
        return {
            **dict(settings.files),
            TOKENIZER_FILE: vocabulary.definition,
            TOKENIZER_CONFIG: tokenizer_config,
            GENERATION: generation,
            CONFIG: {**config, **unset, **given, **ids},
        }

    def export_rotary_decoder(
        self, model: ExportedModel, config: dict[str, Any], positions: int
    ) -> dict[str, Any]:
        """Returns `export_files`, with a tokenizer that `of_rotary_decoder` would read as these."""
        files = self.export_files(model, config, positions)
        starts = [self.start_token] if self.attend_to_start else []
        if not starts and omits_start_token(model.vocabulary):
            starts, _ = model.vocabulary.tokens_around_a_text()
        match_tokenizer(files, model.vocabulary, (starts, []))
        return files


def match_tokenizer(
    files: dict[str, Any], vocabulary: ByteLevelVocabulary, around: tuple[list[int], list[int]]
) -> None:
    """Has an export's tokenizer put the same ids `around` an input as the model reads here."""
    config, origin = files[TOKENIZER_CONFIG], vocabulary.settings.fields_of(CONFIG)
    adds_them = around == vocabulary.tokens_around_a_text()
    if adds_them and origin.get("model_type") == files[CONFIG]["model_type"]:
        if vocabulary.settings.tokenizer_class:
            config["tokenizer_class"] = vocabulary.settings.tokenizer_class
        return
    # A family's own class would rebuild the tokenizer in its own way.
    config["tokenizer_class"] = "PreTrainedTokenizerFast"
    config["model_input_names"] = ["input_ids", "attention_mask"]
    config.setdefault("eos_token", vocabulary.token(EOS_ID))
    config.setdefault("pad_token", config["eos_token"])
    if not adds_them:
        before, after = (_theirs(vocabulary, ids) for ids in around)
        definition = tokenizer_json.with_tokens_around_texts(vocabulary.definition, before, after)
        files[TOKENIZER_FILE] = definition
        for name in ("add_bos_token", "add_eos_token"):
            config.pop(name, None)


def read_tokenizer(folder: str, rows: int, source: str, **implied: Any) -> ByteLevelVocabulary:
    """Opens a folder's tokenizer. `implied` has the defaults of its config.json's ids."""
    settings = TokenizerSettings.in_folder(folder, implied)
    if own := vocabularies.read_by_class(folder, rows, settings):
        return own
    if not byte_level.is_in(folder):
        raise UsageError(
            f"{source} has no {TOKENIZER_FILE}, which says how its word table is ordered. Load the "
            "model's tokenizer in transformers, and call its save_pretrained with this folder."
        )
    path = path_guards.to_read(folder, TOKENIZER_FILE)
    vocabulary = byte_level.read_byte_level(path, rows, settings)
    if len(starts := vocabulary.tokens_around_a_text()[0]) > 1:
        raise UsageError(
            f"The post_processor of {path} starts each text with {len(starts)} tokens, and only "
            "one is implemented. Remove the others, and write them in your texts."
        )
    return vocabulary


def _theirs(vocabulary: ByteLevelVocabulary, ids: Iterable[int]) -> list[int]:
    return [int(vocabulary.original_ids[n - 1]) for n in ids]
