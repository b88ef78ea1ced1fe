"""A model that has weights already, in whatever format it was found."""

import dataclasses

from mtf_model.config.ranking import SavedConfig
from mtf_model.graph.weights import Weights
from mtf_model.vocabulary.vocabularies import Vocabularies


@dataclasses.dataclass(frozen=True)
class TrainedModel:
    """Weights at a step, with as much of their config and vocabulary as was kept beside them.

    Attributes:
        weights: Those of a plain model, with any LoRA adapters merged in.
        unmerged: If it has adapters, those beside their base.
        base: The Hugging Face model that has these weights, less any adapters, if one is known.
    """

    weights: Weights
    step: int
    config: SavedConfig | None
    vocabularies: Vocabularies | None
    unmerged: Weights | None = None
    base: str | None = None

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
