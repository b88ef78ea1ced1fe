"""A model that has weights already, in whatever format it was found."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Self

from mtf_model.architectures.protocol import as_bindings
from mtf_model.checkpoint.history import History
from mtf_model.config import selectors
from mtf_model.config.bindings import Bindings
from mtf_model.config.precedence import Configuration, Request, SavedConfig, configure
from mtf_model.models.weights import Weights
from mtf_model.tokenizers.vocabularies import Vocabularies

# Matches the variables that have a row for each token.
_TOKEN_TABLES = "/(embedding|logits/kernel)$"


@dataclasses.dataclass(frozen=True)
class TrainedModel:
    """Weights at a step, with as much of their config and vocabulary as was kept beside them.

    Attributes:
        weights: The model's weights, with any LoRA adapters merged in.
        unmerged: If the model has adapters, the adapters and the base weights, not merged.
        base: The Hugging Face model that has these weights, less any adapters, if one is known.
        history: What runs of this program have trained the weights on.
    """

    weights: Weights
    step: int
    config: SavedConfig | None
    vocabularies: Vocabularies | None
    unmerged: Weights | None = None
    base: str | None = None
    history: History = dataclasses.field(default_factory=History)

    @property
    def model_type(self) -> str:
        """The type that the variables' names suggest. Every single-stack model looks like "lm"."""
        names = self.weights.shapes
        has_one_stack = any(name.startswith("transformer/") for name in names)
        return "lm" if has_one_stack else "bitransformer"

    @property
    def embedding_rows(self) -> int | None:
        tables = [s for name, s in self.weights.shapes.items() if name.endswith("/embedding")]
        return tables[0][-2] if tables and len(tables[0]) >= 2 else None

    def configuration(self) -> Configuration:
        """Returns the settings and bindings of the model's own config, with no overrides."""
        nothing, saved = Bindings(), self.config and self.config.for_the_model_alone()
        return configure(Request({}, nothing, nothing, nothing), saved)

    def with_bindings(self, values: Mapping[str, Any]) -> Self:
        """Returns the model with further gin bindings at the end of its config."""
        config = self.config or SavedConfig("", self.weights.origin, pretrained=True)
        text = f"{config.text}\n{as_bindings(values)}"
        return dataclasses.replace(self, config=dataclasses.replace(config, text=text))

    def without_lengths(self) -> Self:
        """Returns the model with no `sequence_length` in its config."""
        return self.with_bindings({f"{selectors.RUN}.sequence_length": None})

    def with_untrained_tokens(self) -> Self:
        """Makes LoRA train the token tables in full, so that the added tokens are learned."""
        patterns = filter(None, (self.configuration().settings.lora_also_train, _TOKEN_TABLES))
        return self.with_bindings({"MtfModel.lora_also_train": "|".join(dict.fromkeys(patterns))})
