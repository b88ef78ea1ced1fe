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
_MOST_EXAMPLES_A_STEP, _FEWEST_EXAMPLES_A_STEP = 64, 8
_FEWEST_STEPS_AN_EPOCH = 32
_MOST_TOKENS_A_STEP = 8192
_SAMPLED = 1024


class Sizes:
    """The token counts of a task's examples, with each source of a mixture at its share."""

    def __init__(self, sources: Sequence[TokenLengths]) -> None:
        self._shares = [source.share for source in sources]
        self._sources = [
            {"targets": s.targets}
            if s.inputs is None
            else {"inputs": s.inputs, "targets": s.targets}
            for s in sources
        ]
        self._rows = sum(source.rows for source in sources)
        self._sides = [s for s in ("inputs", "targets") if any(s in each for each in self._sources)]

    def lengths(self, ceiling: Lengths, unit: int) -> Lengths:
        """Returns multiples of `unit` that hold all examples but outliers, and that pack well."""
        needed = {side: self._needed(side) for side in self._sides}
        means = {side: self._mean(side) for side in self._sides}
        # A packed row wastes the least when both its sides fill up after the same examples.
        examples = max(needed[side] / means[side] for side in self._sides)
        lengths = ceiling.as_dict()
        for side in self._sides:
            wanted = max(needed[side], min(examples * means[side], _BALANCING_LENGTH))
            lengths[side] = min(lengths[side], math.ceil(round(wanted) / unit) * unit)
        return Lengths(**lengths)

    def share_cut(self, lengths: Lengths) -> float:
        cut = (
            np.any([sizes > getattr(lengths, side) for side, sizes in source.items()], axis=0)
            for source in self._sources
        )
        return float(np.dot(self._shares, [is_cut.mean() for is_cut in cut]))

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
        examples = self._rows / _FEWEST_STEPS_AN_EPOCH
        examples = min(max(examples, _FEWEST_EXAMPLES_A_STEP), _MOST_EXAMPLES_A_STEP)
        wanted = min(examples / examples_a_row, _MOST_TOKENS_A_STEP / row_tokens) / unit
        # These counts can be divided into microbatches in several ways.
        counts = [1, *(factor * 2**power for power in range(6) for factor in (2, 3))]
        return unit * min(counts, key=lambda count: abs(math.log(count / wanted)))

    def _needed(self, side: str) -> int:
        def of_a_source(sizes: np.ndarray) -> int:
            outlier = max(_CHEAP_LENGTH, 2 * np.quantile(sizes, _QUANTILE))
            return int(sizes[sizes <= outlier].max())

        return max(of_a_source(source[side]) for source in self._sources if side in source)

    def _mean(self, side: str) -> float:
        means = [source[side].mean() if side in source else 0 for source in self._sources]
        return max(1.0, float(np.dot(self._shares, means)))
