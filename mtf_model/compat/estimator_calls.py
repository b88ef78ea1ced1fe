"""Wraps `Estimator.train`, which Estimator forbids its subclasses to override."""

import contextlib
from collections.abc import Callable
from typing import Any


def around_train(
    estimator: Any,
    context: Callable[[int | None, int | None], contextlib.AbstractContextManager[Any]],
) -> None:
    """Runs each call of one estimator's `train` inside `context(steps, max_steps)`."""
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
