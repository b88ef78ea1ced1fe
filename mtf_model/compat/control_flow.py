"""Builds a TPUEstimator's graph with TensorFlow 1's control flow.

On a TPU the model is built inside the training loop. With today's control flow that loop's body is
a function, from which Mesh TensorFlow cannot lift the variables that it makes for each core.
"""

from typing import Any

import tensorflow.compat.v1 as tf


def build_with_v1_loops(estimator: Any) -> None:
    build = estimator._model_fn

    def model_fn(features: Any, labels: Any, mode: str, config: Any, params: Any) -> Any:
        was_enabled = tf.control_flow_v2_enabled()
        tf.disable_control_flow_v2()
        try:
            return build(features, labels, mode, config, params)
        finally:
            if was_enabled:
                tf.enable_control_flow_v2()

    estimator._model_fn = model_fn
