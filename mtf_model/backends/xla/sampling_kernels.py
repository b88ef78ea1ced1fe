"""The device programs of the engine's `Sampler`, which work on logits that stay on the devices.

Each is a small program of its own, so that a step runs only those that its requests need, and a new
mixture of requests compiles nothing.
"""

import functools
import itertools
import math
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mtf_model.backends.xla import cache
from mtf_model.backends.xla.kernels import calls
from mtf_model.backends.xla.kernels.library import library
from mtf_model.backends.xla.lowering.jax_arrays import JaxArrays
from mtf_model.backends.xla.lowering.top_k import largest
from mtf_model.backends.xla.placement import Placement
from mtf_model.models.decoding import sampling

# How `SamplingKernels.edited` treats a token. One that is marked 0 is left alone.
SEEN, BARRED = 1, 2
_FEWEST_CANDIDATES = 64
# On a CPU, finding this many of the largest logits is far quicker than a softmax of them all.
_SHORT_LISTS = (12, 24)
_SMALL_TABLES = (1, 8, 64)
_NUMPY_ARRAYS = types.SimpleNamespace(**vars(np), bitcast=np.ndarray.view)

# A vector over the vocabulary for some rows, by their slot and their beam.
Rows = Mapping[tuple[int, ...], np.ndarray]


class SamplingKernels:
    """`logits` is float32 [batch, beam, vocab], and other arrays are [batch, beam].

    The results stay on the devices, and no method waits for an accelerator.
    """

    def __init__(self, placement: Placement) -> None:
        self._everywhere, self._on_one_cpu = placement.everywhere, placement.is_one_cpu

    def likeliest(self, logits: Any, count: int) -> tuple[Any, Any]:
        """Returns the largest logits and their ids, [batch, beam, count], largest first."""
        settings = (min(count, logits.shape[-1]), self._target("top_k", logits))
        return self._run(_likeliest, settings, logits)

    def normalizers(self, logits: Any) -> Any:
        """Returns what to subtract from logits to make them log-probabilities."""
        return self._run(_normalizers, (self._target("log_sum_exp", logits),), logits)

    def picked(self, logits: Any, ids: Any) -> Any:
        """Returns the logits of `ids`, [batch, beam, count]."""
        return self._run(_picked, (), logits, ids)

    def edited(self, logits: Any, shifts: Any, marks: Rows, penalties: np.ndarray) -> Any:
        """Subtracts `shifts`, and then applies some rows' int8 `marks`."""
        table = self._table(marks, logits.shape)
        return _jitted(_edited, (), logits.sharding)(logits, shifts, penalties, *table)

    def biased(self, logits: Any, biases: Rows) -> Any:
        """Adds some rows' float32 `biases`."""
        return _jitted(_biased, (), logits.sharding)(logits, *self._table(biases, logits.shape))

    def _table(self, rows: Rows, shape: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
        """Returns the rows as a table that is quick to upload, and each one's place there or -1."""
        size = next(size for size in self._table_sizes(shape) if size >= len(rows))
        table = np.zeros((size, shape[-1]), next(iter(rows.values())).dtype)
        places = np.full(shape[:-1], -1, np.int32)
        for place, (index, values) in enumerate(rows.items()):
            table[place], places[index] = values, place
        return table, places

    def _table_sizes(self, shape: Sequence[int]) -> list[int]:
        """Each size is compiled apart, and a CPU has nothing to upload."""
        every = math.prod(shape[:-1])
        return [*(n for n in _SMALL_TABLES if n < every and not self._on_one_cpu), every]

    def overlaid(self, ids: Any, others: Any, places: np.ndarray) -> Any:
        """Returns `ids`, with an element of the flattened `others` wherever a place is not -1."""
        return self._run(_overlaid, (), ids, others, places)

    def sampled(
        self,
        logits: Any,
        draws: np.ndarray,
        temperatures: np.ndarray,
        top_k: np.ndarray,
        top_p: np.ndarray,
        min_p: np.ndarray,
        is_used: np.ndarray,
    ) -> Any:
        """Returns ids, [batch, beam, 1], for the draws that are used. A `top_k` of 0 keeps all."""
        options, longest = (draws, temperatures, top_k, top_p, min_p), _SHORT_LISTS[-1]
        # top_p is a share of what top_k has left, so with no top_k it needs every token.
        is_narrow = np.where(top_k > 0, top_k < longest, (min_p > 0) & (top_p == 1))
        if not (self._on_one_cpu and logits.shape[-1] > longest and is_narrow[is_used].all()):
            return self._sampled_among_all(logits, *options)
        most = np.where(top_k > 0, top_k, longest - 1)[is_used].max()
        count = next(count for count in _SHORT_LISTS if count > most)
        values, ids = self._run(_likeliest, (count, self._target("top_k", logits)), logits)
        ids, is_whole = _sampled_among_likeliest(np.asarray(values), np.asarray(ids), *options)
        if len(rest := np.argwhere(is_used & ~is_whole)) > is_used.sum() // 4:
            return self._sampled_among_all(logits, *options)
        for slot, row in rest:
            one = (np.asarray(each)[slot, row][None, None] for each in (logits, *options))
            ids[slot, row] = self._sampled_among_all(*one).item()
        return ids[..., None]

    def _sampled_among_all(
        self,
        logits: Any,
        draws: np.ndarray,
        temperatures: np.ndarray,
        top_k: np.ndarray,
        top_p: np.ndarray,
        min_p: np.ndarray,
    ) -> Any:
        size = logits.shape[-1]
        top_k = np.where(top_k < size, top_k, 0)
        candidates = _FEWEST_CANDIDATES if top_k.any() else 0
        while candidates < top_k.max():
            candidates *= 16
        # A filter that no row uses is left out of the program.
        filters = (top_p if (top_p < 1).any() else None, min_p if min_p.any() else None)
        arrays = (logits, draws, temperatures, top_k, *filters)
        return self._run(_sampled, (min(candidates, size),), *arrays)

    def warm_up(self, logits: Any, count: int, alternatives: int, samples: bool) -> None:
        """Compiles what usual requests run on such logits. A step picks `count` tokens a row."""
        ones = np.ones(logits.shape[:-1], np.float32)
        normalizers, marks = self.normalizers(logits), np.zeros(logits.shape[-1], np.int8)
        for size in self._table_sizes(logits.shape):
            rows = dict.fromkeys(itertools.islice(np.ndindex(ones.shape), size), marks)
            self.edited(logits, ones if samples else normalizers, rows, ones)
        self.picked(logits, self.likeliest(logits, count)[1])
        self.likeliest(logits, alternatives)
        for top_k, top_p in itertools.product((0, 2) * samples, (1.0, 0.5)):
            filters = (ones.astype(np.int32) * top_k, ones * top_p, ones * 0)
            self.sampled(logits, ones / 2, ones, *filters, ones > 0)

    def _target(self, kernel: str, logits: Any) -> str | None:
        """Returns XLA's name for one of our CPU kernels, where that is worth using."""
        is_worth_it = self._on_one_cpu and logits.shape[-1] >= calls.SHORTEST_ROW
        return library().targets[kernel] if is_worth_it else None

    def _run(self, function: Callable[..., Any], settings: tuple[Any, ...], *arrays: Any) -> Any:
        return _jitted(function, settings, self._everywhere)(*arrays)


@functools.cache
def _jitted(function: Callable[..., Any], settings: tuple[Any, ...], sharding: Any) -> Any:
    return cache.jit(functools.partial(function, *settings), out_shardings=sharding)


def _likeliest(count: int, target: str | None, logits: Any) -> Any:
    return calls.top_k(target, logits, count) if target else tuple(largest(logits, count))


def _normalizers(target: str | None, logits: Any) -> Any:
    if target:
        return calls.reduced(target, logits)
    most = jnp.max(logits, -1)
    return most + jnp.log(jnp.sum(jnp.exp(logits - most[..., None]), -1))


def _picked(logits: Any, ids: Any) -> Any:
    return jnp.take_along_axis(logits, ids, -1, mode="clip")


def _rows_of(table: Any, places: Any) -> Any:
    return jnp.where(places[..., None] < 0, 0, table.at[places].get(mode="clip"))


def _edited(logits: Any, shifts: Any, penalties: Any, *table: Any) -> Any:
    logits, marks = logits - shifts[..., None], _rows_of(*table)
    penalized = sampling.penalized(JaxArrays, logits, penalties[..., None])
    return jnp.where(marks == BARRED, -jnp.inf, jnp.where(marks == SEEN, penalized, logits))


def _biased(logits: Any, *table: Any) -> Any:
    return logits + _rows_of(*table)


def _overlaid(ids: Any, others: Any, places: Any) -> Any:
    return jnp.where(places < 0, ids, others.ravel().at[places].get(mode="clip"))


def _sampled(
    candidates: int,
    logits: Any,
    draws: Any,
    temperatures: Any,
    top_k: Any,
    top_p: Any,
    min_p: Any,
) -> Any:
    weights = jax.nn.softmax(logits / temperatures[..., None])
    kth_largest, top_k = None, top_k[..., None]
    if candidates:
        kth_largest = _picked(JaxArrays.largest(weights, candidates), jnp.maximum(top_k - 1, 0))
        kth_largest = jnp.where(top_k > 0, kth_largest, 0.0)
    top_p, min_p = (None if each is None else each[..., None] for each in (top_p, min_p))
    return sampling.sample(JaxArrays, weights, draws, kth_largest, top_p, min_p)[..., None]


@np.errstate(all="ignore")  # An empty slot's logits mean nothing.
def _sampled_among_likeliest(
    values: Any, ids: Any, draws: Any, temperatures: Any, top_k: Any, top_p: Any, min_p: Any
) -> tuple[np.ndarray, np.ndarray]:
    """Samples as `_sampled` does, from what `_likeliest` has returned, but in NumPy.

    Returns the ids, and whether each row's filters rule out all its other tokens.
    """
    weights = np.exp((values - values[..., :1]) / temperatures[..., None])
    top_k, top_p, min_p = top_k[..., None], top_p[..., None], min_p[..., None]
    kth_largest = np.take_along_axis(weights, np.maximum(top_k - 1, 0), -1) * (top_k > 0)
    last = weights[..., -1:]
    is_whole = (last == 0) | (last < np.where(top_k > 0, kth_largest, min_p))
    # A draw counts through the tokens in the order of their ids.
    ids, weights = np.sort(ids), np.take_along_axis(weights, np.argsort(ids), -1)
    filters = (kth_largest, top_p if (top_p < 1).any() else None, min_p)
    places = sampling.sample(_NUMPY_ARRAYS, weights, draws, *filters)
    return np.take_along_axis(ids, places[..., None], -1)[..., 0], is_whole[..., 0]
