"""`mtf_model` as a contender, through its public interface, on its default runtime."""

import sys
import tempfile

import seqio
import tensorflow as tf
import workloads

from mtf_model import MtfModel


def train(model_dir: str) -> None:
    def rows(split: str, shuffle_files: bool) -> tf.data.Dataset:
        return tf.data.Dataset.from_tensor_slices(workloads.train_batch()).repeat()

    def between_steps(record: dict) -> None:
        turns.end(record["loss"])
        turns.begin()

    feature = seqio.Feature(seqio.PassThroughVocabulary(workloads.VOCAB_SIZE, eos_id=1))
    source = seqio.FunctionDataSource(rows, ["train"])
    task = seqio.Task("random", source, {"inputs": feature, "targets": feature})
    turns = workloads.Turns()
    model = MtfModel(
        tempfile.mkdtemp(dir=model_dir),
        batch_size=workloads.TRAIN_ROWS,
        sequence_length=workloads.TRAIN_LENGTHS,
        learning_rate_schedule=workloads.LEARNING_RATE,
        precision="float32",
        # One step at a time, so that nothing runs during the other contender's turn.
        iterations_per_loop=1,
        log_every=1,
        callbacks=[between_steps],
    )
    turns.begin()
    model.finetune(task, 10**6, model_dir)


def decode(model_dir: str) -> None:
    model = MtfModel(
        model_dir,
        vocabulary=seqio.PassThroughVocabulary(workloads.VOCAB_SIZE, eos_id=1),
        batch_size=workloads.DECODE_ROWS,
        sequence_length=workloads.DECODE_LENGTHS,
        precision="float32",
        extra_gin_bindings=[workloads.NEVER_END],
    )
    inputs = workloads.decode_batch()[:, :-1].tolist()  # The model adds the last token itself.
    turns = workloads.Turns()
    while True:
        turns.begin()
        turns.end(model.generate(inputs))


if __name__ == "__main__":
    {"train": train, "decode": decode}[sys.argv[1]](sys.argv[2])
