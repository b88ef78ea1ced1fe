"""Scalars for TensorBoard."""

import os
import socket
import time
import uuid
from collections.abc import Mapping
from typing import Any

import tensorflow.compat.v1 as tf

from mtf_model.errors import is_number
from mtf_model.io import storage
from mtf_model.io.appending import RollingFile


class Summaries:
    """Writes one events file in a local folder, or a series of them in a remote one."""

    def __init__(self, folder: str) -> None:
        self._writer: Any
        if storage.is_local(folder):
            with storage.gfile(), tf.Graph().as_default():
                # TensorFlow names the file by the second, and would replace one of that name.
                suffix = f".{time.time_ns() % 10**9:09}"
                self._writer = tf.summary.FileWriter(folder, filename_suffix=suffix)
        else:
            self._writer = _RemoteWriter(folder)

    def restart_at(self, step: int) -> None:
        """Tells TensorBoard to forget what earlier runs wrote for this step and later ones."""
        self._add(step, session_log=tf.SessionLog(status=tf.SessionLog.START))

    def write(self, step: int, values: Mapping[str, Any]) -> None:
        scalars = [
            tf.Summary.Value(tag=k, simple_value=v) for k, v in values.items() if is_number(v)
        ]
        self._add(step, summary=tf.Summary(value=scalars))

    def flush(self) -> None:
        with storage.gfile():
            self._writer.flush()

    def close(self) -> None:
        with storage.gfile():
            self._writer.close()

    def _add(self, step: int, **content: Any) -> None:
        with storage.gfile():
            self._writer.add_event(tf.Event(wall_time=time.time(), step=step, **content))


class _RemoteWriter:
    """Stands in for TensorFlow's writer, which uploads all of its file again at every flush."""

    def __init__(self, folder: str) -> None:
        def path_of(_: int) -> str:
            # TensorBoard reads a folder's files in the order of their names.
            seconds, rest = divmod(time.time_ns(), 10**9)
            name = f"events.out.tfevents.{seconds}.{socket.gethostname()}.{rest:09}"
            return os.path.join(folder, name)

        version = tf.Event(wall_time=time.time(), file_version="brain.Event:2")
        self._files = RollingFile(path_of, _as_record(version))
        self.flush = self.close = self._files.flush

    def add_event(self, event: Any) -> None:
        self._files.append(_as_record(event))


def _as_record(event: Any) -> bytes:
    """Returns an event in TFRecord framing, by way of TensorFlow's in-memory file system."""
    path = f"ram://{uuid.uuid4().hex}"
    with tf.io.TFRecordWriter(path) as writer:
        writer.write(event.SerializeToString())
    try:
        return storage.read_bytes(path)
    finally:
        tf.io.gfile.remove(path)
