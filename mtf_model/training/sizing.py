"""The arithmetic that fits sequence lengths and a batch to the lengths of a file's examples."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from mtf_model.data.packing import first_fit
from mtf_model.data.token_lengths import TokenLengths
from mtf_model.plan.batch import Lengths

# Attention costs little in a row this short, so no example is cut to save less than that.
_CHEAP_LENGTH = 128
# A side may grow to this to balance the other. Beyond it, attention costs more than padding does.
_BALANCING_LENGTH = 256
# A length has room for twice this quantile of the examples. Longer ones are outliers.
_QUANTILE = 0.99
_MOST_EXAMPLES_A_STEP = 64
# A small file gets fewer examples a step, so as to have enough steps. Each pair is a number of
# steps an epoch, and the fewest examples a step that are accepted for its sake.
_STEPS_AND_FEWEST_EXAMPLES = ((32, 8), (16, 4))
_MOST_TOKENS_A_STEP = 8192
_SAMPLED = 1024


class Sizes:
    """The token counts of a task's examples, with each source of a mixture at its share.

    With `cuts_outliers`, the lengths need not hold the rare examples that are far longer than the
    others.
    """

    def __init__(self, sources: Sequence[TokenLengths], cuts_outliers: bool = True) -> None:
        self._cuts_outliers = cuts_outliers
        self._shares = [source.share for source in sources]
        self._sources = [
            {"targets": s.targets}
            if s.inputs is None
            else {"inputs": s.inputs, "targets": s.targets}
            for s in sources
        ]
        self._rows = sum(source.rows for source in sources)
        self._sides = [s for s in ("inputs", "targets") if any(s in each for each in self._sources)]

    @property
    def has_inputs(self) -> bool:
        return "inputs" in self._sides

    def lengths(self, most: int, unit: int) -> Lengths:
        """Returns multiples of `unit`, up to `most`, that hold the examples and pack well."""
        needed = {side: self._needed(side) for side in self._sides}
        means = {side: self._mean(side) for side in self._sides}
        # A packed row wastes the least when both its sides fill up after the same examples.
        examples = max(needed[side] / means[side] for side in self._sides)
        lengths = {}
        for side in self._sides:
            wanted = max(needed[side], min(examples * means[side], _BALANCING_LENGTH))
            lengths[side] = min(most, math.ceil(round(wanted) / unit) * unit)
        # Microbatches are counted by the longer length, so a side that is unused must not be it.
        return Lengths(lengths.get("inputs", lengths["targets"]), lengths["targets"])

    def share_cut(self, lengths: Lengths) -> float:
        shares = []
        for source in self._sources:
            whole = (source.get("inputs", 0), source["targets"])
            inputs, targets = lengths.kept(*whole)
            shares.append(np.mean((inputs < whole[0]) | (targets < whole[1])))
        return float(np.dot(self._shares, shares))

    def examples_a_row(self, lengths: Lengths, row: Mapping[str, int]) -> float:
        """Packs a sample into rows whose features have the lengths `row`, and returns the mean."""
        generator = np.random.default_rng(0)
        sizes = []
        for number in generator.choice(len(self._sources), _SAMPLED, p=self._shares):
            source = self._sources[number]
            place = generator.integers(len(source["targets"]))
            cut = {side: min(n[place], getattr(lengths, side)) for side, n in source.items()}
            # A language model reads its inputs and its targets as one sequence.
            found = [sum(cut.values())] if len(row) == 1 else [cut.get(side, 0) for side in row]
            sizes.append(list(map(min, found, row.values())))
        return _SAMPLED / len(first_fit(sizes, row))

    def rows(self, examples_a_row: float, row_tokens: int, unit: int) -> int:
        """Returns a batch size, in multiples of `unit`, that gives a small file enough steps."""
        examples: float = _MOST_EXAMPLES_A_STEP
        for steps, fewest in _STEPS_AND_FEWEST_EXAMPLES:
            examples = min(examples, max(self._rows / steps, fewest))
        return min(_rounded(examples / examples_a_row, unit), rows_for_tokens(row_tokens, unit))

    def _needed(self, side: str) -> int:
        def of_a_source(sizes: np.ndarray) -> int:
            outlier = max(_CHEAP_LENGTH, 2 * np.quantile(sizes, _QUANTILE))
            return int(sizes[sizes <= outlier].max() if self._cuts_outliers else sizes.max())

        return max(of_a_source(source[side]) for source in self._sources if side in source)

    def _mean(self, side: str) -> float:
        means = [source[side].mean() if side in source else 0 for source in self._sources]
        return max(1.0, float(np.dot(self._shares, means)))


def rows_for_tokens(row_tokens: int, unit: int) -> int:
    """Returns the batch size, in multiples of `unit`, for as many tokens as a step should have."""
    return _rounded(_MOST_TOKENS_A_STEP / row_tokens, unit)


def _rounded(rows: float, unit: int) -> int:
    """Returns a near multiple of `unit` that can be divided into microbatches in several ways."""
    counts = [1, *(factor * 2**power for power in range(6) for factor in (2, 3))]
    return unit * min(counts, key=lambda count: abs(math.log(count * unit / rows)))
