"""How long a task's examples are in tokens, for choosing the settings of a new run."""

import dataclasses
from typing import Any

import numpy as np

from mtf_model.data.file_task import FileTask
from mtf_model.vocabulary.tokenizing import Tokenizer

_MOST_SAMPLED = 2**17


@dataclasses.dataclass(frozen=True)
class TokenLengths:
    """One source's uncut lengths, end-of-sequence tokens included.

    Attributes:
        rows: The number of its examples.
        share: The share of the training examples that it gives, which is 1 outside a mixture.
        inputs: The length of each row's inputs, or of a fixed sample's if the rows are very many.
            Plain text has None.
        targets: The same for the targets of the same rows.
    """

    name: str
    rows: int
    share: float
    inputs: np.ndarray | None
    targets: np.ndarray


def token_lengths(provider: Any, split: str, tokenizer: Tokenizer) -> list[TokenLengths] | None:
    """Returns an entry for each source, or None if any is a seqio task or has an objective."""
    if not isinstance(provider, FileTask) or provider.objective or split not in provider.splits:
        return None
    own = Tokenizer(tokenizer.vocabularies)
    encoded = (own.encode(e.inputs, e.targets[0]) for e in provider.examples(split))
    sizes = np.array([[len(ids) for ids in tokens.values()] for tokens in encoded])
    sample = sizes[:: -(-len(sizes) // _MOST_SAMPLED)]
    inputs = sample[:, 0] if "inputs" in provider.sides else None
    return [TokenLengths(provider.name, len(sizes), 1.0, inputs, sample[:, -1])]
