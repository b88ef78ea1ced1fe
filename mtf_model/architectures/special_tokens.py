"""A model's start and end tokens, between its tokenizer's files and its `Layers`."""

import dataclasses
from typing import Any, Self

from mtf_model.layers.options import Layers
from mtf_model.vocabulary.byte_level import TOKENIZER_FILE, ByteLevelVocabulary
from mtf_model.vocabulary.tokenizer_settings import CONFIG, GENERATION, TOKENIZER_CONFIG
from mtf_model.vocabulary.vocabularies import EOS_ID


@dataclasses.dataclass(frozen=True)
class Boundaries:
    """The `Layers` that say how a text starts and ends. The ids are ours."""

    start_token: int = EOS_ID
    attend_to_start: bool = True
    end_tokens: tuple[int, ...] = ()

    @classmethod
    def of_vocabulary(cls, vocabulary: ByteLevelVocabulary) -> Self:
        """Reads the `bos_token_id` and `eos_token_id` that came with a tokenizer."""
        starts, ends = (
            vocabulary.our_ids[vocabulary.settings.ids(field, len(vocabulary.our_ids))].tolist()
            for field in ("bos_token_id", "eos_token_id")
        )
        others = tuple(token for token in dict.fromkeys(ends) if token != EOS_ID)
        return cls(starts[0] if starts else EOS_ID, True, others)

    @classmethod
    def of_options(cls, options: Layers) -> Self:
        # Id 0 has no row in an export. With 1 in its place, the model is seen to differ.
        return cls(options.start_token or EOS_ID, options.attend_to_start, options.end_tokens)

    def bindings(self) -> dict[str, Any]:
        """Returns the bindings that differ from the presets'."""
        values = dataclasses.asdict(self).items()
        return {f"Layers.{name}": v for name, v in values if v != getattr(Boundaries, name)}

    def export_files(
        self, vocabulary: ByteLevelVocabulary, config: dict[str, Any], positions: int, length: int
    ) -> dict[str, Any]:
        """Returns the tokenizer's files and the configs, with the model's own special ids.

        Args:
            vocabulary: The model's, with the files that came with it.
            config: config.json, without special ids.
            positions: The longest sequence that the model is meant for.
            length: The longest prompt and continuation that it has been run with.
        """
        settings = vocabulary.settings
        start, end, *others = (
            int(vocabulary.original_ids[token - 1])
            for token in (self.start_token, EOS_ID, *self.end_tokens)
        )
        ids: dict[str, Any] = {"eos_token_id": [end, *others] if others else end}
        if self.attend_to_start:
            ids["bos_token_id"] = start
        given = settings.fields_of(CONFIG)
        given.pop("model_type", None)
        generation = {"pad_token_id": end} | {k: v for k, v in given.items() if v is not None}
        generation |= settings.fields_of(GENERATION)
        if "max_new_tokens" not in generation:
            generation.setdefault("max_length", min(positions, length))
        tokenizer_config = {"model_max_length": positions, **settings.fields_of(TOKENIZER_CONFIG)}
        if not (vocabulary.has_the_usual_end or settings.eos_token):
            tokenizer_config["eos_token"] = vocabulary.token(EOS_ID)
        return {
            **dict(settings.files),
            TOKENIZER_FILE: vocabulary.definition,
            TOKENIZER_CONFIG: tokenizer_config,
            GENERATION: generation | ids,
            # transformers has defaults for these ids, which may be no tokens of this model's.
            CONFIG: {**config, "bos_token_id": None, **given, **ids},
        }
