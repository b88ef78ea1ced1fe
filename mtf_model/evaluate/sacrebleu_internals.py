"""The private parts of SacreBLEU that give each example's sufficient statistics."""

from collections.abc import Sequence
from typing import Any

import numpy as np


def statistics_of(metric: Any, predictions: Sequence[str], references: Any) -> np.ndarray:
    """Returns [examples, counts]. A corpus's score is a function of their sum."""
    return np.array(metric._extract_corpus_statistics(predictions, references), np.float64)


def score_of(metric: Any, sums: np.ndarray) -> float:
    return float(metric._compute_score_from_stats(sums.tolist()).score)
