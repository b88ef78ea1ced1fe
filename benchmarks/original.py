"""`t5.models.MtfModel` 0.9.4 on TensorFlow 2.11 as a contender, in an environment of its own.

Only its steps are timed. It rebuilds its graph on every call, and that is left out.
"""

import os
import sys
import tempfile
import types
from typing import Any

import gin
import numpy as np
import seqio
import tensorflow.compat.v1 as tf
import workloads

# t5.models imports torch for a model that is not used here.
sys.modules["t5.models.hf_model"] = types.SimpleNamespace(HfPyTorchModel=None)
import t5.models  # noqa: E402

TURNS = workloads.Turns()
IDS = seqio.PassThroughVocabulary(workloads.VOCAB_SIZE, eos_id=1)


class Steps(tf.train.SessionRunHook):
    def before_run(self, run_context: Any) -> None:
        TURNS.begin()

    def after_run(self, run_context: Any, run_values: Any) -> None:
        TURNS.end()


def train(model_dir: str) -> None:
    model = t5.models.MtfModel(
        tempfile.mkdtemp(dir=model_dir),
        None,
        batch_size=workloads.TRAIN_ROWS,
        sequence_length=workloads.TRAIN_LENGTHS,
        learning_rate_schedule=workloads.LEARNING_RATE,
    )
    estimator = model.estimator(IDS, os.path.join(model_dir, "model.ckpt-0"))
    estimator.train(
        lambda params: tf.data.Dataset.from_tensors(workloads.train_batch()).repeat(), [Steps()]
    )


def decode(model_dir: str) -> None:
    gin.parse_config(workloads.NEVER_END)
    gin.bind_parameter(
        "Bitransformer.decode.max_decode_length", workloads.DECODE_LENGTHS["targets"]
    )
    model = t5.models.MtfModel(
        model_dir, None, batch_size=workloads.DECODE_ROWS, sequence_length=workloads.DECODE_LENGTHS
    )
    batches = model.estimator(IDS).predict(
        lambda params: tf.data.Dataset.from_tensors({"inputs": workloads.decode_batch()}).repeat(),
        yield_single_examples=False,
    )
    while True:
        TURNS.begin()
        outputs = next(batches)["outputs"]
        TURNS.end([np.trim_zeros(row, "b").tolist() for row in outputs])


if __name__ == "__main__":
    gin.parse_config_file(os.path.join(sys.argv[2], "operative_config.gin"))
    gin.bind_parameter("utils.get_variable_dtype.master_dtype", "float32")
    {"train": train, "decode": decode}[sys.argv[1]](sys.argv[2])
