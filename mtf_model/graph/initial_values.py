"""Runs a variable's initializer, for all of the variable or for some boxes of it.

TensorFlow's random initializers scale and shift the output of Philox, a generator that can start
anywhere in its sequence. So a host can draw its own rows, and get the values that they would have
had in the whole.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow.compat.v1 as tf

from mtf_model.compat.eager import eagerly
from mtf_model.graph import randomness
from mtf_model.graph.outline import VariableSpec
from mtf_model.graph.parts import Box, index_of, overlap, shape_of, whole_box

# For each stateful operation: its stateless twin, and how far four values advance the counter.
_TWINS = {
    "RandomStandardNormal": ("StatelessRandomNormalV2", 1),
    "RandomUniform": ("StatelessRandomUniformV2", 1),
    "TruncatedNormal": ("StatelessTruncatedNormalV2", 256),
}
_PHILOX = 1
_ARITHMETIC = {"Add": np.add, "AddV2": np.add, "Mul": np.multiply}
_VALUES_AT_ONCE = 2**22
# These are called directly, since making a variable takes much longer than drawing a small one.
_USUAL_INITIALIZERS = (
    tf.ones_initializer,
    tf.random_normal_initializer,
    tf.truncated_normal_initializer,
    tf.variance_scaling_initializer,
)

# Returns a variable's values from one flat place up to another.
_Draw = Callable[[int, int], np.ndarray]


def initial_value(variable: VariableSpec, seed: int) -> np.ndarray:
    """Returns the whole value, which depends on the seed and the variable's name alone."""
    if isinstance(variable.initializer, tf.zeros_initializer):
        return np.zeros(variable.shape, variable.dtype)
    value = _initial_tensor(variable, seed)
    config = tf.ConfigProto(device_count={"GPU": 0})
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    with tf.Session(graph=value.graph, config=config) as session:
        return np.asarray(session.run(value), variable.dtype)


def initial_boxes(variable: VariableSpec, seed: int, boxes: Sequence[Box]) -> list[np.ndarray]:
    """Returns boxes of `initial_value`. Only an unusual initializer has to make the whole."""
    shape = variable.shape
    if list(boxes) == [whole_box(shape)]:
        return [initial_value(variable, seed)]
    values = [np.zeros(shape_of(box), variable.dtype) for box in boxes]
    if isinstance(variable.initializer, tf.zeros_initializer):
        return values
    draw = _as_draw(_initial_tensor(variable, seed))
    if draw is None:
        whole = initial_value(variable, seed)
        return [whole[index_of(box)].copy() for box in boxes]
    width = math.prod(shape[1:])
    rows = max(1, _VALUES_AT_ONCE // width)
    last = max(box[0][1] for box in boxes)
    for first in range(min(box[0][0] for box in boxes), last, rows):
        band = ((first, min(first + rows, last)), *whole_box(shape[1:]))
        drawn = draw(first * width, band[0][1] * width).reshape(shape_of(band))
        for box, value in zip(boxes, values, strict=True):
            if common := overlap(box, band):
                value[index_of(common, box)] = drawn[index_of(common, band)]
    return values


def _initial_tensor(variable: VariableSpec, seed: int) -> Any:
    initializer = variable.initializer
    with tf.Graph().as_default(), tf.device("/cpu:0"):
        tf.set_random_seed(randomness.name_key(f"{seed}/{variable.name}"))
        if isinstance(initializer, _USUAL_INITIALIZERS):
            return initializer(list(variable.shape), dtype=tf.float32)
        shape = variable.shape if initializer is None or callable(initializer) else None
        return tf.get_variable("value", shape, initializer=initializer).initial_value


def _as_draw(tensor: Any) -> _Draw | None:
    """Returns how to make ranges of a tensor, if it is random numbers that scalars transform."""
    operation = tensor.op
    if operation.type in _ARITHMETIC and operation.inputs[1].shape.rank == 0:
        inner, scalar = _as_draw(operation.inputs[0]), _scalar(operation.inputs[1])
        if inner is None or scalar is None:
            return None
        return lambda start, stop: _ARITHMETIC[operation.type](inner(start, stop), scalar)
    if operation.type not in _TWINS or tensor.dtype != tf.float32:
        return None
    twin, stride = _TWINS[operation.type]
    seeds = [operation.get_attr(name) % 2**64 for name in ("seed", "seed2")]

    def draw(start: int, stop: int) -> np.ndarray:
        groups, extra = divmod(start, 4)
        with eagerly(), tf.device("/cpu:0"):
            return getattr(tf.raw_ops, twin)(
                shape=[extra + stop - start],
                key=np.array(seeds[:1], np.uint64),
                counter=np.array([groups * stride, seeds[1]], np.uint64),
                alg=_PHILOX,
            ).numpy()[extra:]

    return draw


def _scalar(tensor: Any) -> Any:
    """Returns a constant's value. A uniform initializer's scale is a difference of two."""
    if tensor.op.type != "Sub":
        return tf.get_static_value(tensor)
    high, low = map(tf.get_static_value, tensor.op.inputs)
    return None if high is None or low is None else high - low
