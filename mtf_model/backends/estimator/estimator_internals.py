"""The private parts of Estimator, sessions and TPUs that the estimator runtime needs."""

import contextlib
from collections.abc import Callable
from typing import Any

from tensorflow.compiler.tf2xla.python import xla

from mtf_model.compat.graph_mode import control_flow_version


def around_train(
    estimator: Any,
    context: Callable[[int | None, int | None], contextlib.AbstractContextManager[Any]],
) -> None:
    """Runs each call of one estimator's `train` inside `context(steps, max_steps)`.

    Estimator forbids its subclasses to override the method.
    """
    original = estimator.train

    def train(
        input_fn: Any,
        hooks: Any = None,
        steps: int | None = None,
        max_steps: int | None = None,
        saving_listeners: Any = None,
    ) -> Any:
        with context(steps, max_steps):
            return original(input_fn, hooks, steps, max_steps, saving_listeners)

    estimator.train = train


def build_with_v1_loops(estimator: Any) -> None:
    """Has an estimator build its model with TensorFlow 1's control flow, as a TPU needs."""
    build = estimator._model_fn

    def model_fn(features: Any, labels: Any, mode: str, config: Any, params: Any) -> Any:
        with control_flow_version(1):
            return build(features, labels, mode, config, params)

    estimator._model_fn = model_fn


def before_closing(session: Any, action: Callable[[], None]) -> None:
    """Calls `action` just before a `tf.Session` is first closed, while it can still run.

    After an error, Estimator closes its session without calling any hook.
    """

    def close() -> None:
        del session.close
        try:
            action()
        finally:
            session.close()

    session.close = close


def state_and_health(resolver: Any) -> tuple[str | None, str | None]:
    """Asks the Cloud TPU client inside a `TPUClusterResolver`, which does not expose it."""
    client = resolver._cloud_tpu_client
    return client.state(), client.health()


def barrier(*tensors: Any) -> list[Any]:
    """Returns the tensors, and keeps XLA from rewriting or scheduling across this point."""
    results = xla.optimization_barrier(*tensors)
    for result, tensor in zip(results, tensors, strict=True):
        result.set_shape(tensor.shape)
    return list(results)
