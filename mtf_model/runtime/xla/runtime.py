"""Runs compiled programs on JAX's devices."""

import collections
import contextlib
from collections.abc import Hashable, Mapping
from typing import Any

import jax
import numpy as np

from mtf_model.checkpoint.weights import Weights
from mtf_model.graph.outline import Outline
from mtf_model.graph.program import Batch
from mtf_model.plan.plan import Plan
from mtf_model.plan.settings import Settings
from mtf_model.runtime import hosts
from mtf_model.runtime.interface import Runner, Training
from mtf_model.runtime.xla import cache, compiling, thin_products
from mtf_model.runtime.xla.placement import Placement, devices_for, put
from mtf_model.runtime.xla.stacking import Stacks


class XlaRuntime:
    max_runners = 32

    def __init__(self, plan: Plan, settings: Settings) -> None:
        self._settings = settings
        self._placement = Placement(plan.mesh, devices_for(plan, settings), settings.fully_sharded)
        self._loaded = _LoadedWeights()
        cache.keep_compiled_programs()

    def train(self, training: Training) -> None:
        outline, observer = training.outline, training.observer
        several_devices = self._placement.mesh.size > 1
        stacks = Stacks.of(outline.variables, self._settings.autostack and several_devices)
        train_step = compiling.compile_training(outline, self._placement, stacks)
        shardings = train_step.input_shardings[0][0]
        buffers = {name: put(stacks.read(name, training.state), s) for name, s in shardings.items()}

        # The host runs ahead of the devices, by up to `iterations_per_loop` steps.
        in_flight: collections.deque[tuple[int, Any]] = collections.deque()
        for step in range(training.first_step + 1, training.last_step + 1):
            inputs = _inputs(train_step, next(training.batches), step - 1, training.seed)
            buffers, outputs = train_step(buffers, *inputs)
            in_flight.append((step, outputs))
            pausing = step == training.last_step or observer.wants_state(step - 1, step)
            allowed = 0 if pausing else self._settings.iterations_per_loop - 1
            while len(in_flight) > allowed or (in_flight and _is_ready(in_flight[0][1])):
                done, outputs = in_flight.popleft()
                observer.step_done(done, {name: float(value) for name, value in outputs.items()})
            if pausing and not observer.paused(step, _as_weights(stacks, buffers, step)):
                return

    def profiling(self, folder: str) -> contextlib.AbstractContextManager[object]:
        return jax.profiler.trace(folder)

    def compile(self, outline: Outline) -> Runner:
        transposed: frozenset[str] = frozenset()
        if self._placement.platform == "cpu" and self._placement.mesh.size == 1:
            transposed = thin_products.matrices_to_transpose(outline)
        compiled = compiling.compile_inference(outline, self._placement, transposed)
        return _Runner(compiled, transposed, self._loaded)


class _LoadedWeights:
    """The last weights used, on the devices, shared by all of a runtime's runners."""

    def __init__(self) -> None:
        self._identity: Hashable = None
        self._arrays: dict[Hashable, jax.Array] = {}

    def get(self, weights: Weights, name: str, sharding: Any, transposed: bool) -> jax.Array:
        if weights.identity != self._identity:
            self._identity, self._arrays = weights.identity, {}
        if (name, transposed) not in self._arrays:
            value = weights.read(name)
            self._arrays[name, transposed] = put(value.T if transposed else value, sharding)
        return self._arrays[name, transposed]


class _Runner:
    def __init__(self, compiled: Any, transposed: frozenset[str], loaded: _LoadedWeights) -> None:
        self._compiled = compiled
        self._shardings = compiled.input_shardings[0][0]
        self._transposed = transposed
        self._loaded = loaded

    def __call__(
        self, weights: Weights, batch: Batch, step: int, seed: int
    ) -> Mapping[str, np.ndarray]:
        state = {
            name: self._loaded.get(weights, name, sharding, name in self._transposed)
            for name, sharding in self._shardings.items()
        }
        outputs = self._compiled(state, *_inputs(self._compiled, batch, step, seed))
        return {name: np.asarray(value) for name, value in outputs.items()}

    def close(self) -> None:
        self._compiled = None


def _inputs(compiled: Any, batch: Batch, step: int, seed: int) -> Any:
    values = (dict(batch), np.asarray(step, np.int32), np.asarray(seed, np.int32))
    return jax.tree.map(put, values, tuple(compiled.input_shardings[0][1:]))


def _is_ready(outputs: Mapping[str, Any]) -> bool:
    return all(value.is_ready() for value in outputs.values())


def _as_weights(stacks: Stacks, buffers: Mapping[str, jax.Array], step: int) -> Weights:
    places = {name: (b, i) for b, names in stacks.members.items() for i, name in enumerate(names)}

    def read(name: str) -> np.ndarray:
        buffer, index = places[name]
        # A copy, since a view would keep the next step from reusing the buffer.
        value = hosts.whole(buffers[buffer])
        return value[index] if len(stacks.members[buffer]) > 1 else value

    shapes = {name: variable.shape for name, variable in stacks.variables.items()}
    return Weights(f"the weights at step {step}", shapes, read)
