"""Builds each runtime's graph with the kind of control flow that it needs, whatever a script chose.

On a TPU the Estimator builds the model inside the training loop. With today's control flow that
loop's body is a function, from which Mesh TensorFlow cannot lift the variables that it makes for
each core. `call_tf`, in turn, cannot compile a schedule that has TensorFlow 1's `Switch` in it.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import tensorflow.compat.v1 as tf

_TURN_ON = {1: tf.disable_control_flow_v2, 2: tf.enable_control_flow_v2}


@contextlib.contextmanager
def control_flow_version(version: int) -> Iterator[None]:
    before = 2 if tf.control_flow_v2_enabled() else 1
    _TURN_ON[version]()
    try:
        yield
    finally:
        _TURN_ON[before]()


def build_with_v1_loops(estimator: Any) -> None:
    build = estimator._model_fn

    def model_fn(features: Any, labels: Any, mode: str, config: Any, params: Any) -> Any:
        with control_flow_version(1):
            return build(features, labels, mode, config, params)

    estimator._model_fn = model_fn
