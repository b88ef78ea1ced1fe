"""Moves between TensorFlow's eager execution and its graphs."""

import contextlib
from typing import Any

import tensorflow.compat.v1 as tf
from tensorflow.python.eager import context
from tensorflow.python.framework import ops

from mtf_model.compat.replacing import replaced


def eagerly() -> contextlib.AbstractContextManager[Any]:
    """Turns on eager execution in this thread, even after `tf.disable_v2_behavior()`."""
    return context.eager_mode()


def capturing_eager_tensors(graph: Any) -> contextlib.AbstractContextManager[None]:
    """Lets a plain `tf.Graph` capture eager tensors as constants, as a `tf.function` does."""
    convert = ops._EagerTensorBase.__tf_tensor__

    def as_constant(tensor: Any, dtype: Any = None, name: str | None = None) -> Any:
        if tf.executing_eagerly() or tf.get_default_graph() is not graph:
            return convert(tensor, dtype, name)
        return tf.convert_to_tensor(tf.constant(tensor.numpy(), tensor.dtype), dtype)

    return replaced(ops._EagerTensorBase, "__tf_tensor__", as_constant)
