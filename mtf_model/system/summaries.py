"""Scalars for TensorBoard."""

from collections.abc import Mapping
from typing import Any

import tensorflow.compat.v1 as tf

from mtf_model.errors import is_number
from mtf_model.system import storage


class Summaries:
    """Writes one events file in a folder."""

    def __init__(self, folder: str) -> None:
        with storage.gfile(), tf.Graph().as_default():
            self._writer = tf.summary.FileWriter(folder)

    def restart_at(self, step: int) -> None:
        """Tells TensorBoard to forget what earlier runs wrote for this step and later ones."""
        self._writer.add_session_log(tf.SessionLog(status=tf.SessionLog.START), step)

    def write(self, step: int, values: Mapping[str, Any]) -> None:
        scalars = [
            tf.Summary.Value(tag=k, simple_value=v) for k, v in values.items() if is_number(v)
        ]
        self._writer.add_summary(tf.Summary(value=scalars), step)

    def close(self) -> None:
        with storage.gfile():
            self._writer.close()
