"""Switches TensorFlow between eager execution, graphs and its two kinds of control flow.

On a TPU, the Estimator builds the model inside its training loop. With version 2 that loop's body
is a function, and Mesh TensorFlow cannot lift its per-core variables out of it. The xla runtime
needs version 2, since `call_tf` cannot compile a schedule that contains version 1's `Switch`.
"""

import contextlib
from typing import Any

import tensorflow.compat.v1 as tf
from tensorflow.python.eager import context
from tensorflow.python.eager.polymorphic_function import compiler_ir
from tensorflow.python.framework import ops
from tensorflow.python.ops import control_flow_util

from mtf_model.compat.patching import replaced


def eagerly() -> contextlib.AbstractContextManager[Any]:
    """Turns on eager execution in this thread, even after `tf.disable_v2_behavior()`."""
    return context.eager_mode()


def compiling_on_the_cpu() -> contextlib.AbstractContextManager[None]:
    """Names the device for `call_tf`'s compilation.

    TensorFlow otherwise finds its default device by drawing a random number there. That advances
    the sequence that the user's `tf.random.set_seed` began, and may start a GPU.
    """
    cpu = "/job:localhost/replica:0/task:0/device:CPU:0"
    return replaced(compiler_ir, "maybe_get_device_name", lambda name: name or cpu)


def capturing_eager_tensors(graph: Any) -> contextlib.AbstractContextManager[None]:
    """Lets a plain `tf.Graph` capture eager tensors as constants, as a `tf.function` does."""
    convert = ops._EagerTensorBase.__tf_tensor__

    def as_constant(tensor: Any, dtype: Any = None, name: str | None = None) -> Any:
        if tf.executing_eagerly() or tf.get_default_graph() is not graph:
            return convert(tensor, dtype, name)
        return tf.convert_to_tensor(tf.constant(tensor.numpy(), tensor.dtype), dtype)

    return replaced(ops._EagerTensorBase, "__tf_tensor__", as_constant)


def control_flow_version(version: int) -> contextlib.AbstractContextManager[None]:
    return replaced(control_flow_util, "ENABLE_CONTROL_FLOW_V2", version == 2)
