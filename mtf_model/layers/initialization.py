"""GPT-2's initialization: one standard deviation, scaled down for the residual projections."""

import contextlib
import math
from typing import Any

import tensorflow.compat.v1 as tf

from mtf_model.layers.options import Layers


class AdapterInitializer(tf.random_uniform_initializer):  # type: ignore[misc]
    """Marks a uniform initializer that is not the model's own, and so is never replaced."""


_KEPT = (tf.zeros_initializer, tf.ones_initializer, tf.constant_initializer, AdapterInitializer)
_OUTPUT_PROJECTIONS = ("/o", "/wo/kernel")


def initializing(options: Layers, blocks: int) -> contextlib.AbstractContextManager[Any]:
    """Returns a context that replaces the model's random initializers, if `init_stddev` is set."""
    stddev = options.init_stddev
    if stddev is None:
        return contextlib.nullcontext()

    def get(getter: Any, name: str, *args: Any, initializer: Any = None, **kwargs: Any) -> Any:
        if not isinstance(initializer, _KEPT):
            is_scaled = options.scale_output_init and name.endswith(_OUTPUT_PROJECTIONS)
            initializer = tf.random_normal_initializer(
                stddev=stddev / math.sqrt(2 * blocks) if is_scaled else stddev
            )
        return getter(name, *args, initializer=initializer, **kwargs)

    return tf.variable_scope(tf.get_variable_scope(), custom_getter=get)
