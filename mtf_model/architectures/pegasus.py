"""Pegasus: a pre-norm BART with sinusoidal positions, and no norm on its embeddings."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar

import numpy as np

from mtf_model.architectures.bart import BartArchitecture
from mtf_model.architectures.protocol import Correspondence, Tensors, register
from mtf_model.tokenizers import pegasus

_POSITIONS = ("encoder.embed_positions.weight", "decoder.embed_positions.weight")
# A table that was saved in bfloat16 is off by up to half of this.
_ROUNDING = 2**-8


@register
class PegasusArchitecture(BartArchitecture):
    name = "Pegasus"
    model_types = ("pegasus",)
    vocabulary_files = (pegasus.MODEL_FILE, *BartArchitecture.vocabulary_files)
    class_name = "PegasusForConditionalGeneration"
    preset = "pegasus.large.gin"
    special_ids: ClassVar[Mapping[str, int]] = {
        "pad_token_id": 0,
        "eos_token_id": 1,
        "decoder_start_token_id": 0,
    }
    is_pre_norm = True

    def positions_of(self, stack: str) -> Iterator[Correspondence]:
        return iter(())

    def _sinusoids(self) -> np.ndarray:
        """Returns the table that transformers saves with the weights, and never trains."""
        exponents = np.arange(0, self.d_model, 2) / self.d_model
        angles = np.arange(self.max_position_embeddings)[:, None] / 10000.0**exponents
        return np.hstack([np.sin(angles), np.cos(angles)])[:, : self.d_model].astype(np.float32)

    def normalize_tensors(self, tensors: Tensors) -> Tensors:
        """Drops the tables of positions if they are the usual ones. Any others are then refused."""
        kept, usual = dict(super().normalize_tensors(tensors)), self._sinusoids()
        for name in filter(kept.__contains__, _POSITIONS):
            table = np.asarray(kept[name][:], np.float32)
            if table.shape == usual.shape and np.allclose(table, usual, 0, _ROUNDING):
                del kept[name]
        return kept

    def to_tensors(
        self, read: Callable[[str], np.ndarray], vocabulary: Any
    ) -> dict[str, np.ndarray]:
        tables = {self.exported_name(name): self._sinusoids() for name in _POSITIONS}
        return {**super().to_tensors(read, vocabulary), **tables}
