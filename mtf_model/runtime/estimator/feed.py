"""Carries batches from Python into an Estimator's input pipeline, wherever that runs.

`Dataset.from_generator` would do only in this process. A queue also reaches a remote TPU's host.
"""

import threading
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow.compat.v1 as tf

from mtf_model.graph.program import Batch, Signature

_MORE = "more_batches"
_CAPACITY = 4


class Feed(tf.train.SessionRunHook):  # type: ignore[misc]
    """An Estimator's `input_fn`, and a hook whose thread keeps that function's queue filled."""

    def __init__(self, signature: Signature, batches: Iterator[Batch]) -> None:
        self._blank = {name: np.zeros(spec.shape, spec.dtype) for name, spec in signature.items()}
        self._batches = batches
        self._error: Exception | None = None
        self._thread: threading.Thread | None = None

    def input_fn(self, params: Any) -> Any:
        self._slots = {
            name: tf.placeholder(value.dtype, value.shape)
            for name, value in {**self._blank, _MORE: np.array(False)}.items()
        }
        queue = tf.FIFOQueue(
            _CAPACITY,
            [slot.dtype for slot in self._slots.values()],
            [slot.shape for slot in self._slots.values()],
            list(self._slots),
        )
        self._enqueue = queue.enqueue(self._slots)
        dataset = tf.data.Dataset.from_tensors(0).repeat().map(lambda _: queue.dequeue())
        dataset = dataset.take_while(lambda batch: batch[_MORE])
        return dataset.map(lambda batch: {name: batch[name] for name in self._blank})

    def after_create_session(self, session: Any, coord: Any) -> None:
        self._thread = threading.Thread(target=self._supply, args=(session,), daemon=True)
        self._thread.start()

    def finish(self) -> None:
        """Waits for the thread, once the session is closed, and raises what the batches raised."""
        if self._thread:
            self._thread.join()
        if self._error:
            raise self._error

    def _supply(self, session: Any) -> None:
        more = True
        while more:
            try:
                batch = next(self._batches)
            except Exception as error:
                self._error = None if isinstance(error, StopIteration) else error
                batch, more = self._blank, False
            values = {**batch, _MORE: more}
            try:
                session.run(self._enqueue, {self._slots[name]: values[name] for name in values})
            except (tf.errors.OpError, RuntimeError):  # The session has ended.
                return
