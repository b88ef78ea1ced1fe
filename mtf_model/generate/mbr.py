"""Minimum Bayes risk (MBR) decoding: of some samples, the one that agrees most with the others."""

import collections
import itertools
from collections.abc import Callable, Sequence

import fastchrf
import numpy as np

from mtf_model.errors import UsageError
from mtf_model.io.messages import quoted

# Takes hypotheses and as many references, and returns how well each pair agrees. More is better.
Utility = Callable[[list[str], list[str]], Sequence[float]]


def best_sample(texts: Sequence[str], utility: Utility | None = None) -> int:
    """Returns the place of the first text whose mean utility against all the others is highest.

    The default utility is SacreBLEU's chrF. Each pair of distinct texts is compared only once.
    """
    counts = collections.Counter(texts)
    distinct = list(counts)
    if len(distinct) == 1:
        return 0
    if utility is None:
        matrix = np.array(fastchrf.pairwise_chrf([distinct], [distinct])[0])
    else:
        matrix = _pairwise(distinct, utility)
    others = np.array(list(counts.values())) - np.eye(len(distinct))
    return texts.index(distinct[int(np.argmax((matrix * others).sum(1)))])


def _pairwise(texts: list[str], utility: Utility) -> np.ndarray:
    hypotheses, references = map(list, zip(*itertools.product(texts, texts), strict=True))
    returned = utility(hypotheses, references)
    try:
        scores = np.array(returned, float)
    except (TypeError, ValueError):
        scores = np.zeros(0)
    if scores.shape != (len(texts) ** 2,) or not np.isfinite(scores).all():
        raise UsageError(
            f"mbr_utility was given {len(texts) ** 2} hypotheses and as many references, and "
            f"returned {quoted(returned)}. Have it return a finite number for each pair."
        )
    return scores.reshape(len(texts), len(texts))
