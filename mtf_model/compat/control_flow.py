"""Selects TensorFlow 1's or 2's control flow while a graph is built, whatever a script chose.

On a TPU, the Estimator builds the model inside its training loop. With version 2 that loop's body
is a function, and Mesh TensorFlow cannot lift its per-core variables out of it. The xla runtime
needs version 2, since `call_tf` cannot compile a schedule that contains version 1's `Switch`.
"""

import contextlib
from collections.abc import Iterator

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
