"""Runs TensorFlow operations at once, even in scripts that call `tf.disable_v2_behavior()`."""

import contextlib
from typing import Any

from tensorflow.python.eager import context


def eagerly() -> contextlib.AbstractContextManager[Any]:
    """Returns a context in which TensorFlow executes eagerly on this thread."""
    return context.eager_mode()
