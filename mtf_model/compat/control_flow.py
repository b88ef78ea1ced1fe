"""Selects TensorFlow 1's or 2's control flow while a graph is built, whatever a script chose.

On a TPU, the Estimator builds the model inside its training loop. With version 2 that loop's body
is a function, and Mesh TensorFlow cannot lift its per-core variables out of it. The xla runtime
needs version 2, since `call_tf` cannot compile a schedule that contains version 1's `Switch`.
"""

import contextlib

from tensorflow.python.ops import control_flow_util

from mtf_model.compat.replacing import replaced


def control_flow_version(version: int) -> contextlib.AbstractContextManager[None]:
    return replaced(control_flow_util, "ENABLE_CONTROL_FLOW_V2", version == 2)
