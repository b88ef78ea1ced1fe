"""Saved weights that have LoRA adapters. Inference merges them in, and so runs the plain model."""

import dataclasses
import functools
from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from mtf_model.errors import UsageError
from mtf_model.models.freezing import REFERENCE
from mtf_model.models.lora import A, B, is_of_an_adapter
from mtf_model.models.weights import Box, Part, Values, Weights, in_memory, index_of, whole_box

# The scalar that multiplies every adapter's product.
SCALE = "lora_scale"


def only(weights: Weights, is_wanted: Callable[[str], object]) -> Weights:
    """Returns the tensors whose names are wanted."""
    shapes = {name: shape for name, shape in weights.shapes.items() if is_wanted(name)}
    return dataclasses.replace(weights, shapes=shapes)


def laid_over(top: Weights, *lower: Weights) -> Weights:
    """Returns the union of several `Weights`. For a name that repeats, the first one wins."""
    layers = (top, *lower)
    holders = {name: layer for layer in reversed(layers) for name in layer.shapes}

    def read_parts(wanted: Collection[Part]) -> Values:
        for layer in layers:
            yield from layer.parts([part for part in wanted if holders[part.name] is layer])

    shapes = {name: holders[name].shapes[name] for name in sorted(holders)}
    identity = tuple(layer.identity for layer in layers)
    return Weights(top.origin, shapes, lambda name: holders[name].read(name), identity, read_parts)


def adapted_in(weights: Weights) -> list[str]:
    """Returns the matrices that have adapters."""
    names = (name for name in weights.shapes if not name.startswith(REFERENCE))
    return [name.removesuffix(A) for name in names if name.endswith(A)]


def with_scale(weights: Weights, scale: float) -> Weights:
    return laid_over(weights, in_memory("", {SCALE: np.array(scale, np.float32)}))


def base_of(weights: Weights) -> Weights:
    """Leaves out the adapters, and any reference model."""
    return only(
        weights, lambda n: not (is_of_an_adapter(n) or n == SCALE or n.startswith(REFERENCE))
    )


def merged_on_devices(state: Weights, scale: float) -> Weights:
    """Returns a training state's model for inference, with any adapters merged where they are."""
    array = state.on_devices
    assert array is not None

    def on_devices(name: str) -> Any:
        if name + A not in state.shapes:
            return array(name)
        return array(name).astype(np.float32) + array(name + A) @ (array(name + B) * scale)

    return dataclasses.replace(base_of(state), on_devices=on_devices)


def merged(weights: Weights) -> Weights:
    """Returns the weights with their adapters merged in, lazily and in float32."""
    if SCALE not in weights.shapes:
        return weights
    base, adapted = base_of(weights), set(adapted_in(weights))
    for name in sorted(adapted):
        a, b = weights.shapes[name + A], weights.shapes.get(name + B, ())
        fits = len(a) == len(b) == 2 and a[1] == b[0] and weights.shapes.get(name) == (a[0], b[1])
        if not fits or weights.shapes[SCALE]:
            raise UsageError(
                f"{weights.origin} has an adapter for {name} that does not fit its base model. "
                "Check that the two belong together."
            )

    @functools.cache
    def small() -> dict[str, np.ndarray]:
        names = {SCALE, *(name + half for name in adapted for half in (A, B))}
        found = only(weights, names.__contains__).each()
        return {name: np.asarray(value, np.float32) for name, value in found}

    def added(name: str, value: np.ndarray, box: Box) -> np.ndarray:
        if name not in adapted:
            return value
        (rows, columns), halves = index_of(box), small()
        update = halves[name + A][rows] @ (halves[name + B][:, columns] * halves[SCALE])
        return np.asarray(value, np.float32) + update

    def read(name: str) -> np.ndarray:
        return added(name, weights.read(name), whole_box(weights.shapes[name]))

    def read_parts(wanted: Collection[Part]) -> Values:
        small()
        return ((part, added(part.name, x, part.box)) for part, x in weights.parts(wanted))

    return Weights(weights.origin, base.shapes, read, ("merged", weights.identity), read_parts)
