"""Runs programs whose state, such as a KV cache, stays on the devices between calls."""

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from mtf_model.backends import hosts
from mtf_model.backends.xla import cache, compiler_options
from mtf_model.backends.xla.compiling import (
    COMPILING_FOR_INFERENCE,
    abstract_arguments,
    lowered_for_inference,
)
from mtf_model.backends.xla.kernels import calls, library
from mtf_model.backends.xla.lowering import live_attention
from mtf_model.backends.xla.placement import Placement, put
from mtf_model.backends.xla.sampling_kernels import SamplingKernels
from mtf_model.backends.xla.weight_forms import Forms
from mtf_model.io.progress import waiting
from mtf_model.models.program import Batch, FeatureSpec, TracedGraph
from mtf_model.models.weights import Weights

State = dict[str, jax.Array]
# From the state and the other features, to the state with the program's outputs added.
Run = Callable[[State, Batch], State]
_Load = Callable[[Weights, Forms, Mapping[str, Any]], Mapping[str, jax.Array]]


class Executor:
    """Compiles such programs, and makes and copies their state, whose first dimension is rows."""

    def __init__(self, placement: Placement, quantize: str | None, load: _Load) -> None:
        self._placement, self._quantize, self._load = placement, quantize, load
        self.kernels = SamplingKernels(placement)
        # A CPU's attention waits for memory, and bfloat16 rounds less than int8 products do.
        self.kv_cache_dtype = "bfloat16" if quantize and placement.is_one_cpu else None

    side_by_side = staticmethod(library.sharing_the_cores)

    def compile(
        self, traced: TracedGraph, state: Collection[str] = (), has_long_rows: bool = False
    ) -> Callable[[Weights], Run]:
        """Compiles a program. An output reuses the buffer of the `state` that has its name.

        Only with `has_long_rows` does XLA share its own operations among a CPU's cores.
        """
        placement, outputs = self._placement, traced.built.signature
        with waiting(COMPILING_FOR_INFERENCE):
            lowered, forms = lowered_for_inference(traced, placement, self._quantize)
            weights, features, *_ = abstract_arguments(lowered, placement)
            changed = {name: features.pop(name) for name in state if name in outputs}
            read = {name: features.pop(name) for name in state if name not in outputs}

            def program(weights: Any, changed: Any, read: Any, fed: Any) -> Any:
                return lowered.call(weights, {**changed, **read, **fed}, np.int32(0), np.int32(0))

            results = {name: placement.of_feature(s.dimensions) for name, s in outputs.items()}
            jitted = jax.jit(program, out_shardings=results, donate_argnums=1, keep_unused=True)
            options = None if has_long_rows else compiler_options.for_decoding(placement)
            compiled = cache.compiled(jitted.lower(weights, changed, read, features), options)
        shardings = {name: array.sharding for name, array in weights.items()}

        def run(weights: Any, state: State, fed: Any) -> State:
            if placement.mesh.size > 1:
                fed = {name: put(value, features[name].sharding) for name, value in fed.items()}
            parts = ({name: state[name] for name in part} for part in (changed, read))
            return {**state, **compiled(weights, *parts, fed)}

        return lambda source: functools.partial(run, self._load(source, forms, shardings))

    def live_attentions(self, traced: TracedGraph) -> int:
        """Returns how many of a program's attentions stop at the last KV slot that is visible."""
        return live_attention.count_in(traced) if self._placement.is_one_cpu else 0

    def zeros(self, spec: FeatureSpec, is_uninitialized: bool = False) -> jax.Array:
        """Returns a new array. One that only live attention reads may be left uninitialized."""
        sharding = self._placement.of_feature(spec.dimensions)
        if is_uninitialized:
            return _jitted(calls.unset, sharding, 3)(_target("unset"), spec.shape, spec.dtype)
        return _jitted(_zeros, sharding, 2)(spec.shape, spec.dtype)

    def copy_rows(
        self,
        state: State,
        source: State,
        rows: Sequence[int],
        to: Sequence[int],
        uninitialized: Collection[str] = (),
        keys: Sequence[int] | None = None,
    ) -> State:
        """Returns `state`, whose buffers it reuses, with some rows replaced by those of `source`.

        A row is cut to size, or padded with zeros unless its array is among the `uninitialized`. Of
        those, only each row's first `keys` are copied. An array that `source` lacks is left alone.
        """
        state, names = dict(state), sorted(source.keys() & state.keys())
        if not names:
            return state
        arrays, sources = ([each[name] for name in names] for each in (state, source))
        moves = np.full((len(arrays[0]) + 1, 3), -1, np.int32)
        moves[: len(rows)] = np.transpose([rows, to, keys or [-1] * len(rows)])
        if uninitialized:
            settings = (_target("copy_rows"), tuple(name not in uninitialized for name in names))
            copy = functools.partial(_jitted(calls.copy_rows, None, 2, donates=True), *settings)
        else:
            copy = _jitted(_copy_rows, tuple(x.sharding for x in arrays), 0, donates=True)
        return {**state, **dict(zip(names, copy(arrays, sources, moves), strict=True))}

    def free_bytes(self) -> int:
        """Returns the least free memory of any accelerator, or 0 on a CPU. Every host must ask."""
        if self._placement.platform == "cpu":
            return 0
        stats = (each.memory_stats() for each in self._placement.everywhere.addressable_devices)
        free = min(each["bytes_limit"] - each["bytes_in_use"] if each else 0 for each in stats)
        return min(hosts.all_gather("memory", lambda: int(free)))


@functools.cache
def _jitted(
    function: Callable[..., Any], sharding: Any, settings: int, donates: bool = False
) -> Any:
    """The first arguments are `settings`, and the one after them may give up its buffers."""
    donated = (settings,) if donates else ()
    return jax.jit(
        function, out_shardings=sharding, static_argnums=range(settings), donate_argnums=donated
    )


def _target(kernel: str) -> str:
    return library.library().targets[kernel]


def _zeros(shape: tuple[int, ...], dtype: str) -> Any:
    return lax.full(shape, 0, dtype)


def _copy_rows(arrays: Sequence[Any], sources: Sequence[Any], moves: Any) -> tuple[Any, ...]:
    """Does what the `copy_rows` kernel does, on any device, but always copies all the keys."""
    exactly: dict[str, Any] = {"allow_negative_indices": False}

    def copy(number: Any, arrays: Sequence[Any]) -> tuple[Any, ...]:
        row, to, _ = lax.dynamic_index_in_dim(moves, number, 0, False, **exactly)

        def of_one(array: Any, source: Any) -> Any:
            values = lax.dynamic_index_in_dim(source, row, 0, False, **exactly)
            sizes = zip(array.shape[1:], values.shape, strict=True)
            padding = [(0, size - has, 0) for size, has in sizes]
            values = lax.pad(values, jnp.zeros((), array.dtype), padding)
            return lax.dynamic_update_index_in_dim(array, values, to, 0, **exactly)

        return tuple(map(of_one, arrays, sources))

    return lax.fori_loop(0, jnp.sum(moves[:, 0] >= 0), copy, tuple(arrays))
