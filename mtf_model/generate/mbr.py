"""Minimum Bayes risk (MBR) decoding: of some samples, the one that agrees most with the others."""

import collections
import itertools
from collections.abc import Callable, Sequence

import numpy as np

from mtf_model.errors import UsageError
from mtf_model.io.messages import quoted

# Takes hypotheses and as many references, and returns how well each pair agrees. More is better.
Utility = Callable[[list[str], list[str]], Sequence[float]]

# chrF compares runs of up to six characters, and weighs recall twice as much as precision.
_ORDERS, _BETA = 6, 2
_COLUMNS_AT_ONCE = 2**13


def best_sample(texts: Sequence[str], utility: Utility | None = None) -> int:
    """Returns the place of the first text whose mean utility against all the others is highest.

    The default utility is SacreBLEU's chrF. Each pair of distinct texts is compared only once.
    """
    counts = collections.Counter(texts)
    distinct = list(counts)
    if len(distinct) == 1:
        return 0
    matrix = _pairwise_chrf(distinct) if utility is None else _pairwise(distinct, utility)
    others = np.array(list(counts.values())) - np.eye(len(distinct))
    return texts.index(distinct[int(np.argmax((matrix * others).sum(1)))])


def _pairwise_chrf(texts: list[str]) -> np.ndarray:
    """Returns chrF as [hypothesis, reference]. Each text's n-grams are counted only once."""
    texts = ["".join(text.split()) for text in texts]
    lengths = np.array(list(map(len, texts)))
    characters = np.frombuffer("".join(texts).encode("utf-32-le", "surrogatepass"), np.uint32)
    owners, starts = np.repeat(np.arange(len(texts)), lengths), np.arange(len(characters))
    ends, ngrams = np.cumsum(lengths)[owners], np.zeros(len(characters), np.int64)
    precisions = np.zeros((len(texts), len(texts)))
    for order in range(_ORDERS):
        # An n-gram's number comes from that of the shorter one, and from its last character.
        fits = starts + order < ends[starts]
        starts = starts[fits]
        _, ngrams = np.unique(ngrams[fits] << 32 | characters[starts + order], return_inverse=True)
        matches = _matches(owners[starts], ngrams, len(texts))
        precisions += matches / np.maximum(lengths - order, 1)[:, None]
    # Only the orders that both texts have are averaged. A recall is the converse precision.
    precision = precisions / np.minimum.outer(lengths, lengths).clip(1, _ORDERS)
    denominator = _BETA**2 * precision + precision.T
    return 100 * (1 + _BETA**2) * precision * precision.T / np.where(denominator, denominator, 1)


def _matches(owners: np.ndarray, ngrams: np.ndarray, texts: int) -> np.ndarray:
    """Returns how many n-grams each pair of texts has in common, given each n-gram's text."""
    keys = np.sort(ngrams * texts + owners)
    # A text's second "e" can match only another's second "e", so each repeat gets its own column.
    repeats = np.arange(len(keys)) - np.searchsorted(keys, keys)
    ngrams, owners = np.divmod(keys, texts)
    columns = np.searchsorted(ngrams, ngrams) + repeats
    is_shared = np.bincount(columns) > 1
    blocks, places = np.divmod(np.cumsum(is_shared)[columns] - 1, _COLUMNS_AT_ONCE)
    blocks[~is_shared[columns]] = -1
    matches = np.zeros((texts, texts))
    for block in range(blocks.max(initial=-1) + 1):
        is_here = blocks == block
        has = np.zeros((texts, places[is_here].max() + 1), np.float32)
        has[owners[is_here], places[is_here]] = 1
        matches += has @ has.T
    np.fill_diagonal(matches, np.bincount(owners, minlength=texts))
    return matches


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
