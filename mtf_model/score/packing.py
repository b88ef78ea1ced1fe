"""Packs examples for scoring, into rows whose lengths suit them and batches of a few shapes."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import numpy as np

from mtf_model.data import packing
from mtf_model.loader import batching
from mtf_model.loader.spec import ModelSpec
from mtf_model.tokenizers.tokenizing import Tokens

# In a row this long, attention costs about as much as all else does for T5-Small.
_LENGTH_THAT_DOUBLES_THE_COST = 3072
# Examples are packed this many at a time, and a shape is judged by the first so many.
_WINDOW = 1024
# Rows up to this long are tried even for short examples, since they leave smaller gaps.
_ROOMY_ROW = 128
# Examples that cost more than this many times what they need are divided by length, near one of
# these quantiles.
_TOLERATED, _QUANTILES = 1.2, (0.25, 0.5, 0.75, 0.9, 0.99)
# A batch has at least this many positions in each feature. It grows for as long as there are
# enough batches that the padding in the last one does not matter.
_FEW_POSITIONS, _ENOUGH_BATCHES = 512, 16

RowLengths = Mapping[str, int]


@dataclasses.dataclass(frozen=True)
class PackedGroup:
    """A packed batch. `places` has the indices of each row's examples. Later rows are filler."""

    places: Sequence[Sequence[int]]
    rows: int
    lengths: RowLengths
    examples: Sequence[Tokens]

    def features(self) -> dict[str, np.ndarray]:
        places = [*self.places, *[self.places[0]] * (self.rows - len(self.places))]
        return packing.packed_batch(
            [[self.examples[n] for n in row] for row in places], self.lengths
        )


@dataclasses.dataclass(frozen=True)
class _Bucket:
    """A length bucket. `cost` estimates its work, in units of one token in a short row."""

    places: np.ndarray
    lengths: RowLengths
    cost: float


def packed_groups(
    spec: ModelSpec, examples: Sequence[Tokens], limits: RowLengths, places: Sequence[int]
) -> list[PackedGroup]:
    """Returns the examples at `places`. No row is longer than the longest of `limits`."""
    sizes = np.array([[len(example[side]) for side in limits] for example in examples])
    tier_of = functools.partial(_bucket, sizes, limits, spec.plan.mesh.ways("length"))
    # A file is often sorted, and a window should hold examples of every kind.
    mixed = np.random.default_rng(0).permutation(places)
    found = []
    for bucket in _divided(tier_of(mixed), sizes, tier_of):
        rows = [
            window[row].tolist()
            for window in np.split(bucket.places, range(_WINDOW, len(bucket.places), _WINDOW))
            for row in _packed(sizes[window], bucket.lengths)
        ]
        count = _rows_in_a_batch(spec, len(places), len(rows), bucket.lengths, limits)
        for start in range(0, len(rows), count):
            found.append(PackedGroup(rows[start : start + count], count, bucket.lengths, examples))
    return found


def _divided(
    bucket: _Bucket, sizes: np.ndarray, tier_of: Callable[[np.ndarray], _Bucket]
) -> list[_Bucket]:
    """Divides a bucket by length, for as long as that saves more than another shape costs."""
    own = sizes[bucket.places]
    needed = _cost(own)
    if bucket.cost < max(_TOLERATED * needed, needed + batching.WORTH_A_SHAPE):
        return [bucket]
    halves = [
        [tier_of(bucket.places[is_short]), tier_of(bucket.places[~is_short])]
        for is_short in _cuts(own)
        if 0 < is_short.sum() < len(own)
    ]
    best = min(halves, key=lambda pair: sum(half.cost for half in pair), default=[bucket])
    if sum(half.cost for half in best) + batching.WORTH_A_SHAPE > bucket.cost:
        return [bucket]
    return [part for half in best for part in _divided(half, sizes, tier_of)]


def _cuts(sizes: np.ndarray) -> Iterator[np.ndarray]:
    """Yields ways to pick the shorter examples, each as a flag for every example."""
    relative = (sizes / sizes.mean(axis=0)).max(axis=1)
    yield from (relative <= cut for cut in np.quantile(relative, _QUANTILES))
    # An example that has a row to itself gains only from a row that it just fits.
    longest = sizes.max(axis=1)
    rungs = {_rounded_up(cut) for cut in np.quantile(longest, _QUANTILES)}
    yield from (longest <= rung for rung in sorted(rungs))


def _bucket(sizes: np.ndarray, limits: RowLengths, unit: int, places: np.ndarray) -> _Bucket:
    """Returns the examples with the cheapest lengths for them that are multiples of `unit`."""
    own, sample = sizes[places], sizes[places[:_WINDOW]]
    buckets = []
    for even in dict.fromkeys(tuple(n + -n % unit for n in each) for each in _choices(own, limits)):
        lengths = dict(zip(limits, even, strict=True))
        rows = len(_packed(sample, lengths)) * own.sum() / sample.sum()
        buckets.append(_Bucket(places, lengths, rows * _cost(np.array(even))))
    return min(buckets, key=lambda bucket: bucket.cost)


def _choices(sizes: np.ndarray, limits: RowLengths) -> Iterator[Iterable[int]]:
    """Yields lengths that would hold examples of these sizes, [examples, sides]."""
    longest, means = sizes.max(axis=0).tolist(), sizes.mean(axis=0)
    yield map(batching.rounded_up, longest, limits.values())
    # A few examples keep those round lengths, which the next call is likely to need too.
    if sizes.sum() < batching.WORTH_A_SHAPE:
        return
    length = _rounded_up(max(longest))
    while length <= min(max(limits.values()), max(_ROOMY_ROW, 2 * max(longest))):
        # A side with fewer tokens gets its share of the length, or room for one more example.
        shares = means / means.max() * length
        for wanted in (shares, shares + means):
            yield map(_rounded_up, np.clip(wanted, longest, length))
        length = _rounded_up(length + 1)


def _cost(lengths: np.ndarray) -> float:
    return float(np.sum(lengths * (1 + lengths / _LENGTH_THAT_DOUBLES_THE_COST)))


def _rounded_up(length: float) -> int:
    """Rounds up to 8, 16, ..., 64, and from there by quarters of a doubling: 80, 96, 112, 128."""
    return batching.on_the_ladder(length, 4, 8)


def _packed(sizes: np.ndarray, lengths: RowLengths) -> list[list[int]]:
    """Returns the numbers of the examples in each row. The largest are placed first."""
    order = np.argsort(-(sizes / list(lengths.values())).max(axis=1), kind="stable")
    return [order[row].tolist() for row in packing.first_fit(sizes[order].tolist(), lengths)]


def _rows_in_a_batch(
    spec: ModelSpec, examples: int, needed: int, lengths: RowLengths, limits: RowLengths
) -> int:
    """Returns a number of rows that the replicas divide."""
    replicas = spec.plan.mesh.replicas
    # A side that is longer than its limit gets fewer rows, and so takes no more memory.
    share = min(1, *(limits[side] / length for side, length in lengths.items()))
    most = batching.rows_of_length(spec, batching.most_rows(spec, examples), max(lengths.values()))
    most = max(1, int(most * share) // replicas)
    rows = math.ceil(_FEW_POSITIONS / max(lengths.values()) / replicas)
    while 2 * rows * replicas * _ENOUGH_BATCHES <= needed:
        rows *= 2
    return min(rows, most) * replicas
